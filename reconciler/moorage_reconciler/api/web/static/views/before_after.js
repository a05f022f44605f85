// A plan as the fleet before and after: every host in outline, and the hosts that it touches by name.

import { hostLink, inParts } from "../address.js";
import { useLive } from "../api.js";
import { field, h, loaded, section, select, table } from "../dom.js";
import { byClass, byName, className, counted, meter, number, percent } from "../format.js";
import { useMemo, useState } from "../vendor/hooks.js";

const MOST_COLUMNS = 400;
const MOST_WITH_GAPS = 100;

export function BeforeAndAfter({ plan }) {
  const read = useLive("overview", {}, { once: true });
  const shifts = useMemo(() => shiftsOf(plan.moves), [plan]);
  const classes = [...new Set([...shifts.values()].flatMap((each) => Object.keys(each.by)))].sort(byClass);
  const [chosen, choose] = useState(classes.includes("MEMORY_MB") ? "MEMORY_MB" : classes[0]);

  function draw({ hosts }) {
    const shares = hosts
      .filter((host) => host.usage[chosen])
      .map(
        ({
          name,
          usage: {
            [chosen]: [used, capacity],
          },
        }) => ({
          name,
          shift: shifts.get(name),
          before: percent(used, capacity),
          after: percent(Math.max(0, used + (shifts.get(name)?.by[chosen] ?? 0)), capacity),
        }),
      );
    shares.sort((a, b) => b.before - a.before || byName(a.name, b.name));
    const picker = select(
      classes.map((name) => [name, className(name)]),
      { value: chosen, onInput: (event) => choose(event.target.value) },
    );
    return [
      h(
        "div.controls",
        field("Drawn by", picker),
        h("span.quiet", "A column for each host, the fullest first. Grey ones do not change."),
      ),
      h("div.outlines", outline("Before", shares, "before"), outline("After", shares, "after")),
      inParts(
        "touched",
        shares.filter((each) => each.shift),
        touched,
      ),
    ];
  }
  return section("The fleet before and after", loaded(read, draw));
}

/** By host, the guests that come and go, and what that changes by class. A disk in a pool does not move. */
function shiftsOf(moves) {
  const shifts = new Map();
  for (const move of moves) {
    const held = Object.values(move.allocations)
      .flatMap(Object.entries)
      .filter(([name]) => name !== "DISK_GB");
    for (const [host, sign, way] of [
      [move.from, -1, "leave"],
      [move.to, 1, "arrive"],
    ]) {
      if (!shifts.has(host)) shifts.set(host, { leave: 0, arrive: 0, by: {} });
      const shift = shifts.get(host);
      shift[way] += 1;
      for (const [name, amount] of held) shift.by[name] = (shift.by[name] ?? 0) + sign * amount;
    }
  }
  return shifts;
}

function outline(heading, shares, side) {
  // In a large fleet a column stands for several hosts. It shows the one that changes most.
  const size = Math.ceil(shares.length / MOST_COLUMNS);
  const moved = (each) => Math.abs(each.after - each.before);
  const columns = Array.from({ length: Math.ceil(shares.length / size) }, (_, n) =>
    shares.slice(n * size, (n + 1) * size).reduce((most, each) => (moved(each) > moved(most) ? each : most)),
  );
  const width = columns.length > MOST_WITH_GAPS ? 1 : 0.85;
  const path = (changes) =>
    columns
      .map((each, at) => (Boolean(each.shift) === changes ? `M${at} 100v-${each[side]}h${width}V100z` : ""))
      .join("");
  const [least, most] = shares.reduce(
    ([low, high], each) => [Math.min(low, each[side]), Math.max(high, each[side])],
    [Infinity, 0],
  );
  const range = `${counted(shares.length, "host")}, from ${least}% to ${most}% full`;
  return h(
    "div.card",
    h("div.spread", h("h3", heading), h("span.quiet", range)),
    h(
      "svg",
      {
        viewBox: `0 0 ${columns.length} 100`,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": `${heading}: ${range}`,
      },
      h("path.still", { d: path(false) }),
      h("path.changes", { d: path(true) }),
    ),
  );
}

function touched(some) {
  const bar = (share, label) => h("div.share", meter(share, label), h("b", `${share}%`));
  const row = ({ name, before, after, shift: { leave, arrive } }) => [
    hostLink(name),
    bar(before, "Before"),
    bar(after, "After"),
    [leave > 0 && `${number(leave)} out`, arrive > 0 && `${number(arrive)} in`].filter(Boolean).join(", "),
  ];
  return h("div.card", table(["Host", "Before", "After", "Guests"], some.map(row)));
}
