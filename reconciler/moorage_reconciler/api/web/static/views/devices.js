// Every GPU, or other card, and who holds it.

import { guestLink, hostLink, link, useFilters, useSettled } from "../address.js";
import { useLive } from "../api.js";
import { badge, empty, field, h, loaded, select, table, title, withCode } from "../dom.js";
import { counted, number, words } from "../format.js";

const KINDS = [
  ["gpu", "GPUs"],
  ["nic", "NICs"],
  ["other", "Other cards"],
  ["all", "All"],
];
const TONES = {
  free: "good",
  partly_used: "busy",
  used: "busy",
  withheld: "warn",
  unavailable: "bad",
  unknown: "warn",
};
const STATES = [["", "Any"], ...Object.keys(TONES).map((each) => [each, words(each)])];

export function Devices({ values }) {
  const [filters, bind] = useFilters(values);
  const { kind, state, host, after } = useSettled(filters);
  const page = useLive("devices", { kind, state, host: host?.trim(), after }, { keep: true });
  const draw = ({ devices, next }) => [
    devices.length
      ? h(
          "div.card",
          table(
            ["Host", "Device", "State", "Held by"],
            devices.map(row),
            devices.map((each) => each.provider),
          ),
        )
      : empty("No device matches."),
    h(
      "p.pages",
      after && link("← First", "devices", { ...filters, after: "" }),
      next && link("Next →", "devices", { ...filters, after: next }),
    ),
  ];
  return [
    title("Devices", page.data && !page.data.next && !after && summary(page.data.devices)),
    h(
      "div.controls",
      field("Kind", select(KINDS, bind("kind", "gpu"))),
      field("State", select(STATES, bind("state"))),
      field("Host", h("input", { type: "search", autocapitalize: "off", ...bind("host") })),
    ),
    loaded(page, draw),
  ];
}

function summary(devices) {
  const states = [...Map.groupBy(devices, (each) => each.state)].map(
    ([state, some]) => `${number(some.length)} ${words(state)}`,
  );
  return [counted(devices.length, "device"), ...states].join(" · ");
}

function row({ host, provider, address, model, numaNode, state, usage, free, reason, holders }) {
  const hasParts = Object.values(usage).some((each) => each.capacity > 1);
  return [
    hostLink(host),
    [
      h("code", address ?? provider),
      " ",
      h(
        "span.quiet",
        [model && words(model), numaNode !== undefined && `node ${numaNode}`].filter(Boolean).join(" · "),
      ),
    ],
    [
      badge(words(state), TONES[state]),
      hasParts && ` ${number(free)} free`,
      reason && h("div.quiet", withCode(reason)),
    ],
    holders.length ? holders.map(holder) : "–",
  ];
}

function holder({ uuid, name, project, claimed }) {
  return h(
    "div",
    guestLink(uuid, name),
    project && h("span.quiet", ` · ${project}`),
    !claimed && [" ", badge("no claim", "warn")],
  );
}
