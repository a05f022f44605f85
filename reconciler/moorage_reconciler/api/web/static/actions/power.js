// Starting, stopping and rebooting a guest.

import { change, instancePath, useLive } from "../api.js";
import { checkbox, facts, h, loaded } from "../dom.js";
import { instanceState, sizeOf } from "../format.js";
import { useRef, useState } from "../vendor/hooks.js";
import { Action } from "./dialog.js";

const EFFECTS = {
  Start: "It boots where it is. If it gave up its room when it stopped, that is claimed again first.",
  Stop: "It is asked to shut down, and is powered off if that takes too long. It keeps its disks and its quota.",
  Reboot: "It is asked to shut down, is powered off if that takes too long, and then starts again.",
};
const ENDINGS = { success: ["good", "Done."], warning: ["warn", "Done."], error: ["bad", "It failed."] };
const FORCED = "It is powered off at once, and what it has not written to disk is lost.";

export function Power({ instance, verb }) {
  const [force, setForce] = useState(false);
  const path = `${instancePath(instance)}/${verb.toLowerCase()}`;
  return h(Action, {
    heading: `${verb} ${instance.name}`,
    preview: () => [
      facts([
        ["Now", instanceState(instance)],
        ["Project", instance.project],
        ["Host", instance.host],
        ["Size", sizeOf(instance)],
      ]),
      h("p", force ? [FORCED, verb === "Reboot" && " Then it starts again."] : EFFECTS[verb]),
      verb !== "Start" &&
        checkbox("Do not wait for a clean shutdown", { checked: force, onInput: () => setForce(!force) }),
    ],
    verb: () => `${verb} it`,
    tone: verb === "Start" ? "primary" : "danger",
    apply: (_, key) => change("POST", path, { force }, `${key}-${force}`),
    outcome: (asked) => h(Progress, { asked }),
  });
}

function Progress({ asked }) {
  const { data, isOld, error } = useLive(instancePath(asked), {}, { every: 1000, cheap: true });
  const id = (asked.action ?? asked.lastAction)?.id;
  // Until it has been read anew, the guest is remembered as it was before.
  const known = useRef(asked);
  if (data && !isOld && !error) known.current = data;
  const ended = useRef();
  if (known.current.lastAction?.id === id) ended.current = known.current.lastAction;
  return loaded({ data: known.current, error }, (now) => {
    const state = h("p", instanceState(now));
    if (now.action && now.action.id === id) return [state, h("p", now.note ?? "Its host is at work…")];
    if (!ended.current) return [h("p.notice.warn", "Another action has followed. Its events say how this one ended."), state];
    const { result, message, detail } = ended.current;
    const [tone, word] = ENDINGS[result];
    return [h(`p.notice.${tone}`, h("b", word), " ", message, " ", detail), state];
  });
}
