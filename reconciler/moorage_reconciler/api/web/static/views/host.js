// One host: what needs attention, its provider tree with usage and traits, and its guests.

import { opens } from "../actions/dialog.js";
import { Disable, Enable } from "../actions/hosts.js";
import { buttonLink, guestLink, inParts, link } from "../address.js";
import { useLive } from "../api.js";
import { badge, button, empty, h, joined, loaded, section, table, title, withCode } from "../dom.js";
import { byClass, byName, domainState, holdings, lastReport, meter, number, percent, totals } from "../format.js";
import { asOf, concernCard, ranked, useAttention } from "./concerns.js";

// Its own troubles are told in more detail below.
const CONCERNS = ["drift", "group", "failed", "hold", "loss", "unchecked", "plan", "move"];

export function Host({ values: { name } }) {
  const page = useLive(name ? "trees" : null, { host: name });
  const attention = useAttention({ host: name }, name).data;
  if (!name) return [title("Host"), empty(link("Choose a host from the fleet", "fleet"))];
  const [tree, ...pools] = page.data?.trees ?? [];
  const draw = () => [
    tree.host && notices(tree.host),
    tree.clashes.map((clash) => h("p.notice.bad", "Refused: ", withCode(clash.message))),
    tree.host &&
      totals(Object.fromEntries(Object.entries(tree.host.usage).map(([each, u]) => [each, [u.used, u.capacity]]))),
    attention && concerns(attention, tree),
    h(
      "div.columns",
      section(tree.host ? "Guests" : "Claims", guests(tree)),
      section("Providers", [tree, ...pools].map(providers)),
    ),
  ];
  return [title(tree?.name ?? name, tree && about(tree), tree && actions(tree)), loaded(page, draw)];
}

function about({ name, host }) {
  const links = [link("devices", "devices", { host: name, kind: "all" }), link("journal", "journal", { host: name })];
  if (!host) return ["No agent manages this tree · ", joined(links)];
  const place = Object.entries(host.topology).map(([level, value]) => `${level} ${value}`);
  return [
    [...place, `${host.layout} layout`, lastReport(host), ""].join(" · "),
    joined([link("drift", "drift", { host: name }), ...links]),
  ];
}

function actions({ name, host }) {
  return [
    host && button(host.disabled ? "Enable…" : "Disable…", opens(host.disabled ? Enable : Disable, { host })),
    buttonLink("Drain…", "plans", { kind: "drain", host: name }),
  ];
}

function concerns(attention, { name, host }) {
  const books = ranked(attention, ["drift", "unchecked"]);
  const isClean = host && books.every((each) => each.total === 0);
  return [
    isClean && h("ul.checks", h("li.good", "Its books match what it runs", asOf(books))),
    h(
      "div.concerns",
      ranked(attention, CONCERNS)
        .filter((each) => each.total)
        .map((each) => concernCard(each, { host: name })),
    ),
  ];
}

function notices(host) {
  const troubles = [
    host.freshness !== "fresh" && `What is shown may be old: ${lastReport(host)}`,
    host.disabled && `Disabled${host.disabledReason ? `: ${host.disabledReason}` : ""}`,
    host.cannotBuild && `It cannot build guests: ${host.cannotBuild}`,
    ...Object.entries(host.unbuildable).map(([name, why]) => `No guest is built on ${name}: ${why}`),
    ...host.withheld.filter((each) => each.by !== "agent").map(withholding),
    host.blocked && `Its reported tree cannot be applied: ${host.blocked}`,
    ...host.vanished.map((name) => `Hardware of ${name} is gone, but still allocated`),
    ...host.overCapacity.map((each) => `Over capacity: ${each}`),
    ...Object.entries(host.incomplete).map(
      ([source, reasons]) => `Could not read all of ${source}: ${reasons.join("; ")}`,
    ),
  ];
  return [
    troubles.filter(Boolean).map((each) => h("p.notice.warn", withCode(each))),
    host.notes.map((each) => h("p.notice", withCode(each))),
  ];
}

function withholding({ device, provider, reason, heldBy }) {
  const held = heldBy.length ? `; still held by ${heldBy.join(", ")}` : "";
  return `${device}${provider ? "" : " (no longer reported)"} is withheld: ${reason}${held}`;
}

function providers(tree) {
  const children = Map.groupBy(tree.providers, (each) => each.parent);
  const below = (name) => children.has(name) && h("ul.tree", children.get(name).map(item));
  const item = (each) => h("li", provider(each, tree.host), below(each.name));
  return below(null);
}

function provider({ name, usage, traits, vanished, unbooked }, host) {
  const withheld = new Set(host?.withheld.filter((each) => each.provider === name).map((each) => each.device));
  const badges = [
    vanished.map((each) => badge(`${each} vanished`, "bad")),
    withheld.size > 0 && badge(`${withheld.size} withheld`, "warn"),
    host && Object.hasOwn(host.unbuildable, name) && badge("cannot build", "warn"),
  ];
  return h(
    "div.card",
    h("h3", name, badges),
    Object.keys(usage)
      .sort(byClass)
      .map((each) => usageBar(each, usage[each])),
    Object.entries(unbooked).map(([each, n]) => h("p.quiet", `Guests use or block ${n} ${each} that no claim counts.`)),
    traits.length > 0 &&
      h(
        "ul.traits",
        { "aria-label": "Traits" },
        traits.map((each) => h("li", each)),
      ),
  );
}

function usageBar(name, { used, capacity }) {
  const share = percent(used, capacity);
  const over = used > capacity && h("strong.over", ` ${number(used - capacity)} over`);
  const figures = h("span.figures", `${number(used)} / ${number(capacity)}`, over);
  return h("div.usage", h("code", name), meter(share, name), h("b", `${share}%`), figures);
}

function guests({ name, host, guests: all }) {
  if (!all.length) return empty(host?.guests === null ? "Its guests are unknown." : "None.");
  const row = (guest) => [
    guestLink(guest.uuid, guest.name),
    domainState(guest, host),
    holdings(guest.allocations, name),
  ];
  const draw = (some) =>
    h(
      "div.card",
      table(
        ["Guest", "Domain", "Holds"],
        some.map(row),
        some.map((each) => each.uuid),
      ),
    );
  return inParts(
    "guests",
    all.toSorted((a, b) => byName(a.name ?? "", b.name ?? "")),
    draw,
  );
}
