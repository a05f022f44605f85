// Placement groups: those of every project with the violated ones first, a member's own, and one.

import { buttonLink, disclosure, guestLink, hostLink, link } from "../address.js";
import { inProject, useLive } from "../api.js";
import { badge, empty, h, joined, loaded, section, table, title } from "../dom.js";
import { counted, number, withoutUuids } from "../format.js";
import { may, useMe } from "../session.js";
import { guestTable } from "./guests.js";

const PER_PAGE = 50;

const none = () => empty("No groups here. ", h("code", "moorage group create"), " makes one.");
const rule = (group) =>
  `${group.strategy} by ${group.level}, ${group.satisfaction} · ${counted(group.members.length, "member")}`;
const verdict = ({ violation }) =>
  withoutUuids(violation?.message ?? "Whether it is violated is unknown: a member's place cannot be read.");
const repairLink = () => buttonLink("Plan a repair", "plans", { kind: "repair" });

export const Groups = ({ values }) => h(useMe().admin ? AllGroups : OwnGroups, { values });

function AllGroups({ values }) {
  const offset = Math.max(0, Number.parseInt(values.offset, 10) || 0);
  const read = useLive("placement-groups", { offset, limit: PER_PAGE });
  const { total, violated } = read.data ?? {};
  const draw = ({ groups }) => [
    groups.length ? h("div.stack", groups.map(placedGroup)) : none(),
    h(
      "p.pages",
      offset > 0 && link("← Previous", "groups", { offset: Math.max(0, offset - PER_PAGE) }),
      offset + PER_PAGE < total && link("Next →", "groups", { offset: offset + PER_PAGE }),
    ),
  ];
  return [
    title(
      "Groups",
      read.data && `${counted(total, "group")} · ${number(violated)} violated`,
      violated > 0 && repairLink(),
    ),
    loaded(read, draw),
  ];
}

function placedGroup({ group, members }) {
  const summary = [
    state(group),
    h("b", `${group.project} / ${group.name}`),
    h("span.grow", group.displayName),
    h("span.quiet", rule(group)),
  ];
  const crowded = new Set(group.violation?.collocations?.flat());
  const row = ({ id, name, hosts, racks }) => [
    guestLink(id, name),
    hosts.length ? joined(hosts.map(hostLink)) : "not placed",
    racks.join(", ") || "–",
    group.violation ? (crowded.has(id) ? badge("not apart", "bad") : "–") : "unknown",
  ];
  const content = () => [
    h("p", verdict(group)),
    members.length > 0 && table(["Member", "Host", "Rack", "Violation"], members.map(row)),
    h("p", h("b", "Its guarantee")),
    promises(group),
  ];
  return disclosure(group.id, summary, content, group.violation?.violated);
}

function OwnGroups({ values: { marker } }) {
  const { project } = useMe();
  const row = (group) => [link(group.name, "group", { project, id: group.id }), state(group), rule(group)];
  const draw = ({ placementGroups: groups, next }) => [
    groups.length ? h("div.card", table(["Group", "State", "Rule"], groups.map(row))) : none(),
    h("p.pages", next && link("Next →", "groups", { marker: next })),
  ];
  const read = useLive(inProject(project, "placement-groups"), { marker, limit: PER_PAGE });
  return [title("Groups", `of the project ${project}`), loaded(read, draw)];
}

export function Group({ values: { project = "", id = "" } }) {
  const me = useMe();
  const read = useLive(inProject(project, `placement-groups/${encodeURIComponent(id)}`));
  const group = read.data;
  const members = useLive(group && may(me, "ListInstances") ? inProject(project, "instances") : null, {
    placementGroup: group?.id,
  });
  const draw = () => [
    h(`p.notice.${group.violation ? (group.violation.violated ? "bad" : "good") : "warn"}`, verdict(group)),
    members.data?.instances.length > 0 && section("Members", guestTable(members.data.instances, me)),
    section("Its guarantee", promises(group)),
  ];
  const about = group && [state(group), ` ${project} · ${rule(group)}`];
  return [
    title(group?.name ?? "Group", about, me.admin && group?.violation?.violated && repairLink()),
    loaded(read, draw),
  ];
}

function state({ violation, guarantee }) {
  const kept = violation
    ? violation.violated
      ? badge("violated", "bad")
      : badge("kept", "good")
    : badge("unknown", "warn");
  return h("span.badges", kept, guarantee?.degraded && badge("degraded to host", "warn"));
}

function promises({ guarantee }) {
  const said = guarantee
    ? [guarantee, ...guarantee.doesNotProtectAgainst].map((each) => each.message)
    : ["Unknown: the topology cannot be read."];
  return h(
    "ul.quiet",
    said.map((each) => h("li", each)),
  );
}
