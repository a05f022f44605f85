// The frame around every view: who may see which, the search box, and word of a lost reconciler.

import { Dialogs } from "./actions/dialog.js";
import { address, link, useVisit } from "./address.js";
import { ages, hasToken, useLive } from "./api.js";
import { badge, button, empty, h, title } from "./dom.js";
import { OLD_SECONDS, duration } from "./format.js";
import { Search } from "./search.js";
import { Me, SignIn, may, useSession } from "./session.js";
import { useEffect, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";
import { render } from "./vendor/preact.js";
import { AppliedPlan } from "./views/applied.js";
import { Devices } from "./views/devices.js";
import { Drift } from "./views/drift.js";
import { Explain } from "./views/explain.js";
import { Fleet } from "./views/fleet.js";
import { Group, Groups } from "./views/groups.js";
import { Guest } from "./views/guest.js";
import { Guests } from "./views/guests.js";
import { Host } from "./views/host.js";
import { Journal } from "./views/journal.js";
import { Now } from "./views/now.js";
import { Plans } from "./views/plans.js";

// A view with a `tab` is in the bar, and another is `under` one that is. Without an `action`, it is for administrators.
const VIEWS = [
  { name: "now", tab: "Now", View: Now },
  { name: "fleet", tab: "Fleet", View: Fleet },
  { name: "host", under: "fleet", View: Host },
  { name: "guests", tab: "Guests", View: Guests, action: "ListInstances" },
  { name: "guest", under: "guests", View: Guest, action: "GetInstance" },
  { name: "devices", tab: "Devices", View: Devices },
  { name: "groups", tab: "Groups", View: Groups, action: "ListPlacementGroups" },
  { name: "group", under: "groups", View: Group, action: "GetPlacementGroup" },
  { name: "drift", tab: "Drift", View: Drift },
  { name: "plans", tab: "Plans", View: Plans },
  { name: "plan", under: "plans", View: AppliedPlan },
  { name: "journal", tab: "Journal", View: Journal },
  { name: "explain", tab: "Explain", View: Explain },
];
const ICON = new URL("icon.svg", import.meta.url).href;

function App() {
  const [{ me, signedOut, refusal, lost, heardAt }, start] = useSession();
  const visit = useVisit(() => takeTokenFromAddress(start));
  const allowed = VIEWS.filter(({ action }) => me && (me.admin || (action && me.project && may(me, action))));
  const tabs = allowed.filter((each) => each.tab);
  const shown = visit.view ? allowed.find((each) => each.name === visit.view) : tabs[0];
  const main = useRef();
  useLayoutEffect(() => {
    if (me) (main.current.querySelector("[autofocus]") ?? main.current).focus({ preventScroll: true });
  }, [visit]);

  const current = (name) => (name === (shown?.under ?? shown?.name) ? "page" : null);
  const tab = ({ name, tab: text }) => h("a", { href: address(name), "aria-current": current(name) }, text);
  const since = heardAt ? ` What is shown is from ${heardAt.toLocaleTimeString()} or before.` : "";
  return h(
    Me.Provider,
    { value: me },
    h(
      "header",
      me && button("Skip to the content", () => main.current.focus(), "skip"),
      h("span.brand", h("img", { src: ICON, alt: "", width: 20, height: 20 }), "Moorage", me?.admin && h(Simulated)),
      tabs.length > 0 && [h("nav", { "aria-label": "Views" }, tabs.map(tab)), h(Search)],
      me && h("span.who", h("span.quiet", me.principal), hasToken() && button("Sign out", () => start(null))),
    ),
    h(
      `main${lost ? ".lost" : ""}`,
      { tabindex: -1, ref: main },
      lost && h("p.notice.bad.outage", { role: "alert" }, h("b", lost), since, " The page keeps trying."),
      signedOut && h(SignIn, { refusal, start }),
      me && (shown ? h(shown.View, { key: visit.key, values: visit.values }) : nowhere(visit.view, tabs)),
      me && !lost && h(Age),
    ),
    me && h(Dialogs, { key: visit.key }),
  );
}

/** The link that `moorage up --demo` prints ends in #token=…. */
function takeTokenFromAddress(start) {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  history.replaceState(null, "", "#/");
  start(token);
}

/** A view may be remembered from before, slow to read, or cut off by a proxy while the reconciler answers. */
function Age() {
  const [text, setText] = useState("");
  useEffect(() => {
    const timer = setInterval(() => {
      const old = ages().filter(({ seconds, failed }) => failed || seconds > OLD_SECONDS);
      const age = duration(Math.max(...old.map((each) => each.seconds)));
      const why = old.some((each) => each.failed) ? ", and cannot be read now" : "";
      setText(old.length ? `Some of this was read ${age} ago${why}.` : "");
    }, 500);
    return () => clearInterval(timer);
  }, []);
  return text && h("p.notice.warn.age", text);
}

function Simulated() {
  const { data } = useLive("overview", { brief: true }, { once: true });
  return data?.simulated && badge("Simulated fleet", "warn");
}

function nowhere(view, [first]) {
  const exists = !view || VIEWS.some((each) => each.name === view);
  return [
    title(exists ? "Not for this token" : "No such view"),
    empty(first ? link(`Go to ${first.tab}`, first.name) : "It may list neither the fleet nor a project's guests."),
  ];
}

document.body.replaceChildren();
render(h(App), document.body);
