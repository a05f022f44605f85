// The fleet: totals by class, and its hosts as a heat map or in order of fullness.

import { hostLink, inParts, useFilters } from "../address.js";
import { useLive } from "../api.js";
import { badge, empty, field, h, loaded, select, table, title } from "../dom.js";
import { byClass, byName, className, counted, loose, meter, number, percent, totals, words } from "../format.js";
import { useMemo } from "../vendor/hooks.js";
import { useAttention } from "./concerns.js";
import { HeatMap, legend } from "./heatmap.js";
import { noHosts } from "./now.js";

const SHOWN = [
  ["", "All hosts"],
  ["trouble", "Hosts that need attention"],
];
const ORDERS = [
  ["", "By rack"],
  ["fullest", "Fullest first"],
  ["emptiest", "Emptiest first"],
];
const MARKS = { drift: "drift", hold: "hold", group: "violated group" };

export function Fleet({ values }) {
  const overview = useLive("overview");
  const marks = JSON.stringify(useAttention({ limit: "0", byHost: true }).data?.byHost ?? {});
  const hosts = useMemo(() => overview.data && marked(overview.data.hosts, marks), [overview.data, marks]);
  const draw = () => (hosts.length ? h(Hosts, { hosts, values }) : noHosts());
  return [title("Fleet", hosts?.length > 0 && summary(hosts, overview.data.consumers)), loaded(overview, draw)];
}

function marked(hosts, marks) {
  const byHost = new Map(Object.entries(JSON.parse(marks)));
  const remarks = ({ name, troubles = [] }) => [
    ...troubles.map(words),
    ...(byHost.get(name) ?? []).map((each) => MARKS[each]),
  ];
  return hosts.map((host) => ({ ...host, remarks: remarks(host).join(", ") })).sort((a, b) => byName(a.name, b.name));
}

function Hosts({ hosts, values }) {
  const [filters, bind] = useFilters(values);
  const usage = useMemo(() => usageOf(hosts), [hosts]);
  const classes = Object.keys(usage).sort(byClass);
  const chosen = classes.includes(filters.class) ? filters.class : classes[0];
  const found = useMemo(() => hosts.filter(wantedBy(filters)), [hosts, filters.filter, filters.show]);
  const drawn = useMemo(() => {
    if (!found.length) return empty("No host matches.");
    return filters.sort ? byFullness(found, chosen, filters.sort) : h(HeatMap, { hosts: found, resourceClass: chosen });
  }, [found, chosen, filters.sort]);
  return [
    totals(usage),
    h(
      "div.controls",
      field(
        "Resource class",
        select(
          classes.map((name) => [name, name]),
          { ...bind("class"), value: chosen },
        ),
      ),
      field("Order", select(ORDERS, bind("sort"))),
      field("Filter by host, rack or zone", h("input", { type: "search", ...bind("filter") })),
      field("Show", select(SHOWN, bind("show"))),
      h("span.quiet", { role: "status" }, found.length < hosts.length && `${counted(found.length, "host")} shown`),
      !filters.sort && legend(),
    ),
    drawn,
  ];
}

function wantedBy({ filter, show }) {
  const text = loose(filter);
  return (host) =>
    (!show || host.remarks) && (!text || [host.name, host.rack, host.zone].some((each) => loose(each).includes(text)));
}

function usageOf(hosts) {
  const sums = {};
  for (const host of hosts) {
    for (const [name, [used, capacity]] of Object.entries(host.usage)) {
      sums[name] = [(sums[name]?.[0] ?? 0) + used, (sums[name]?.[1] ?? 0) + capacity];
    }
  }
  return sums;
}

function summary(hosts, consumers) {
  const racks = new Set(hosts.map((host) => host.rack).filter(Boolean)).size;
  const troubled = hosts.filter((host) => host.remarks).length;
  const parts = [counted(hosts.length, "host"), counted(racks, "rack"), counted(consumers, "claim")];
  if (troubled) parts.push(`${number(troubled)} ${troubled === 1 ? "needs" : "need"} attention`);
  return parts.join(" · ");
}

/** Hosts that have none of the class come last in either order. */
function byFullness(hosts, chosen, order) {
  const sign = order === "emptiest" ? 1 : -1;
  const rank = ({ usage: { [chosen]: has } }) => (has ? (sign * has[0]) / Math.max(has[1], 1) : Number.MAX_VALUE);
  const classes = [...new Set([chosen, "VCPU", "MEMORY_MB", "DISK_GB"])];
  const row = (host) => [
    [hostLink(host.name), " ", host.remarks && badge(host.remarks, "warn")],
    host.rack ?? "–",
    ...classes.map((name) => share(name, host.usage[name])),
  ];
  const draw = (some) =>
    h(
      "div.card",
      table(
        ["Host", "Rack", ...classes.map(className)],
        some.map(row),
        some.map((each) => each.name),
      ),
    );
  return inParts(
    "hosts",
    hosts.toSorted((a, b) => rank(a) - rank(b)),
    draw,
  );
}

function share(name, has) {
  return has
    ? h("div.share", meter(percent(...has), className(name)), h("b", `${percent(...has)}%`))
    : h("span.quiet", "none");
}
