// Why a request fits nowhere: the form, the funnel, the nearest misses and what would fit.

import { addressForm, hostLink, link } from "./address.js";
import { get } from "./api.js";
import { empty, failure, field, fill, h, joined, loading, select, table, title } from "./dom.js";
import { meter, number, percent } from "./format.js";

const EXAMPLE = "resources=VCPU:64,MEMORY_MB:4096&required=HW_CPU_X86_AVX2";
const KINDS = {
  query: { label: "A candidates query", placeholder: EXAMPLE },
  flavor: { label: "A flavor", placeholder: "Its name" },
  instance: { label: "A failed instance", placeholder: "Its name or ID" },
};

export async function explain(values) {
  const { flavors } = await get("flavors");
  const asked = Object.keys(KINDS).find((each) => values[each]);
  const options = Object.entries(KINDS).map(([name, { label }]) => [name, label]);
  const kind = select(options, asked, { oninput: adapt });
  const request = h("input.long", { value: values[asked], required: true, autofocus: true, spellcheck: "false" });
  const names = h("datalist", { id: "flavors" }, flavors.map(({ name }) => h("option", { value: name })));

  function adapt() {
    Object.assign(request, { name: kind.value, placeholder: KINDS[kind.value].placeholder });
    request.setAttribute("list", kind.value === "flavor" ? names.id : "");
  }
  adapt();

  const result = h("div", { "aria-live": "polite" });
  if (asked) {
    fill(result, loading());
    get("explain", { [asked]: values[asked] })
      .then(explanation, failure)
      .then((content) => fill(result, content));
  } else {
    fill(result, empty("For example, ", link(EXAMPLE, "explain", { query: EXAMPLE })));
  }
  const fields = [field("Ask about", kind), field("Request", request), names];
  return [
    title("Explain", "Why a request fits nowhere, and what would make it fit"),
    addressForm("explain", fields, h("button.primary", "Explain")),
    result,
  ];
}

function explanation(answer) {
  const section = (heading, items, draw) =>
    items.length > 0 && [h("h2", heading), h("div.card", draw(items))];
  const such = answer.examples.length > 0 && [" For example: ", joined(answer.examples.map(hostLink))];
  return [
    h(`p.notice.${answer.fits ? "good" : "bad"}`, h("b", answer.verdict), such),
    answer.notes.map((note) => h("p.notice", note)),
    section("What removed hosts", answer.funnel, (steps) => funnel(steps, answer.hosts)),
    section("Nearest misses", answer.nearestMisses, misses),
    section("What would make it fit", answer.suggestions, suggestions),
  ];
}

function funnel(steps, hosts) {
  const left = (count) => h("div.left", meter(percent(count, hosts), "Hosts left"), number(count));
  const rows = steps.map((step) => [
    step.text,
    `− ${number(step.removed)}`,
    left(step.left),
    joined(step.examples.map(hostLink)),
  ]);
  return table(["Step", "Removed", "Left", "Such as"], [["All hosts", "", left(hosts), ""], ...rows]);
}

function misses(found) {
  const row = ({ host, lacks }) => [hostLink(host), lacks.map((each) => h("div", each.text))];
  return table(["Host", "Lacks"], found.map(row));
}

function suggestions(found) {
  const row = ({ text, host, query }) => [text, hostLink(host), query && link(query, "explain", { query })];
  return table(["Change", "Then fits on", "Try it"], found.map(row));
}
