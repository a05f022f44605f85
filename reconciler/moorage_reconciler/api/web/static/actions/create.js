// Creating a guest: the form, its preview against the quota and the fleet, and the build.

import { guestLink, hostLink, link } from "../address.js";
import { change, get, inProject, instancePath, useLive } from "../api.js";
import { facts, field, h, loaded, select, table } from "../dom.js";
import { amounts, className, extrasOf, instanceState, sizeOf } from "../format.js";
import { may, useMe } from "../session.js";
import { useState } from "../vendor/hooks.js";
import { Action, closeButton, frame } from "./dialog.js";

const HEADING = "Create a guest";
const SIZES = { Guests: "instances", VCPU: "vcpus", MEMORY_MB: "ramMb", DISK_GB: "diskGb" };

function described(flavor) {
  return [`${flavor.name}: ${sizeOf(flavor)}`, ...extrasOf(flavor)].join(", ");
}

/** By class, what a project uses and its limit. */
export function quotaUsage({ used, limits, resources }) {
  return Object.fromEntries([
    ...Object.entries(SIZES).map(([name, key]) => [name, [used[key], limits[key]]]),
    ...Object.entries(resources).map(([name, each]) => [name, [each.used, each.limit]]),
  ]);
}

export function Create({ project = "" }) {
  const me = useMe();
  const [wanted, setWanted] = useState({ project, name: "" });
  const [sent, setSent] = useState(false);
  const flavors = useLive("flavors", {}, { once: true });
  const images = useLive("images", {}, { once: true }).data?.images ?? [];
  const networks = useLive("networks", {}, { once: true }).data?.networks ?? [];
  const flavor = flavors.data?.flavors.find((each) => each.name === wanted.flavor);
  if (sent) return h(Preview, { wanted, flavor, back: () => setSent(false) });

  const set = (name, value) => setWanted({ ...wanted, [name]: value });
  const bind = (name) => ({ value: wanted[name] ?? "", onInput: (event) => set(name, event.target.value) });
  const text = (name, required) =>
    h("input", { ...bind(name), required, maxlength: 255, pattern: ".*\\S.*", autocapitalize: "off" });
  const lines = (name) => h("textarea", { ...bind(name), rows: 3, spellcheck: false });
  // Those of Glance and Neutron are not listed, so any name can be typed.
  const suggesting = (name, listed) => [
    h("input", { ...bind(name), list: `create-${name}`, autocapitalize: "off" }),
    h(
      "datalist",
      { id: `create-${name}` },
      listed.map((each) => h("option", { value: each.name })),
    ),
  ];
  const form = ({ flavors: all }) =>
    h(
      "form.fields",
      { id: "create", onSubmit: (event) => (event.preventDefault(), setSent(true)) },
      field("Name", text("name", true)),
      me.admin && field("Project", text("project", true)),
      field(
        "Flavor",
        select([["", "Choose one"], ...all.map((each) => [each.name, described(each)])], {
          ...bind("flavor"),
          required: true,
        }),
      ),
      field("Image", suggesting("image", images)),
      field("Networks, with commas between", suggesting("networks", networks)),
      may(me, "UsePlacementGroup") && field("Placement group (optional)", text("group")),
      field("Zone (optional)", text("zone")),
      field("SSH public keys, one to a line", lines("keys")),
      field("User data for cloud-init", lines("userData")),
    );
  return frame(
    HEADING,
    "Form",
    loaded(flavors, form),
    closeButton("Cancel"),
    flavors.data && h("button.primary", { form: "create" }, "Preview"),
  );
}

function Preview({ wanted, flavor, back }) {
  const me = useMe();
  const project = me.admin ? wanted.project.trim() : me.project;
  const body = {
    name: wanted.name.trim(),
    flavor: flavor.name,
    image: wanted.image?.trim() || undefined,
    networks: (wanted.networks ?? "")
      .split(",")
      .map((each) => each.trim())
      .filter(Boolean),
    placementGroup: wanted.group?.trim() || undefined,
    availabilityZone: wanted.zone?.trim() || undefined,
    sshKeys: wanted.keys
      ?.split("\n")
      .map((line) => line.trim())
      .filter((line) => line && !line.startsWith("#")),
    userData: wanted.userData,
  };
  async function look() {
    const fit = me.admin && get("explain", { flavor: flavor.name, zone: body.availabilityZone });
    const [quota, explanation] = await Promise.all([get(inProject(project, "quota")), fit]);
    const row = (name, amount, used, limit) => ({ name, used, after: used + amount, limit });
    const size = { ...flavor, instances: 1 };
    const rows = [
      ...Object.entries(SIZES).map(([name, key]) => row(name, size[key], quota.used[key], quota.limits[key])),
      ...Object.entries(quota.resources)
        .filter(([name]) => flavor.resources?.[name])
        .map(([name, { used, limit }]) => row(name, flavor.resources[name], used, limit)),
    ];
    return {
      rows,
      explanation,
      over: rows.filter((each) => each.limit !== null && each.after > Math.max(each.limit, each.used)),
    };
  }
  const row = ({ name, used, after, limit }) => [
    className(name),
    amounts(name, used),
    amounts(name, after),
    limit === null ? "none" : amounts(name, limit),
  ];
  const preview = ({ rows, explanation, over }) => [
    facts([
      ["Name", body.name],
      ["Project", project],
      ["Flavor", described(flavor)],
      ["Image", body.image ?? "none"],
      ["Networks", body.networks.join(", ") || "none"],
      ["Group", body.placementGroup],
      ["Zone", body.availabilityZone],
      ["SSH keys", body.sshKeys?.length > 0 && String(body.sshKeys.length)],
      ["User data", body.userData && `${body.userData.length} characters`],
    ]),
    table(["Quota", "In use", "Afterwards", "Limit"], rows.map(row)),
    over.length > 0 &&
      h("p.notice.bad", `It would exceed the quota for: ${over.map((each) => className(each.name)).join(", ")}.`),
    explanation &&
      h(
        `p.notice.${explanation.fits ? "good" : "bad"}`,
        explanation.verdict,
        !explanation.fits && [" ", link("See why", "explain", { flavor: flavor.name })],
      ),
  ];
  return h(Action, {
    heading: HEADING,
    look,
    preview,
    back,
    verb: ({ over, explanation }) => !over.length && explanation?.fits !== false && "Create it",
    apply: (_, key) => change("POST", inProject(project, "instances"), body, key),
    outcome: (created) => h(Build, { created }),
  });
}

function Build({ created }) {
  const { data, error } = useLive(
    may(useMe(), "GetInstance") ? instancePath(created) : null,
    {},
    { every: 1000, cheap: true },
  );
  return loaded({ data: data ?? created, error }, (now) => [
    h("p", guestLink(now.id, now.name), " ", instanceState(now), now.host && [" on ", hostLink(now.host)]),
    now.note && h("p.notice", now.note),
    now.fault && h("p.notice.bad", now.fault.message, " ", now.fault.detail),
    now.status === "ACTIVE" && h("p.notice.good", "It is built."),
  ]);
}
