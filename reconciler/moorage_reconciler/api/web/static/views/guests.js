// The guests of the fleet or of one project, and that project's quota.

import { Create, quotaUsage } from "../actions/create.js";
import { opens } from "../actions/dialog.js";
import { guestLink, hostLink, link, useFilters, useSettled } from "../address.js";
import { inProject, useLive } from "../api.js";
import { button, empty, field, h, loaded, section, select, table, title } from "../dom.js";
import { instanceState, sizeOf, totals } from "../format.js";
import { may, useMe } from "../session.js";

const PER_PAGE = 100;
const STATUSES = [
  ["", "Any"],
  ["ACTIVE", "Active"],
  ["BUILD", "Building"],
  ["RESERVED", "Reserved"],
  ["ERROR", "Failed"],
];

export function Guests({ values }) {
  const me = useMe();
  const [filters, bind] = useFilters(values);
  const { name, status, host, marker, ...asked } = useSettled(filters);
  const project = me.admin ? asked.project?.trim() : me.project;
  const query = {
    limit: PER_PAGE,
    nameLike: name?.trim() && `*${name.trim()}*`,
    status,
    host: me.admin && host?.trim(),
    marker,
  };
  const page = useLive(project ? inProject(project, "instances") : "instances", query, { keep: true });
  const quota = useLive(project && may(me, "GetCatalogue") ? inProject(project, "quota") : null).data;
  const text = (label, key) =>
    field(label, h("input", { type: "search", maxlength: 250, autocapitalize: "off", ...bind(key) }));
  const draw = ({ instances, next, note }) => [
    instances.length
      ? guestTable(instances, me)
      : empty(note ?? (name || status || host ? "No guest matches." : "No guests yet.")),
    h(
      "p.pages",
      marker && link("← First", "guests", { ...filters, marker: "" }),
      next && link("Next →", "guests", { ...filters, marker: next }),
    ),
  ];
  const mayCreate = may(me, "CreateInstance") && may(me, "GetCatalogue");
  return [
    title(
      "Guests",
      project ? `of the project ${project}` : "of every project",
      mayCreate && button("Create…", opens(Create, { project }), "primary"),
    ),
    !me.admin && quota && totalsOf(quota),
    h(
      "div.controls",
      text("Name", "name"),
      me.admin && [text("Project", "project"), text("Host", "host")],
      field("Status", select(STATUSES, bind("status"))),
    ),
    me.admin && quota && !page.data?.note && totalsOf(quota),
    loaded(page, draw),
  ];
}

const totalsOf = (quota) => section("Quota", totals(quotaUsage(quota)));

export function guestTable(instances, { admin }) {
  const row = (each) => [
    h("b", guestLink(each.id, each.name)),
    instanceState(each),
    ...(admin ? [link(each.project, "guests", { project: each.project }), each.host ? hostLink(each.host) : "–"] : []),
    sizeOf(each),
    each.addresses?.length ? h("code", each.addresses.map(({ ip }) => ip).join(", ")) : "–",
  ];
  const headings = ["Guest", "State", ...(admin ? ["Project", "Host"] : []), "Size", "Addresses"];
  return h(
    "div.card",
    table(
      headings,
      instances.map(row),
      instances.map((each) => each.id),
    ),
  );
}
