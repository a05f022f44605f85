// What needs an operator, as the first screen, a host's page and a guest's page show it.

import { opens } from "../actions/dialog.js";
import { Heal, LiftHold } from "../actions/heal.js";
import { buttonLink, guestLink, hostLink, link } from "../address.js";
import { useLive } from "../api.js";
import { badge, button, h, joined, withCode } from "../dom.js";
import { OLD_SECONDS, duration, number, withoutUuids } from "../format.js";

const MOST_HOSTS = 4;

// The most pressing first. Those whose tone is "busy" or "plain" need nobody.
export const KINDS = {
  silent: { heading: "Silent hosts", tone: "bad", clear: "Every host reports" },
  drift: { heading: "Drift", tone: "bad", clear: "No drift" },
  group: { heading: "Violated groups", tone: "bad", clear: "Every group is kept" },
  failed: { heading: "Failed guests", tone: "bad", clear: "No guest has failed" },
  clash: { heading: "Refused agents", tone: "bad" },
  cannot_build: { heading: "Hosts that cannot build", tone: "warn" },
  faulty: { heading: "Hosts in trouble", tone: "warn" },
  hold: { heading: "Holds", tone: "warn", clear: "No holds" },
  loss: { heading: "Losses that the fleet would not survive", tone: "warn", clear: "Any one host or rack can be lost" },
  unchecked: { heading: "Books that cannot be checked", tone: "warn" },
  plan: { heading: "Plans under way", tone: "busy" },
  move: { heading: "Moves under way", tone: "busy" },
  withheld: { heading: "Withheld devices", tone: "plain" },
  disabled: { heading: "Disabled hosts", tone: "plain" },
};

export const useAttention = (values, wanted = true) => useLive(wanted ? "attention" : null, values, { shared: true });

/** Each with its entry in KINDS, and in that order. */
export function ranked({ concerns }, kinds = Object.keys(KINDS)) {
  return kinds.flatMap((kind) =>
    concerns.filter((each) => each.kind === kind).map((each) => ({ ...each, ...KINDS[kind] })),
  );
}

/** Said of what is old enough to mislead, as a large fleet's drift can be. */
export function asOf(kinds) {
  const age = Math.max(...kinds.map((each) => each.ageSeconds));
  return age > OLD_SECONDS && h("span.quiet", ` as of ${duration(age)} ago`);
}

/** `scope` is what a heal from here covers. */
export function concernCard({ kind, heading, tone, total, first, ageSeconds }, scope = {}) {
  const actions = {
    drift: [
      !scope.consumer && buttonLink("Evidence", "drift", { host: scope.host }),
      button("Heal…", opens(Heal, scope)),
    ],
    group: buttonLink("Plan a repair", "plans", { kind: "repair" }),
    loss: buttonLink("Details", "plans", { kind: "losses" }),
  };
  return h(
    `section.card.concern.${tone}`,
    { key: kind },
    h(
      "div.head",
      h("h2", heading, " ", badge(number(total), tone)),
      asOf([{ ageSeconds }]),
      h("div.actions", [actions[kind]]),
    ),
    h(
      "ul.items",
      first.map((each) => item(kind, each)),
    ),
    total > first.length && h("p", link(`${number(total - first.length)} more`, "now", { kind, host: scope.host })),
  );
}

function item(kind, { name, text, hosts = [], guests = [], id }) {
  const elsewhere = hosts.filter((each) => each !== name).slice(0, MOST_HOSTS);
  return h(
    "li.spread",
    { key: `${id} ${guests[0]} ${name} ${hosts[0]}` },
    h(
      "div",
      h("b", [subject(kind, name, id, guests, hosts)]),
      elsewhere.length > 0 && h("span.quiet", " on ", joined(elsewhere.map(hostLink))),
      h("div.quiet", withCode(withoutUuids(text))),
    ),
    kind === "hold" && button("Lift…", opens(LiftHold, { consumer: guests[0], name })),
  );
}

function subject(kind, name, id, guests, hosts) {
  if (kind === "plan") return link(name, "plan", { id });
  if (kind === "group") return link(name, "group", { id, project: name.split(" / ")[0] });
  if (guests.length) return guestLink(guests[0], name === guests[0] ? null : name);
  return hosts.includes(name) ? hostLink(name) : name;
}
