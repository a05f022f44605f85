// Asking for a plan, seeing it, and applying just that one.

import { Action, opens } from "../actions/dialog.js";
import { address, addressForm, go, guestLink, hostLink, inParts } from "../address.js";
import { change, useLive } from "../api.js";
import { badge, button, checkbox, field, h, loaded, section, select, table, title, withCode } from "../dom.js";
import { amounts, counted, number } from "../format.js";
import { useState } from "../vendor/hooks.js";
import { AppliedPlans, MAY_SHUT_DOWN, leftGuests } from "./applied.js";
import { BeforeAndAfter } from "./before_after.js";
import { RequestFields, requestIn } from "./explain.js";

const MOST_NAMED = 10;
const KINDS = {
  rebalance: { label: "Even out the load", path: "rebalance", ask: ({ maxMoves }) => ({ maxMoves }) },
  pack: {
    label: "Empty as many hosts as can be",
    path: "rebalance",
    ask: ({ maxMoves }) => ({ maxMoves, pack: true }),
  },
  drain: { label: "Drain a host or a rack", path: "drain", ask: ({ host }) => ({ host: host?.trim() }) },
  repair: { label: "Repair groups and over-capacity", path: "repair", ask: () => ({}) },
  room: { label: "Make room for a request", path: "room", ask: (values) => requestIn(values) },
  losses: { label: "Try the loss of each host and rack", path: "losses" },
};

export function Plans({ values }) {
  const asked = Object.hasOwn(KINDS, values.kind) && KINDS[values.kind];
  const cold = Boolean(values.cold);
  const question = asked.ask && { ...asked.ask(values), cold: String(cold) };
  const read = useLive(asked ? `plans/${asked.path}` : null, question || {}, { once: true });
  return [
    title("Plans", "Nothing moves until you apply one"),
    h(Question, { values, first: asked ? values.kind : "rebalance" }),
    asked ? loaded(read, (plan) => preview(plan, cold)) : h(AppliedPlans),
  ];
}

function Question({ values, first }) {
  const [kind, setKind] = useState(first);
  const options = Object.entries(KINDS).map(([name, { label }]) => [name, label]);
  return addressForm(
    "plans",
    field("Goal", select(options, { name: "kind", value: kind, onInput: (event) => setKind(event.target.value) })),
    kind === "drain" &&
      field(
        "Host or rack",
        h("input", { name: "host", defaultValue: values.host, required: true, autocapitalize: "off" }),
      ),
    KINDS[kind].path === "rebalance" &&
      field(
        "Most moves",
        h("input.short", { name: "maxMoves", type: "number", min: 1, max: 5000, defaultValue: values.maxMoves ?? "" }),
      ),
    kind === "room" && h(RequestFields, { values }),
    kind !== "losses" &&
      checkbox(MAY_SHUT_DOWN, { name: "cold", defaultChecked: Boolean(values.cold) }),
    h("button", "Plan"),
  );
}

function preview(plan, cold) {
  const own = plan.moves.filter((each) => !each.byHand);
  const isWhole = plan.kind !== "room" || (plan.complete && own.length === plan.moves.length);
  const mayApply = own.length > 0 && isWhole;
  const byHand = plan.moves.length - own.length;
  return [
    h(
      `div.notice.verdict.${plan.complete ? "good" : "warn"}`,
      h("b", { role: "status" }, withCode(plan.summary)),
      mayApply && button("Apply…", opens(Apply, { plan, cold, own }), "primary"),
    ),
    own.length > 0 &&
      byHand > 0 &&
      h("p.notice.warn", `${number(byHand)} of the moves would have to be made by hand. The picture counts them too.`),
    !mayApply && (plan.moves.length > 0 || plan.kind === "drain") && h(NothingToApply, { plan, byHand }),
    plan.notes.length > 0 &&
      h(
        "ul.quiet",
        plan.notes.map((each) => h("li", withCode(each))),
      ),
    plan.moves.length > 0 && [
      h(BeforeAndAfter, { plan }),
      section("Moves, in order", inParts("moves", plan.moves, moves)),
    ],
    leftGuests(plan.left),
    plan.losses.length > 0 &&
      inParts(
        "losses",
        plan.losses.toSorted((a, b) => a.fits - b.fits),
        losses,
      ),
  ];
}

function NothingToApply({ plan, byHand }) {
  const isDemo = useLive("overview", { brief: true }, { once: true }).data?.simulated;
  const said = [
    "There is nothing to apply.",
    byHand === plan.moves.length && byHand > 0 && "Every move would have to be made by hand.",
    isDemo && "The demo's hosts are simulated and move no guests, so its plans are only drawn.",
    plan.kind === "drain" && "To keep new guests off a host, disable it on its page.",
  ];
  return h("p.notice.warn", said.filter(Boolean).join(" "));
}

function moves(some) {
  const row = (each) => [
    guestLink(each.guest, each.name),
    hostLink(each.from),
    hostLink(each.to),
    h("span.badges", badge(each.way, each.way === "cold" ? "warn" : "good"), each.byHand && badge("by hand", "warn")),
    [
      each.reason,
      each.byHand && h("div.quiet", withCode(each.byHand)),
      each.commands.map((line) => h("div", h("code", line))),
    ],
  ];
  return h("div.card", table(["Guest", "From", "To", "Way", "Why"], some.map(row)));
}

function losses(some) {
  const row = ({ level, name, guests, fits, stranded, why }) => [
    level === "host" ? hostLink(name) : `rack ${name}`,
    number(guests),
    fits
      ? badge("all fit elsewhere", "good")
      : [badge(`${number(stranded)} stranded`, "bad"), why.map((each) => h("div.quiet", withCode(each)))],
  ];
  return h("div.card", table(["Without", "Guests", "Then"], some.map(row)));
}

function Apply({ plan, cold, own }) {
  const memory = amounts(
    "MEMORY_MB",
    own.reduce((sum, each) => sum + each.memoryMb, 0),
  );
  const colds = own.filter((each) => each.way === "cold").length;
  // `hosts` has only those that it empties, and the others are disabled too.
  const drained = [...new Set([...plan.hosts, ...plan.left.map((each) => each.host)])];
  async function apply(_, key) {
    const applied = await change("POST", "applied-plans", { plan, cold }, key);
    go(address("plan", { id: applied.id }));
    return applied;
  }
  return h(Action, {
    heading: "Apply this plan",
    preview: () => [
      h("p", withCode(plan.summary)),
      h(
        "p",
        `Moorage makes ${counted(own.length, "move")}, with ${memory} of memory. Each is checked again first, and the plan stops if the fleet has changed.`,
      ),
      plan.kind === "drain" &&
        drained.length > 0 &&
        h("p", `This disables ${drained.length > MOST_NAMED ? counted(drained.length, "host") : drained.join(", ")}.`),
      plan.room && h("p", `The room on ${plan.hosts[0]} is then held for this request, for a limited time.`),
      cold &&
        colds > 0 &&
        h(
          "p.notice.warn",
          `${counted(colds, "move")} cannot be live. A guest that runs is shut down for it, and started again.`,
        ),
    ],
    verb: () => `Make ${counted(own.length, "move")}`,
    apply,
    outcome: () => null,
  });
}
