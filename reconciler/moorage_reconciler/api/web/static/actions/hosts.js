// Taking a host out of service, and putting it back.

import { link } from "../address.js";
import { change } from "../api.js";
import { field, h } from "../dom.js";
import { counted } from "../format.js";
import { useState } from "../vendor/hooks.js";
import { Action } from "./dialog.js";

export function Disable({ host }) {
  const [reason, setReason] = useState("");
  const guests = host.guests === null ? "guests" : counted(host.guests, "guest");
  const input = { value: reason, maxlength: 255, onInput: (event) => setReason(event.target.value) };
  return h(Action, {
    heading: `Disable ${host.name}`,
    preview: () => [
      h("p", `No new guest is placed on it. Its ${guests} will not be moved or stopped.`),
      field("Why, for your colleagues", h("input", input)),
    ],
    verb: () => "Disable it",
    apply: () => change("PATCH", `hosts/${host.id}`, { disabled: true, disabledReason: reason.trim() || null }),
    outcome: () =>
      h(
        "p.notice.good",
        "It is disabled. To empty it, ",
        link("plan a drain", "plans", { kind: "drain", host: host.name }),
        ".",
      ),
  });
}

export function Enable({ host }) {
  return h(Action, {
    heading: `Enable ${host.name}`,
    preview: () => [
      host.disabledReason && h("p.notice.warn", `It was disabled because: ${host.disabledReason}`),
      h("p", "New guests may be placed on it again. A drain of it that is under way stops."),
    ],
    verb: () => "Enable it",
    apply: () => change("PATCH", `hosts/${host.id}`, { disabled: false }),
    outcome: () => h("p.notice.good", "It is enabled."),
  });
}
