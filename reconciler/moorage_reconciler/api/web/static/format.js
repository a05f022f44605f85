// Words and figures that several views show.

import { h } from "./dom.js";

const LEADING_CLASSES = ["VCPU", "PCPU", "MEMORY_MB", "DISK_GB"];
const HEAT_BOUNDS = [25, 50, 75, 90];
const numbers = new Intl.NumberFormat("en");

/** numa2 comes before numa10. */
export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const number = (value) => numbers.format(value);
export const words = (name) => name.replaceAll("_", " ");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const heat = (share) => `heat${HEAT_BOUNDS.filter((bound) => share >= bound).length}`;

export function byClass(a, b) {
  const rank = (name) => [...LEADING_CLASSES, name].indexOf(name);
  return rank(a) - rank(b) || byName(a, b);
}

/** Only no use at all is 0%, and only full use is 100%. */
export function percent(used, capacity) {
  if (used === 0) return 0;
  if (used >= capacity) return capacity ? Math.ceil((100 * used) / capacity) : 100;
  return Math.max(1, Math.floor((100 * used) / capacity));
}

export function meter(share, label) {
  const range = { "aria-valuenow": Math.min(share, 100), "aria-label": label };
  return h(`span.bar.${heat(share)}`, { role: "meter", "--fill": `${share}%`, ...range });
}

export function usageBar(name, { used, capacity }) {
  const share = percent(used, capacity);
  const over = used > capacity && h("strong.over", ` ${number(used - capacity)} over`);
  const figures = h("span", `${number(used)} / ${number(capacity)}`, over);
  return h("div.usage", h("code", name), meter(share, name), h("b", `${share}%`), figures);
}

export function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

export function lastReport(host) {
  if (host.secondsSinceReport === null) return "no report since the reconciler started";
  const age = duration(host.secondsSinceReport);
  return host.freshness === "silent" ? `silent for ${age}` : `reported ${age} ago`;
}

/** What a consumer holds, a line for each provider. The host's name is said once at most. */
export function holdings(byProvider, host) {
  const short = (name) => (name.startsWith(`${host}-`) ? name.slice(host.length + 1) : name);
  const lines = Object.keys(byProvider).sort(byName).map((provider) => {
    const held = byProvider[provider];
    const amounts = Object.keys(held).sort(byClass).map((name) => `${name} ${number(held[name])}`);
    return h("div", h("code.quiet", short(provider)), " ", h("code", amounts.join(", ")));
  });
  return lines.length ? lines : "no claim";
}

/** A table of [what, before, after], where a side that is absent is undefined. */
export function diff(rows) {
  const row = ([what, before, after]) =>
    h("tr", h("th", { scope: "row" }, what), side("del", "−", before), side("ins", "+", after));
  const side = (tag, sign, value) =>
    h("td", value === undefined ? h("span.quiet", "none") : h(tag, `${sign} ${value}`));
  const head = ["What", "Before", "After"].map((each) => h("th", { scope: "col" }, each));
  return h("table.diff", h("thead", h("tr", head)), h("tbody", rows.map(row)));
}
