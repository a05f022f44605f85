// The fleet: totals by class, and the heat map with its controls.

import { remember } from "./address.js";
import { get } from "./api.js";
import { empty, field, fill, h, select, title } from "./dom.js";
import { byClass, byName, counted, meter, number, percent } from "./format.js";
import { heatMap, legend } from "./heatmap.js";

const SHOWN = [["", "All hosts"], ["trouble", "Hosts that need attention"]];

export async function fleet(values) {
  const { hosts, consumers } = await get("overview");
  if (!hosts.length) {
    const hint = ["No host has reported yet. Start an agent with ", h("code", "moorage-agent run")];
    return [title("Fleet"), empty(hint, ".")];
  }
  hosts.sort((a, b) => byName(a.name, b.name));
  const totals = totalsOf(hosts);
  const classes = [...totals.keys()].sort(byClass);
  const chosen = totals.has(values.class) ? values.class : classes[0];

  const controls = {
    class: select(classes.map((name) => [name, name]), chosen, { oninput: redraw }),
    filter: h("input", { type: "search", value: values.filter, oninput: redraw }),
    show: select(SHOWN, values.show, { oninput: redraw }),
  };
  const matches = h("span.quiet", { role: "status" });
  const map = h("div");

  function redraw(event) {
    const now = Object.fromEntries(Object.entries(controls).map(([name, c]) => [name, c.value]));
    if (event) remember("fleet", now);
    const found = hosts.filter(wantedBy(now));
    matches.textContent = found.length < hosts.length ? `${counted(found.length, "host")} shown` : "";
    fill(map, found.length ? heatMap(found, now.class) : empty("No host matches."));
  }
  redraw();

  return [
    title("Fleet", summary(hosts, consumers)),
    h("div.totals", classes.map((name) => total(name, totals.get(name)))),
    h(
      "div.controls",
      field("Resource class", controls.class),
      field("Filter by host or rack", controls.filter),
      field("Show", controls.show),
      matches,
      legend(),
    ),
    map,
  ];
}

function wantedBy({ filter, show }) {
  const text = filter.trim().toLowerCase();
  const named = (name) => name?.toLowerCase().includes(text);
  return (host) => (!show || host.troubles) && (named(host.name) || named(host.rack));
}

function totalsOf(hosts) {
  const totals = new Map();
  for (const host of hosts) {
    for (const [name, [used, capacity]] of Object.entries(host.usage)) {
      const [usedBefore, capacityBefore] = totals.get(name) ?? [0, 0];
      totals.set(name, [usedBefore + used, capacityBefore + capacity]);
    }
  }
  return totals;
}

function summary(hosts, consumers) {
  const racks = new Set(hosts.map((host) => host.rack).filter(Boolean)).size;
  const troubled = hosts.filter((host) => host.troubles).length;
  const parts = [counted(hosts.length, "host"), counted(racks, "rack"), counted(consumers, "claim")];
  if (troubled) parts.push(`${number(troubled)} ${troubled === 1 ? "needs" : "need"} attention`);
  return parts.join(" · ");
}

function total(name, [used, capacity]) {
  const share = percent(used, capacity);
  return h(
    "div.card",
    h("div.spread", h("code", name), h("b", `${share}%`)),
    meter(share, name),
    h("span.quiet", `${number(used)} of ${number(capacity)}`),
  );
}
