// The heat map. However many hosts it has, it is one tab stop, and the arrow keys move within it.

import { address } from "./address.js";
import { h } from "./dom.js";
import { byName, counted, heat, number, percent, words } from "./format.js";

const MOST_WITH_LABELS = 200;
const MOST_IN_A_CARD = 500;
const HINT = "Point at a host, or press Tab and use the arrow keys. Enter opens it.";

export function legend() {
  const cell = (share) => h(`span.cell.${heat(share)}`, { "--fill": `${share}%` });
  const scale = h("span", "0%", [10, 35, 60, 80, 100].map(cell), "100%");
  return h(
    "div.legend.dense.quiet",
    { "aria-hidden": "true" },
    scale,
    h("span", h("span.cell.absent"), "has none"),
    h("span", h("span.cell.trouble"), "needs attention"),
  );
}

export function heatMap(hosts, resourceClass) {
  const labelled = hosts.length <= MOST_WITH_LABELS;
  const racks = [...Map.groupBy(hosts, (host) => host.rack ?? "")];
  racks.sort(([a], [b]) => !a - !b || byName(a, b));
  const readout = h("p.readout", HINT);
  const tell = ({ target }) => {
    readout.textContent = target.closest(".cell")?.ariaLabel ?? readout.textContent;
  };
  const map = h(
    `div.map.${labelled ? "labelled" : "dense"}`,
    { role: "group", "aria-label": `Use of ${resourceClass} by rack. ${HINT}` },
    racks.flatMap(inCards).map(([name, members]) => rack(name, members, resourceClass, labelled)),
  );
  map.addEventListener("mouseover", tell);
  map.addEventListener("focusin", tell);
  moveByKeys(map);
  return [map, readout];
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
    `section.card.rack${hosts.length > MOST_WITH_LABELS / 2 ? ".wide" : ""}`,
    h("div.spread", h("h2", name), h("span.quiet", about.join(" · "))),
    h("div.cells", hosts.map((host) => cell(host, resourceClass, labelled))),
  );
}

function cell({ name, usage, troubles = [] }, resourceClass, labelled) {
  const amounts = usage[resourceClass];
  const share = amounts ? percent(...amounts) : 0;
  const figures = amounts ? amounts.map(number).join(" of ") : "none";
  const remarks = troubles.map(words).join(", ");
  const use = amounts ? `${share}%, ${figures} ${resourceClass}` : `no ${resourceClass}`;
  return h(
    `a.cell.${amounts ? heat(share) : "absent"}${remarks && ".trouble"}`,
    {
      href: address("host", { name }),
      tabindex: -1,
      "aria-label": `${name}: ${use}${remarks && `; ${remarks}`}`,
      "--fill": `${share}%`,
    },
    labelled && [
      h("span.name", name),
      remarks && h("span.badge.warn", `! ${remarks}`),
      h("span.figures", figures),
      h("b", amounts ? `${share}%` : "–"),
    ],
  );
}

function moveByKeys(map) {
  const cells = [...map.querySelectorAll(".cell")];
  let current = cells[0];
  current.tabIndex = 0;
  map.addEventListener("focusin", ({ target }) => {
    current.tabIndex = -1;
    current = target;
    current.tabIndex = 0;
  });
  map.addEventListener("keydown", (event) => {
    const [at, rack] = [cells.indexOf(current), current.closest(".rack")];
    const first = (section) => section?.querySelector(".cell");
    const columns = getComputedStyle(current.parentNode).gridTemplateColumns.split(" ").length;
    const inRack = (each) => rack.contains(each ?? null) && each;
    const moves = {
      ArrowLeft: () => cells[at - 1],
      ArrowRight: () => cells[at + 1],
      ArrowUp: () => inRack(cells[at - columns]) || rack.previousSibling?.lastChild.lastChild,
      ArrowDown: () => inRack(cells[at + columns]) || first(rack.nextSibling),
      PageUp: () => first(rack.previousSibling),
      PageDown: () => first(rack.nextSibling),
      Home: () => cells[0],
      End: () => cells.at(-1),
    };
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    moves[event.key]()?.focus();
  });
}
