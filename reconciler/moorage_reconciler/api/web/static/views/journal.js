// The journal, newest first, with what each entry changed.

import { opens } from "../actions/dialog.js";
import { Undo } from "../actions/heal.js";
import { addressForm, disclosure, guestLink, hostLink, link } from "../address.js";
import { useLive } from "../api.js";
import { badge, button, empty, field, h, joined, loaded, title, withCode } from "../dom.js";
import { byName, diff, loose, moment, number } from "../format.js";
import { useEffect, useState } from "../vendor/hooks.js";

const FILTERS = { host: "Host", consumer: "Guest", run: "Run" };
const UNDOABLE = new Set(["release", "adopt", "move", "resize", "rewrite", "trim"]);
const MOST_NAMED = 3;

export function Journal({ values }) {
  const { before } = values;
  const filters = Object.fromEntries(Object.keys(FILTERS).map((name) => [name, values[name]?.trim() ?? ""]));
  // A guest's name costs the reconciler a pass over them all, so only its UUID is asked for again.
  const [consumer, setConsumer] = useState(filters.consumer);
  const isName = !/^([0-9a-f-]{36})?$/i.test(consumer);
  const read = useLive("journal", { ...filters, consumer, before }, { keep: true, once: isName });
  useEffect(() => {
    const guests = isName ? (read.data?.entries ?? []).flatMap((each) => Object.entries(each.guests)) : [];
    setConsumer(guests.find(([, name]) => name && loose(name) === loose(consumer))?.[0] ?? consumer);
  }, [read.data]);

  const input = ([name, label]) =>
    field(label, h("input", { name, defaultValue: filters[name], autocapitalize: "off" }));
  const none = Object.values(filters).some(Boolean) || before ? "No entry matches." : "Nothing has changed yet.";
  const draw = ({ entries, next }) => [
    entries.length
      ? h(
          "div.stack",
          entries.map((each) => entry(each, entries.length === 1)),
        )
      : empty(none),
    h(
      "p.pages",
      before && link("← Newest", "journal", filters),
      next && link("Older →", "journal", { ...filters, before: next }),
    ),
  ];
  return [
    title("Journal", "Every reshape, repair and undo, newest first"),
    addressForm("journal", Object.entries(FILTERS).map(input), h("button", "Filter")),
    loaded(read, draw),
  ];
}

function entry({ number: id, at, run, action, who, why, hosts, guests, aggregates, plan }, open) {
  const some = (names) => names.slice(0, MOST_NAMED).join(", ") + (names.length > MOST_NAMED ? ", …" : "");
  const names = Object.entries(guests).map(([uuid, name]) => name ?? uuid.slice(0, 8));
  const summary = [
    h("span.quiet", moment(at)),
    badge(action),
    h("b", [some(names), some(hosts)].filter(Boolean).join(" on ")),
    h("span.aside", `${who} · run `, h("code", run)),
    h("span.why", withCode(why)),
  ];
  const factsOf = (state) => providerFacts(state, aggregates);
  const content = () => [
    h(
      "p.actions",
      h("span", "Run ", link(run, "journal", { run }), hosts.length > 0 && [" on ", joined(hosts.map(hostLink))]),
      UNDOABLE.has(action) && button("Undo this run…", opens(Undo, { run })),
    ),
    plan.providers.map((each) => change(`Provider ${(each.after ?? each.before).name}`, each, factsOf)),
    plan.consumers.map((each) => change(["The claim of ", guestLink(each.uuid, guests[each.uuid])], each, claimFacts)),
  ];
  return disclosure(id, summary, content, open);
}

function change(heading, { before, after }, factsOf) {
  const [was, is] = [before, after].map((side) => new Map(side ? factsOf(side) : []));
  const rows = [...new Set([...was.keys(), ...is.keys()])]
    .filter((key) => was.get(key) !== is.get(key))
    .map((key) => [key, was.get(key), is.get(key)]);
  const fate = before ? !after && badge("removed", "bad") : badge("added", "good");
  return rows.length > 0 && [h("p", h("b", heading), " ", fate), diff(rows)];
}

function* claimFacts(held) {
  for (const provider of Object.keys(held).sort(byName)) {
    for (const [name, amount] of Object.entries(held[provider])) {
      yield [`${provider} ${name}`, number(amount)];
    }
  }
}

function* providerFacts({ name, parent, inventories, traits, aggregates }, places) {
  yield ["name", name];
  if (parent) yield ["parent", parent];
  for (const [each, inventory] of Object.entries(inventories)) yield [each, described(inventory)];
  for (const trait of traits) yield [`trait ${trait}`, "present"];
  for (const aggregate of aggregates) yield [places[aggregate] ?? `aggregate ${aggregate}`, "member"];
}

function described({ total, reserved, allocationRatio, minUnit, maxUnit, stepSize }) {
  return [
    `total ${number(total)}`,
    reserved !== 0 && `reserved ${number(reserved)}`,
    allocationRatio !== 1 && `ratio ${allocationRatio}`,
    minUnit !== 1 && `min_unit ${number(minUnit)}`,
    maxUnit !== 2 ** 31 - 1 && `max_unit ${number(maxUnit)}`,
    stepSize !== 1 && `step_size ${number(stepSize)}`,
  ]
    .filter(Boolean)
    .join(", ");
}
