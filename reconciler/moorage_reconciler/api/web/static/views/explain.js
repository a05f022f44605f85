// Why a request fits nowhere: the form, the funnel, the nearest misses and what would fit.

import { addressForm, buttonLink, hostLink, link } from "../address.js";
import { useLive } from "../api.js";
import { empty, field, h, joined, loaded, section, select, table, title, withCode } from "../dom.js";
import { meter, number, percent } from "../format.js";
import { useState } from "../vendor/hooks.js";

const EXAMPLE = "resources=VCPU:64,MEMORY_MB:4096&required=HW_CPU_X86_AVX2";
const KINDS = {
  query: { label: "A candidates query", placeholder: EXAMPLE },
  flavor: { label: "A flavor", placeholder: "Its name" },
  instance: { label: "A failed instance", placeholder: "Its name or ID" },
};

/** The one of `query`, `flavor` and `instance` that an address has, if any. */
export function requestIn(values) {
  const kind = Object.keys(KINDS).find((each) => values[each]);
  return kind && { [kind]: values[kind] };
}

export function RequestFields({ values, autofocus }) {
  const [[first, text] = ["query", ""]] = Object.entries(requestIn(values) ?? {});
  const [kind, setKind] = useState(first);
  const flavors = useLive("flavors", {}, { once: true }).data?.flavors ?? [];
  const options = Object.entries(KINDS).map(([name, { label }]) => [name, label]);
  const props = {
    name: kind,
    defaultValue: text,
    placeholder: KINDS[kind].placeholder,
    required: true,
    spellcheck: false,
    autofocus,
  };
  return [
    field("Ask about", select(options, { value: kind, onInput: (event) => setKind(event.target.value) })),
    field("Request", h("input.long", { ...props, list: kind === "flavor" ? "flavors" : null })),
    h(
      "datalist",
      { id: "flavors" },
      flavors.map(({ name }) => h("option", { value: name })),
    ),
  ];
}

export function Explain({ values }) {
  const request = requestIn(values);
  const read = useLive(request ? "explain" : null, request, { every: 15_000 });
  return [
    title(
      "Explain",
      "Why a request fits nowhere, and what would make it fit",
      read.data?.fits === false && buttonLink("Make room…", "plans", { kind: "room", ...request }),
    ),
    addressForm("explain", h(RequestFields, { values, autofocus: true }), h("button.primary", "Explain")),
    request ? loaded(read, explanation) : empty("For example, ", link(EXAMPLE, "explain", { query: EXAMPLE })),
  ];
}

function explanation(answer) {
  const part = (heading, items, draw) => items.length > 0 && section(heading, h("div.card", draw(items)));
  const such = answer.examples.length > 0 && [" For example: ", joined(answer.examples.map(hostLink))];
  return [
    h(`p.notice.${answer.fits ? "good" : "bad"}`, { role: "status" }, h("b", answer.verdict), such),
    answer.notes.map((note) => h("p.notice", withCode(note))),
    part("What would make it fit", answer.suggestions, suggestions),
    part("What removed hosts", answer.funnel, (steps) => funnel(steps, answer.hosts)),
    part("Nearest misses", answer.nearestMisses, misses),
  ];
}

function funnel(steps, hosts) {
  const left = (count) => h("div.share.left", meter(percent(count, hosts), "Hosts left"), h("b", number(count)));
  const rows = steps.map((step) => [
    step.text,
    number(step.removed),
    left(step.left),
    joined(step.examples.map(hostLink)),
  ]);
  return table(["Step", "Removed", "Left", "Such as"], [["All hosts", "–", left(hosts), "–"], ...rows]);
}

function misses(found) {
  const row = ({ host, lacks }) => [hostLink(host), lacks.map((each) => h("div", each.text))];
  return table(["Host", "Lacks"], found.map(row));
}

function suggestions(found) {
  const row = ({ text, host, query }) => [
    withCode(text),
    hostLink(host),
    query ? link(query, "explain", { query }) : "–",
  ];
  return table(["Change", "Then fits on", "Try it"], found.map(row));
}
