// What a heal would find and do now, each finding with its evidence. Looking applies nothing.

import { opens } from "../actions/dialog.js";
import { Heal } from "../actions/heal.js";
import { disclosure, guestLink, hostLink, inParts, link, useFilters, useSettled } from "../address.js";
import { useLive } from "../api.js";
import { badge, button, empty, field, h, loaded, table, title, withCode } from "../dom.js";
import { counted, domainState, holdings, lastReport, loose, repairOf, words } from "../format.js";

const MOST_OPEN = 5;
const STANDINGS = {
  drift: { rank: 0, tone: "bad", text: "The books have drifted." },
  incomplete: { rank: 1, tone: "warn", text: "Some of the fleet cannot be checked." },
  ok: { rank: 2, tone: "good", text: "The books match the hosts." },
};
// The button says that.
const HOW_TO_APPLY = "Nothing was changed.";

export function Drift({ values }) {
  const [{ filter, host }, bind] = useFilters(values);
  const read = useLive("heal/preview", {}, { every: 5000 });
  const report = read.data;
  const all = report?.findings.toSorted((a, b) => STANDINGS[a.standing].rank - STANDINGS[b.standing].rank) ?? [];
  const within = all.filter((each) => !host || each.hosts.includes(host));
  const found = within.filter((each) => searchable(each).includes(loose(filter)));
  const rows = (some) =>
    h(
      "div.stack",
      some.map((each) => finding(each, found.length <= MOST_OPEN)),
    );

  function verdict() {
    const narrowedTo = within.length || !host ? filter?.trim() : host;
    if (narrowedTo && !found.length) return h(Unmatched, { text: narrowedTo, all });
    const { tone, text } = STANDINGS[found[0]?.standing ?? "ok"];
    const notes = report.notes.filter((each) => !each.startsWith(HOW_TO_APPLY));
    return h(
      `p.notice.${tone}`,
      h("b", text),
      notes.map((each) => [" ", withCode(each)]),
    );
  }
  const input = field("Filter by kind, host or guest", h("input", { type: "search", ...bind("filter") }));
  const draw = () => [
    (within.length > 0 || filter !== undefined) && h("div.controls", input),
    verdict(),
    inParts("findings", found, rows),
  ];
  const scope = host
    ? ["on ", hostLink(host), " · ", link("the whole fleet", "drift")]
    : report &&
      `${counted(all.length, "finding")} among ${counted(report.hosts, "host")} and ${counted(report.consumers, "claim")}`;
  const canHeal = within.some((each) => each.outcome === "planned");
  const heal = canHeal && button(`Heal ${host ? "this host" : "the fleet"}…`, opens(Heal, { host }), "primary");
  return [title("Drift", scope, heal), loaded(read, draw)];
}

/** Only a host that exists, and that none of `all` the findings is about, is called clean. */
function Unmatched({ text, all }) {
  const asked = useSettled(text);
  const { data } = useLive("trees", { host: asked }, { once: true });
  const tree = asked === text && data?.trees[0];
  const isClean = tree?.host && !all.some((each) => each.hosts.includes(tree.name));
  return isClean ? h("p.notice.good", h("b", `The books match ${tree.name}.`)) : empty("No finding matches.");
}

function searchable({ kind, guest, consumer, hosts }) {
  return [kind, guest ?? "", consumer ?? "", ...hosts].map(loose).join("\n");
}

function finding(each, open) {
  const { kind, standing, guest, consumer, hosts, reason, action, outcome, accepted } = each;
  const intent = outcome === "planned" ? `heal would ${action}` : action === "keep" && "held back";
  const summary = [
    badge(words(kind), STANDINGS[standing].tone),
    h("b", guest ?? consumer ?? hosts.join(", ")),
    h("span.grow", withCode(reason)),
    accepted ? badge("accepted") : intent && badge(intent),
  ];
  return disclosure(`${kind} ${consumer} ${hosts} ${consumer ? "" : each.id}`, summary, () => evidence(each), open);
}

function evidence(each) {
  const { consumer, guest, hosts, changes, outcome } = each;
  return [
    hosts.map((host) => h(Witness, { key: host, name: host, consumer })),
    changes.length > 0 && [h("p", h("b", "The repair")), repairOf(each)],
    consumer &&
      h(
        "p.actions",
        outcome === "planned" && button("Heal this guest…", opens(Heal, { consumer, name: guest ?? consumer })),
        guestLink(consumer, "Its page"),
        link("In the journal", "journal", { consumer }),
      ),
  ];
}

function Witness({ name, consumer }) {
  return loaded(useLive("trees", { host: name }, { every: 10_000 }), ({ trees: [{ host, guests }] }) => {
    const gaps = host?.incomplete.domains?.join("; ") ?? "unknown";
    const list = !host || host.guests === null ? gaps : `complete, ${counted(host.guests, "domain")}`;
    const guest = guests.find((each) => each.uuid === consumer);
    const headings = ["Host", "Last report", "Its list of domains", ...(consumer ? ["Domain", "Claim"] : [])];
    const about = consumer ? [domainState(guest, host), holdings(guest?.allocations ?? {}, name)] : [];
    return table(headings, [[hostLink(name), host ? lastReport(host) : "no agent", list, ...about]]);
  });
}
