// Plans that have been applied, and the progress of one.

import { Action, opens } from "../actions/dialog.js";
import { guestLink, hostLink, inParts, link } from "../address.js";
import { change, useLive } from "../api.js";
import { badge, button, empty, h, loaded, section, table, title, withCode } from "../dom.js";
import { meter, moment, number, percent } from "../format.js";

const TONES = {
  running: "busy",
  stopping: "busy",
  done: "good",
  incomplete: "warn",
  stopped: "bad",
  cancelled: "plain",
  pending: "plain",
  moving: "busy",
  moved: "good",
  failed: "bad",
  skipped: "warn",
};

export const MAY_SHUT_DOWN = "Guests may be shut down to move";

const state = (each) => badge(each.state, TONES[each.state]);

export function AppliedPlans() {
  const row = (each) => [
    link(each.title, "plan", { id: each.id }),
    state(each),
    withCode(each.summary),
    [moment(each.startedAt), ` by ${each.who}`],
  ];
  const rows = (some) =>
    h(
      "div.card",
      table(
        ["Plan", "State", "So far", "Applied"],
        some.map(row),
        some.map((each) => each.id),
      ),
    );
  const draw = ({ plans }) => (plans.length ? inParts("plans", plans, rows) : empty("None yet."));
  return section("Applied plans", loaded(useLive("applied-plans"), draw));
}

export function AppliedPlan({ values: { id = "" } }) {
  const read = useLive(`applied-plans/${encodeURIComponent(id)}`, {}, { every: 1000 });
  const plan = read.data;
  const draw = () => [
    h("p", plan.title),
    h(
      `div.notice.${TONES[plan.state]}`,
      h("b", { role: "status" }, withCode(plan.summary)),
      meter(percent(plan.moved, plan.moves.length), "Moves made", "progressbar"),
    ),
    plan.room &&
      h(
        "p.notice",
        `Room is ${plan.room.ready ? "held" : "being made"} on `,
        hostLink(plan.room.host),
        " until ",
        moment(plan.room.until),
      ),
    plan.moves.length > 0 && section("Moves", inParts("moves", plan.moves, moves)),
    leftGuests(plan.left),
  ];
  const about = plan && [state(plan), ` applied by ${plan.who} at `, moment(plan.startedAt)];
  const cancel = (plan?.state === "running" || plan?.room) && button("Cancel the plan…", opens(Cancel, { plan }));
  return [title(`Plan ${id}`, about, cancel), loaded(read, draw)];
}

function moves(some) {
  const row = (each) => [
    guestLink(each.guest, each.name),
    hostLink(each.from),
    hostLink(each.to),
    [
      state(each),
      each.progress && [
        ` ${each.progress.stage}`,
        each.progress.percent !== undefined && meter(each.progress.percent, "Sent", "progressbar"),
      ],
      each.downtimeMs !== null && h("span.quiet", ` stopped for ${number(each.downtimeMs)} ms`),
      each.why && h("div.quiet", withCode(each.why)),
    ],
  ];
  return h("div.card", table(["Guest", "From", "To", "Progress"], some.map(row)));
}

export function leftGuests(left) {
  const row = ({ guest, name, host, why, remedy }) => [
    guestLink(guest, name),
    hostLink(host),
    [withCode(why), remedy && h("div.quiet", withCode(remedy.replace("--cold", `“${MAY_SHUT_DOWN}”`)))],
  ];
  const draw = (some) => h("div.card", table(["Guest", "Host", "Why"], some.map(row)));
  return left.length > 0 && section("Guests that stay", inParts("left", left, draw));
}

function Cancel({ plan }) {
  return h(Action, {
    heading: `Cancel plan ${plan.id}`,
    preview: () =>
      h(
        "p",
        "Its moves are called off, and any room that it holds is released. What has moved stays moved, and a drained host stays disabled.",
      ),
    verb: () => "Call it off",
    tone: "danger",
    apply: () => change("DELETE", `applied-plans/${plan.id}`),
    outcome: ({ summary }) => h("p.notice", withCode(summary)),
  });
}
