// The placement groups of every project, the violated ones first.

import { hostLink, link } from "./address.js";
import { get } from "./api.js";
import { badge, disclosure, empty, h, joined, table, title } from "./dom.js";
import { counted, number } from "./format.js";

const PER_PAGE = 50;

export async function groups(values) {
  const offset = Math.max(0, Number.parseInt(values.offset, 10) || 0);
  const page = await get("placement-groups", { offset, limit: PER_PAGE });
  const hint = ["No groups here. ", h("code", "moorage group create"), " makes one."];
  return [
    title("Groups", `${counted(page.total, "group")} · ${number(page.violated)} violated`),
    page.groups.length ? h("div.stack", page.groups.map(group)) : empty(hint),
    h(
      "p.pages",
      offset > 0 && link("← Previous", "groups", { offset: Math.max(0, offset - PER_PAGE) }),
      offset + PER_PAGE < page.total && link("Next →", "groups", { offset: offset + PER_PAGE }),
    ),
  ];
}

function group({ group, members }) {
  const { violation, guarantee } = group;
  const rule = `${group.strategy} by ${group.level}, ${group.satisfaction}`;
  const summary = [
    state(violation),
    h("b", `${group.project} / ${group.name}`),
    h("span.grow", group.displayName),
    guarantee?.degraded && badge("degraded to host", "warn"),
    h("span.quiet", `${rule} · ${counted(members.length, "member")}`),
  ];
  const crowded = new Set(violation?.collocations?.flat());
  const row = ({ id, name, hosts, racks }) => [
    [h("b", name), " ", h("code.quiet", id)],
    hosts.length ? joined(hosts.map(hostLink)) : "not placed",
    racks.join(", ") || "–",
    violation ? crowded.has(id) && badge("not apart", "bad") : "unknown",
  ];
  const content = () => [
    h("p", violation?.message ?? "Whether it is violated is unknown: a member's place cannot be read."),
    members.length > 0 && table(["Member", "Host", "Rack", "Violation"], members.map(row)),
    h("h3", "Its guarantee"),
    h("ul.quiet", promises(guarantee).map((each) => h("li", each))),
  ];
  return disclosure(summary, content, violation?.violated);
}

function state(violation) {
  if (!violation) return badge("unknown", "warn");
  return violation.violated ? badge("violated", "bad") : badge("kept", "good");
}

function promises(guarantee) {
  if (!guarantee) return ["Unknown: the topology cannot be read."];
  return [guarantee, ...guarantee.doesNotProtectAgainst].map((each) => each.message);
}
