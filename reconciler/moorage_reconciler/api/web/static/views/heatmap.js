// The heat map. However many hosts it has, it is one tab stop, and the arrow keys move within it.

import { address } from "../address.js";
import { h } from "../dom.js";
import { amounts, byName, counted, heat, percent } from "../format.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";

const MOST_WITH_LABELS = 200;
const MOST_IN_A_CARD = 200;
const SQUARES_IN_A_ROW = 10;
const HOST_ADDRESS = `${address("host")}?name=`;
const HINT = "Point at a host, or press Tab and use the arrow keys. Enter opens it.";

export function legend() {
  const cell = (share) => h(`span.cell.${heat(share)}`, { style: { "--fill": `${share}%` } });
  return h(
    "div.legend.dense.quiet",
    { "aria-hidden": "true" },
    h("span", "0%", [10, 35, 60, 80, 100].map(cell), "100%"),
    h("span", h("span.cell.absent"), "has none"),
    h("span", h("span.cell.trouble"), "needs attention"),
  );
}

// The focus and the readout are set directly, since drawing 10,000 hosts for each key would be slow.
export function HeatMap({ hosts, resourceClass }) {
  const [map, readout, stop] = [useRef(), useRef(), useRef()];
  const labelled = hosts.length <= MOST_WITH_LABELS;
  const racks = [...Map.groupBy(hosts, (host) => host.rack ?? "")];
  racks.sort(([a], [b]) => !a - !b || byName(a, b));

  function stopAt(cell) {
    if (stop.current) stop.current.tabIndex = -1;
    stop.current = Object.assign(cell, { tabIndex: 0 });
  }
  useLayoutEffect(() => {
    readout.current.textContent ||= HINT;
    if (!stop.current?.isConnected) stopAt(map.current.querySelector(".cell"));
  });
  const tell = ({ target }) =>
    (readout.current.textContent = target.closest(".cell")?.ariaLabel ?? readout.current.textContent);
  const events = { onMouseOver: tell, onFocusIn: (event) => (tell(event), stopAt(event.target)), onKeyDown: moveByKey };
  return h(
    "div",
    h(
      `div.map.${labelled ? "labelled" : "dense"}`,
      { ref: map, role: "group", "aria-label": `Use of ${resourceClass} by rack. ${HINT}`, ...events },
      racks.flatMap(inCards).map(([name, members]) => rack(name, members, resourceClass, labelled)),
    ),
    h("p.readout", { ref: readout }),
  );
}

/** A fleet that declares no racks is cut up too, so that what is out of sight is not laid out. */
function inCards([rackName, hosts]) {
  const name = rackName || "No rack";
  const count = Math.ceil(hosts.length / MOST_IN_A_CARD);
  return Array.from({ length: count }, (_, n) => [
    count > 1 ? `${name} (${n + 1} of ${count})` : name,
    hosts.slice(n * MOST_IN_A_CARD, (n + 1) * MOST_IN_A_CARD),
  ]);
}

function rack(name, hosts, resourceClass, labelled) {
  const sum = (side) => hosts.reduce((all, host) => all + (host.usage[resourceClass]?.[side] ?? 0), 0);
  const zones = [...new Set(hosts.map((host) => host.zone).filter(Boolean))];
  const use = sum(1) > 0 && `${percent(sum(0), sum(1))}%`;
  const about = [...zones, labelled && counted(hosts.length, "host"), use].filter(Boolean);
  return h(
    "section.card.rack",
    { key: name, style: { "--rows": Math.ceil(hosts.length / SQUARES_IN_A_ROW) } },
    h("div.spread", h("h2", name), h("span.quiet", about.join(" · "))),
    h(
      "div.cells",
      hosts.map((host) => cell(host, resourceClass, labelled)),
    ),
  );
}

function cell({ name, usage, remarks }, resourceClass, labelled) {
  const has = usage[resourceClass];
  const share = has ? percent(...has) : 0;
  const figures = has ? amounts(resourceClass, ...has) : "none";
  const use = has ? `${share}%, ${figures} ${resourceClass}` : `no ${resourceClass}`;
  return h(
    `a.cell.${has ? heat(share) : "absent"}${remarks && ".trouble"}`,
    {
      key: name,
      href: HOST_ADDRESS + encodeURIComponent(name),
      tabindex: -1,
      "aria-label": `${name}: ${use}${remarks && `; ${remarks}`}`,
      style: `--fill:${share}%`,
    },
    labelled && [
      h("span.name", h("span", name), remarks && h("span.badge.warn", `! ${remarks}`)),
      h("span.figures", figures),
      h("b", has ? `${share}%` : "–"),
    ],
  );
}

function moveByKey(event) {
  const { target: current, currentTarget: map } = event;
  const [cells, rack] = [[...current.parentNode.children], current.closest(".rack")];
  const at = cells.indexOf(current);
  const columns = map.classList.contains("dense") ? SQUARES_IN_A_ROW : 1;
  const first = (section) => section?.lastChild.firstChild;
  const last = (section) => section?.lastChild.lastChild;
  const moves = {
    ArrowLeft: () => cells[at - 1] ?? last(rack.previousSibling),
    ArrowRight: () => cells[at + 1] ?? first(rack.nextSibling),
    ArrowUp: () => cells[at - columns] ?? last(rack.previousSibling),
    ArrowDown: () => cells[at + columns] ?? first(rack.nextSibling),
    PageUp: () => first(rack.previousSibling),
    PageDown: () => first(rack.nextSibling),
    Home: () => first(map.firstChild),
    End: () => last(map.lastChild),
  };
  if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  moves[event.key]()?.focus();
}
