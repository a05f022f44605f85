// The first screen: what needs an operator now.

import { link } from "../address.js";
import { empty, h, loaded, section, title } from "../dom.js";
import { counted, number, totals } from "../format.js";
import { KINDS, asOf, concernCard, ranked, useAttention } from "./concerns.js";

export const noHosts = () =>
  empty("No host has reported yet. Start an agent with ", h("code", "moorage-agent run"), ".");

export function Now({ values: { kind, host } }) {
  const only = Object.hasOwn(KINDS, kind) && [kind];
  const attention = useAttention({ limit: only ? 1000 : 5, host });
  if (only) {
    const draw = (data) =>
      ranked(data, only).map((each) =>
        each.total ? concernCard(each, { host }) : empty(each.total === 0 ? "None." : "Checking…"),
      );
    return [title(KINDS[kind].heading, link("Everything that needs you", "now")), loaded(attention, draw)];
  }
  return [
    title("Now", attention.data?.hosts > 0 && link(counted(attention.data.hosts, "host"), "fleet")),
    loaded(attention, everything),
  ];
}

function everything(attention) {
  if (attention.hosts === 0) return noHosts();
  const kinds = ranked(attention);
  const found = kinds.filter((each) => each.total);
  const pressing = found.filter((each) => each.tone === "bad" || each.tone === "warn");
  const unknown = kinds.filter((each) => each.total === null && each.clear);
  const unsure = found.some((each) => each.kind === "unchecked");
  const clear = kinds.filter((each) => each.total === 0 && each.clear && !(unsure && each.kind === "drift"));
  const count = pressing.reduce((sum, each) => sum + each.total, 0);
  const [tone, verdict] = count
    ? [pressing[0].tone, `${number(count)} ${count === 1 ? "thing needs" : "things need"} you.`]
    : unknown.length
      ? ["busy", "Nothing found so far."]
      : ["good", "Nothing needs you."];
  return [
    h(
      `div.notice.verdict.${tone}`,
      h("b", { role: "status" }, verdict),
      h(
        "ul.checks",
        clear.map((each) => h("li.good", each.clear, asOf([each]))),
        unknown.map((each) => h("li.busy", `Checking: ${each.heading.toLowerCase()}`)),
      ),
    ),
    h(
      "div.concerns",
      found.map((each) => concernCard(each)),
    ),
    section("In use", totals(attention.usage)),
  ];
}
