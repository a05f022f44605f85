// Words and figures that several views show.

import { badge, h } from "./dom.js";

const LEADING_CLASSES = ["VCPU", "PCPU", "MEMORY_MB", "DISK_GB"];
const CLASS_NAMES = { VCPU: "vCPUs", MEMORY_MB: "Memory", DISK_GB: "Disk", PGPU: "GPUs", SRIOV_NET_VF: "VFs" };
const MEBIBYTES = { MEMORY_MB: 1, DISK_GB: 1024 };
const HEAT_BOUNDS = [25, 50, 75, 90];
const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

/** What is older than this may mislead, so its age is said. */
export const OLD_SECONDS = 60;

/** numa2 comes before numa10. */
export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const number = (value) => (Number.isInteger(value) && value < 1000 ? String(value) : numbers.format(value));
export const words = (name) => name.replaceAll("_", " ");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const heat = (share) => `heat${HEAT_BOUNDS.filter((bound) => share >= bound).length}`;
export const className = (name) => CLASS_NAMES[name] ?? name;
export const moment = (at) => h("time", { datetime: at }, `${at.slice(0, 19).replace("T", " ")} UTC`);

/** For filters, which ignore letter case, spaces and what stands for a space. */
export const loose = (text = "") => text.toLowerCase().replace(/[\s_-]+/g, "");

/** Where a sentence gives both a guest's name and its UUID, the name is enough beside a link. */
export const withoutUuids = (text) => text.replace(/ \([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\)/g, "");

export function byClass(a, b) {
  const rank = (name) => [...LEADING_CLASSES, name].indexOf(name);
  return rank(a) - rank(b) || byName(a, b);
}

/** "12 GiB", or "12 of 64 GiB" with the unit that suits the last. */
export function amounts(name, ...values) {
  if (!(name in MEBIBYTES)) return values.map(number).join(" of ");
  const units = [
    ["TiB", 2 ** 20],
    ["GiB", 2 ** 10],
  ];
  const [unit, size] = units.find(([, each]) => values.at(-1) * MEBIBYTES[name] >= 2 * each) ?? ["MiB", 1];
  return `${values.map((each) => number((each * MEBIBYTES[name]) / size)).join(" of ")} ${unit}`;
}

export function sizeOf({ vcpus, ramMb, diskGb }) {
  const disk = diskGb > 0 && `${amounts("DISK_GB", diskGb)} disk`;
  return [counted(vcpus, "vCPU"), amounts("MEMORY_MB", ramMb), disk].filter(Boolean).join(", ");
}

/** What a flavor gives beyond its size, such as "PGPU 1". */
export function extrasOf({ resources = {} }) {
  return Object.entries(resources)
    .filter(([name]) => !["VCPU", "MEMORY_MB", "DISK_GB"].includes(name))
    .map((each) => each.join(" "));
}

/** Only no use at all is 0%, and only full use is 100%. */
export function percent(used, capacity) {
  if (used === 0) return 0;
  if (used >= capacity) return capacity ? Math.ceil((100 * used) / capacity) : 100;
  return Math.max(1, Math.floor((100 * used) / capacity));
}

export function meter(share, label, role = "meter") {
  const range = { role, "aria-valuenow": Math.min(share, 100), "aria-label": label };
  return h(`span.bar.${role === "meter" ? heat(share) : "progress"}`, { style: { "--fill": `${share}%` }, ...range });
}

/** A card for each class, from its use and its capacity. A capacity of null is no limit. */
export function totals(usage) {
  const card = (name) => {
    const [used, capacity] = usage[name];
    const share = capacity !== null && percent(used, capacity);
    return h(
      "div.card",
      h("div.spread", h("span", className(name)), h("b", share === false ? amounts(name, used) : `${share}%`)),
      share !== false && meter(share, className(name)),
      h("span.quiet", share === false ? "no limit" : amounts(name, used, capacity)),
    );
  };
  return h("div.totals", Object.keys(usage).sort(byClass).map(card));
}

export function duration(seconds) {
  const units = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
  ];
  const [unit, size] = units.find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

export function lastReport(host) {
  if (host.secondsSinceReport === null) return "no report since the reconciler started";
  const age = duration(host.secondsSinceReport);
  return host.freshness === "silent" ? `silent for ${age}` : `reported ${age} ago`;
}

/** A domain that is not listed is absent only if the host's list is whole and recent. */
export function domainState(guest, host) {
  if (guest?.state) return badge(guest.state, guest.state === "running" ? "good" : "plain");
  const absent = host && host.guests !== null && host.freshness === "fresh";
  return absent ? badge("no domain", "bad") : badge("unknown", "warn");
}

export function instanceState({ status, taskState, powerState, action, hostSilent }) {
  const power = powerState === "nostate" ? "unknown" : powerState;
  const tone = { running: "good", shutoff: "plain", crashed: "bad" }[power] ?? "warn";
  const state = { ACTIVE: [power, tone], BUILD: ["building", "busy"], ERROR: ["failed", "bad"] }[status];
  const doing = action?.name ?? (taskState && words(taskState));
  return h(
    "span.badges",
    badge(...(state ?? [status.toLowerCase()])),
    doing && badge(`${doing}…`, "busy"),
    hostSilent && badge("may be out of date", "warn"),
  );
}

/** What a consumer holds, a line for each provider. The host's name is said once at most. */
export function holdings(byProvider, host) {
  const short = (name) => (name.startsWith(`${host}-`) ? name.slice(host.length + 1) : name);
  const lines = Object.keys(byProvider)
    .sort(byName)
    .map((provider) => {
      const held = byProvider[provider];
      const each = Object.keys(held)
        .sort(byClass)
        .map((name) => `${name} ${number(held[name])}`);
      return h("div", h("code.quiet", short(provider)), " ", h("code", each.join(", ")));
    });
  return lines.length ? lines : "no claim";
}

/** A table of [what, before, after], where a side that is absent is undefined. Both sides are totals. */
export function diff(rows) {
  const side = (tag, value) => h("td", value === undefined ? h("span.quiet", "none") : h(tag, value));
  const row = ([what, before, after]) =>
    h("tr", h("th", { scope: "row" }, what), side("del", before), side("ins", after));
  const head = ["What", "Before", "After"].map((each) => h("th", { scope: "col" }, each));
  return h("table.diff", h("thead", h("tr", head)), h("tbody", rows.map(row)));
}

export function repairOf({ changes }) {
  const amount = (value) => (value ? number(value) : undefined);
  return diff(
    changes.map((each) => [`${each.provider} ${each.resourceClass}`, amount(each.before), amount(each.after)]),
  );
}
