// Who is signed in, and whether the reconciler answers.

import { hasToken, readAgain, rest, setToken, whoami } from "./api.js";
import { failure, field, h } from "./dom.js";
import { useContext, useEffect, useState } from "./vendor/hooks.js";
import { createContext } from "./vendor/preact.js";

const BEAT_MS = 2000;
const PATIENCE_MS = 4000;

export const Me = createContext(null);
export const useMe = () => useContext(Me);
/** Of the token, or of a guest with the actions that are allowed on it. */
export const may = (holder, action) => holder.actions.includes(`compute:${action}`);

/** A read may rightly take long. This one cannot, so it tells when the reconciler has gone. */
async function beat(signal, tell) {
  let [known, heardAt, wasLost] = [undefined, undefined, false];
  while (!signal.aborted) {
    try {
      const me = await whoami(AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]));
      if (JSON.stringify(me) !== JSON.stringify(known)) known = me;
      if (wasLost) readAgain();
      if (wasLost || !heardAt || known === me) tell({ me: known });
      [heardAt, wasLost] = [new Date(), false];
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401 || error.status === 403) {
        tell({ signedOut: true, refusal: hasToken() && error.message });
        return setToken(null);
      }
      wasLost = true;
      tell({ me: known, lost: error.message, heardAt });
    }
    await rest(BEAT_MS, signal);
  }
}

/** Gives the session, and a function that starts another with a token, or with null for none. */
export function useSession() {
  const [session, setSession] = useState({});
  const [tries, setTries] = useState(0);
  useEffect(() => {
    const left = new AbortController();
    beat(left.signal, setSession);
    return () => left.abort();
  }, [tries]);
  function start(token) {
    setToken(token);
    setSession({});
    setTries((count) => count + 1);
  }
  return [session, start];
}

export function SignIn({ refusal, start }) {
  function onSubmit(event) {
    event.preventDefault();
    start(new FormData(event.target).get("token"));
  }
  const input = { name: "token", type: "password", required: true, autocomplete: "off", ref: (it) => it?.focus() };
  return h(
    "form.card.sign-in",
    { onSubmit },
    h("h1", "Sign in"),
    refusal && failure({ message: `That token was refused: ${refusal}` }),
    field("Your token", h("input", input)),
    h("button.primary", "Sign in"),
    h(
      "p.quiet",
      "The first administrator's is in ",
      h("code", "admin.token"),
      " in the reconciler's state directory. This tab keeps it until it is closed.",
    ),
  );
}
