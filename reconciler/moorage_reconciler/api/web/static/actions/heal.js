// Healing, undoing a heal, and lifting a hold.

import { guestLink, hostLink, inParts, link } from "../address.js";
import { ask, change, useLive } from "../api.js";
import { badge, h, joined, withCode } from "../dom.js";
import { counted, meter, number, percent, repairOf } from "../format.js";
import { Action } from "./dialog.js";

const MOST_AT_ONCE = 50_000;
const OUTCOMES = { planned: "busy", done: "good", refused: "bad", left: "plain" };

const planned = ({ findings }) => findings.filter((each) => each.outcome === "planned").slice(0, MOST_AT_ONCE);

/** The reconciler makes only the repairs that are named, and only as they were shown. */
function Repairs({ heading, path, scope, nothing, verb, afterwards }) {
  function preview(report) {
    const [repairs, left] = [
      planned(report),
      report.findings.filter((each) => each.outcome === "left" && each.consumer),
    ];
    const lead = `This changes the books for ${counted(repairs.length, "guest")}. No guest is started, stopped or moved.`;
    return [h("p", repairs.length ? lead : nothing), findingList([...repairs, ...left])];
  }
  function outcome({ run, findings }) {
    const [done, refused] = ["done", "refused"].map((wanted) => findings.filter((each) => each.outcome === wanted));
    const but = refused.length > 0 && ` ${number(refused.length)} refused.`;
    return [
      h(
        `p.notice.${but ? "warn" : "good"}`,
        h("b", `${counted(done.length, "change")} made.`),
        but,
        done.length > 0 && afterwards(run),
      ),
      findingList([...refused, ...done]),
    ];
  }
  return h(Action, {
    heading,
    look: () => ask(path, scope),
    preview,
    verb: (report) => planned(report).length > 0 && verb(planned(report).length),
    apply: (report) =>
      change("POST", path, { ...scope, apply: true, repairs: planned(report).map((each) => each.repair) }),
    working: h(RunProgress),
    outcome,
  });
}

function findingList(findings) {
  const item = (each) =>
    h(
      "li",
      h(
        "h3",
        guestLink(each.consumer, each.guest),
        badge(each.outcome === "planned" ? each.action : each.outcome, OUTCOMES[each.outcome]),
      ),
      h("p.quiet", withCode(each.reason), each.hosts.length > 0 && [" (", joined(each.hosts.map(hostLink)), ")"]),
      each.outcome === "planned" && repairOf(each),
    );
  return findings.length > 0 && inParts("findings", findings, (some) => h("ul.items", some.map(item)));
}

function RunProgress() {
  const { phase = "idle", done = 0, total = 0 } = useLive("heal/progress", {}, { every: 500, cheap: true }).data ?? {};
  const text = phase === "idle" ? "Working…" : `${phase}: ${number(done)} of ${number(total)}`;
  return [h("p", { role: "status" }, text), meter(percent(done, total), "Progress", "progressbar")];
}

export function Heal({ host, consumer, name }) {
  return h(Repairs, {
    heading: `Heal ${name ?? host ?? "the fleet"}`,
    path: "heal",
    scope: { host, consumer },
    nothing: "There is nothing that a heal would repair now.",
    verb: (count) => `Make ${counted(count, "repair")}`,
    afterwards: (run) => [" It can be undone from ", link("the journal", "journal", { run }), "."],
  });
}

export function Undo({ run }) {
  return h(Repairs, {
    heading: `Undo run ${run}`,
    path: `heal/runs/${run}/undo`,
    scope: {},
    nothing: "Nothing of this run can be restored.",
    verb: (count) => `Restore ${counted(count, "claim")}`,
    afterwards: () => [
      " Heal leaves these guests alone until ",
      link("their holds", "now", { kind: "hold" }),
      " are lifted.",
    ],
  });
}

export function LiftHold({ consumer, name }) {
  // A guest with neither a claim nor a domain is no longer anything to heal.
  const gone = (error) => (error.status === 404 ? { findings: [] } : Promise.reject(error));
  return h(Action, {
    heading: `Lift the hold on ${name}`,
    look: () => ask("heal", { consumer }).catch(gone),
    preview: ({ findings }) => {
      const own = findings.filter((each) => each.consumer === consumer);
      const lead = own.length
        ? "The next heal, a periodic one too, may then repair this:"
        : "Heal finds nothing to repair about it now.";
      return [h("p", lead), findingList(own)];
    },
    verb: () => "Lift the hold",
    apply: () => change("POST", "holds/lift", { consumers: [consumer] }),
    outcome: () => h("p.notice.good", "The hold is lifted."),
  });
}
