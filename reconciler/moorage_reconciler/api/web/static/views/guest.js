// One guest: where it is, what it holds, its addresses, power, drift, events and console log.

import { opens } from "../actions/dialog.js";
import { Power } from "../actions/power.js";
import { disclosure, hostLink, inParts, link } from "../address.js";
import { instancePath, useLive } from "../api.js";
import { badge, button, empty, facts, h, joined, loaded, section, table, title, withCode } from "../dom.js";
import { extrasOf, holdings, instanceState, meter, moment, sizeOf } from "../format.js";
import { may, useMe } from "../session.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";
import { asOf, concernCard, ranked, useAttention } from "./concerns.js";

const LOG_LINES = 500;
const LOG_EVERY_MS = 10_000;
const TONES = { success: "good", warning: "warn", error: "bad" };
const ESCAPE_CODES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*|.)|[\x00-\x08\x0b-\x1f\x7f]/g;

export function Guest({ values: { id = "" } }) {
  const me = useMe();
  const read = useLive(`guests/${encodeURIComponent(id)}`, {}, { cheap: true });
  const ownRead = useLive(read.data?.project ? instancePath(read.data) : null, {}, { cheap: true });
  const instance = ownRead.data;
  const guest = read.data && (instance || !read.data.project) ? { ...read.data, instance } : undefined;
  const attention = useAttention({ guest: guest?.id }, me.admin && guest).data;
  // A member may not see a claim, but may see what the flavor asks for.
  const flavors = useLive(!me.admin && may(me, "GetCatalogue") ? "flavors" : null, {}, { once: true }).data?.flavors;
  const draw = () => [
    instance && notices(instance),
    attention && concerns(attention, guest),
    h(
      "div.columns",
      section("About", h("div.card", facts(about(guest, me, flavors)))),
      h(
        "div",
        me.admin && section("What it holds", h("div.card", holdings(guest.allocations))),
        instance && section("Addresses", addresses(instance)),
      ),
    ),
    instance &&
      may(guest, "ReadInstanceLog") &&
      h(
        "div.stack.apart",
        disclosure("log", h("b", "Console log"), () => h(ConsoleLog, { instance })),
      ),
    instance && section("Events", h(Events, { instance, me })),
  ];
  const state = instance ? instanceState(instance) : guest && "Moorage has only its claim or its domain";
  return [
    title(guest?.name ?? "Guest", state, instance && powerButtons(guest)),
    loaded({ data: guest, error: read.error ?? ownRead.error }, draw),
  ];
}

function powerButtons({ instance, ...guest }) {
  if (instance.status !== "ACTIVE" || instance.taskState || instance.action || instance.launcher === "external")
    return null;
  const verbs = { running: ["Reboot", "Stop"], shutoff: ["Start"] }[instance.powerState] ?? ["Start", "Stop"];
  return verbs
    .filter((verb) => may(guest, `${verb}Instance`))
    .map((verb) => button(`${verb}…`, opens(Power, { instance, verb })));
}

function notices({ fault, note, move, lastAction }) {
  const said = ({ message, detail }) => withCode([message, detail].filter(Boolean).join(" · "));
  return [
    fault && h("p.notice.bad", said(fault)),
    lastAction?.message &&
      h(`p.notice.${TONES[lastAction.result]}`, `Its last action, ${lastAction.name}: `, said(lastAction)),
    note && h("p.notice.busy", withCode(note)),
    move &&
      h(
        "div.notice.busy",
        `Moving${move.to ? ` to ${move.to}` : ""}: ${move.stage}`,
        meter(move.percent ?? 0, "Sent", "progressbar"),
      ),
  ];
}

function concerns(attention, { id, name, hosts }) {
  const found = ranked(attention, ["drift", "unchecked", "hold", "group"]);
  const isClean = hosts.length > 0 && found.slice(0, 2).every((each) => each.total === 0);
  return [
    isClean && h("ul.checks", h("li.good", "No drift found", asOf(found))),
    h(
      "div.concerns",
      found.filter((each) => each.total).map((each) => concernCard(each, { consumer: id, name: name ?? id })),
    ),
  ];
}

function about({ id, instance, hosts, domains }, me, flavors) {
  const place = (name) => [
    hostLink(name),
    (!instance || hosts.length > 1) && [" ", badge(Object.hasOwn(domains, name) ? domains[name] : "no domain listed")],
  ];
  const always = [
    ["Host", joined(hosts.map(place))],
    ["UUID", h("code", id)],
  ];
  const more = me.admin && [
    link("In the journal", "journal", { consumer: id }),
    instance?.fault && link("Why it failed", "explain", { instance: id }),
  ];
  const { project, flavor, placementGroup: group } = instance ?? {};
  const described = instance && [
    ["Zone", instance.availabilityZone],
    ["Project", me.admin ? link(project, "guests", { project }) : project],
    ["Size", `${flavor ? `${flavor}: ` : ""}${sizeOf(instance)}`],
    ["Flavor also gives", extrasOf(flavors?.find((each) => each.name === flavor) ?? {}).join(", ")],
    ["Image", instance.image],
    ["Networks", instance.networks.join(", ")],
    ["Volumes", instance.volumes.join(", ")],
    ["Group", group && (may(me, "GetPlacementGroup") ? link(group, "group", { project, id: group }) : group)],
    [instance.launcher === "adopted" ? "Adopted" : "Created", moment(instance.createdAt)],
  ];
  return [...always, ...(described || []), ["More", more && joined(more.filter(Boolean))]];
}

function addresses({ addresses: found = [], macs, addressNote }) {
  const rows = found.map(({ ip, mac, source }) => [h("code", ip), h("code", mac), source]);
  const bare = macs
    .filter((mac) => !found.some((each) => each.mac === mac))
    .map((mac) => ["not known", h("code", mac), "–"]);
  const all = [...rows, ...bare];
  return h(
    "div.card",
    all.length ? table(["IP address", "MAC", "Known from"], all) : "None is known.",
    addressNote && h("p.quiet", addressNote),
  );
}

function Events({ instance, me }) {
  const row = ({ at, event, result, error, detail, host }) => [
    moment(at),
    h("code", event),
    [badge(result, TONES[result]), " ", [error, detail].filter(Boolean).join(" · ")],
    ...(me.admin ? [host ?? "–"] : []),
  ];
  const draw = (some) =>
    h("div.card", table(["When", "Event", "Result", ...(me.admin ? ["Host"] : [])], some.map(row)));
  const read = useLive(`${instancePath(instance)}/events`);
  return loaded(read, ({ events }) => (events.length ? inParts("events", events.toReversed(), draw) : empty("None.")));
}

function ConsoleLog({ instance }) {
  const read = useLive(`${instancePath(instance)}/console-log`, { lines: LOG_LINES }, { every: LOG_EVERY_MS });
  const [pane, atEnd] = [useRef(), useRef(true)];
  useLayoutEffect(() => void (atEnd.current && pane.current?.scrollTo(0, pane.current.scrollHeight)), [read.data]);
  const onScroll = ({ target }) => (atEnd.current = target.scrollTop + target.clientHeight >= target.scrollHeight - 2);
  const props = { ref: pane, onScroll, tabindex: 0, role: "region", "aria-label": "Console log" };
  return loaded(read, ({ text }) => h("pre.log", props, text.replace(ESCAPE_CODES, "") || "It has written nothing."));
}
