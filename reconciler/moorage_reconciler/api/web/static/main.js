// Signing in, and drawing the view that the address names.

import { currentAddress, link, remember } from "./address.js";
import { forgetToken, get, hasToken, keepToken, startOver } from "./api.js";
import { empty, failure, field, fill, h, loading } from "./dom.js";
import { drift } from "./drift.js";
import { explain } from "./explain.js";
import { fleet } from "./fleet.js";
import { groups } from "./groups.js";
import { host } from "./host.js";
import { journal } from "./journal.js";

const VIEWS = new Map(Object.entries({ fleet, host, drift, journal, groups, explain }));
const main = document.querySelector("main");
const signOut = document.querySelector("#sign-out");
const readAt = document.querySelector("#read-at");

const nowhere = () => [h("h1", "No such view"), empty(link("Go to the fleet", "fleet"))];

async function draw({ moveFocus = true } = {}) {
  takeTokenFromAddress();
  const left = startOver();
  const { view, values } = currentAddress();
  markCurrent(view === "host" ? "fleet" : view);
  readAt.textContent = "";
  fill(main, loading());
  let content;
  try {
    content = await (VIEWS.get(view) ?? nowhere)(values);
    readAt.textContent = `Read at ${new Date().toLocaleTimeString()}`;
  } catch (error) {
    if (left.aborted) return;
    content = error.needsToken ? signIn(error) : [h("h1", "Cannot show this"), failure(error)];
  }
  if (left.aborted) return;
  fill(main, content);
  signOut.hidden = !hasToken();
  if (!main.querySelector(".sign-in")) markSimulated();
  document.title = `${main.querySelector("h1").textContent} · Moorage`;
  (main.querySelector("[autofocus]") ?? (moveFocus ? main : null))?.focus({ preventScroll: true });
}

/** The link that `moorage up --demo` prints ends in #token=…. */
function takeTokenFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  keepToken(token);
  remember("fleet");
}

/** Every view says so, whichever was opened first. If this fails, the view has said why. */
function markSimulated() {
  const mark = ({ simulated }) => (document.querySelector("#simulated").hidden = !simulated);
  get("overview", { brief: "true" }).then(mark, () => {});
}

function markCurrent(view) {
  for (const each of document.querySelectorAll("nav a")) {
    each.ariaCurrent = each.hash === `#/${view}` ? "page" : null;
  }
}

function signIn(error) {
  const refusal = hasToken() && failure({ message: `That token was refused: ${error.message}` });
  forgetToken();
  const input = h("input", { type: "password", required: true, autofocus: true, autocomplete: "off" });
  function onsubmit(event) {
    event.preventDefault();
    keepToken(input.value);
    draw();
  }
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    refusal,
    field("An administrator's token", input),
    h("button.primary", "Sign in"),
    h(
      "p.quiet",
      "The first one is in ",
      h("code", "admin.token"),
      " in the reconciler's state directory. This tab keeps it until it is closed.",
    ),
  );
}

signOut.addEventListener("click", () => {
  forgetToken();
  draw();
});
document.querySelector("#refresh").addEventListener("click", () => draw({ moveFocus: false }));
addEventListener("hashchange", () => draw());
draw({ moveFocus: false });
