// Talking to /v1, and keeping what a view has read current.

import { queryString } from "./address.js";
import { useEffect, useState } from "./vendor/hooks.js";

const API = new URL("../v1/", import.meta.url);
// One proxy may serve several reconcilers, each under its own prefix.
const TOKEN = `moorage.token ${API.pathname}`;
const REST_MS = 3000;
const LONGEST_REST_MS = 300_000;
const LONGEST_RETRY_MS = 30_000;
const LONGEST_READ_MS = 600_000;
/** A read rests so many times as long as it took, so that a tab takes little of a large fleet's reconciler. */
const TIMES_RESTED = 30;
const MOST_REMEMBERED = 40;

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
    this.unanswered = status === undefined;
    /** A change may have been made all the same, as when the reconciler fails over meanwhile. */
    this.inDoubt = this.unanswered || status >= 500;
  }
}

const answers = new Map();
const followed = new Set();
const wakers = new Set();
const readAtChange = new Map();
let changes = 0;
let roundTrip = 0;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export function setToken(token) {
  if (token === null) sessionStorage.removeItem(TOKEN);
  else sessionStorage.setItem(TOKEN, token.trim());
  answers.clear();
}

export const inProject = (project, path) => `projects/${encodeURIComponent(project)}/compute/${path}`;
export const instancePath = ({ project, id }) => inProject(project, `instances/${id}`);
export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

async function request(path, { headers, ...options }) {
  const token = sessionStorage.getItem(TOKEN);
  if (token && /[^ -~]/.test(token)) throw new ApiError("a token is plain ASCII", 401);
  // Without a token it is worth asking anyway: a proxy may add one.
  headers = { ...headers, ...(token && { "X-Auth-Token": token }) };
  let response, text;
  try {
    response = await fetch(new URL(path, API), { ...options, headers });
    text = await response.text();
  } catch {
    throw new ApiError("The reconciler does not answer.");
  }
  const isOurs = response.headers.get("Content-Type")?.startsWith("application/json");
  if (response.ok && isOurs) return text;
  if (isOurs) throw new ApiError(JSON.parse(text).message, response.status);
  const status = response.status === 401 ? 401 : undefined;
  throw new ApiError(`The answer was not the reconciler's (status ${response.status}).`, status);
}

export async function get(path, values = {}, signal = undefined) {
  return JSON.parse(await request(path + queryString(values), { signal }));
}

/** It costs the reconciler nothing, so its time is the network's, which is no reason to read less often. */
export async function whoami(signal) {
  const began = performance.now();
  const me = await get("whoami", {}, signal);
  roundTrip = performance.now() - began;
  return me;
}

/** A request with a body that changes nothing. */
export const ask = (path, body) => exchange("POST", path, body);

/** With the same `key`, a second try does nothing more. */
export const change = (method, path, body, key) => exchange(method, path, body, key).finally(readAgain);

async function exchange(method, path, body, key) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  return JSON.parse(await request(path, { method, headers, body: JSON.stringify(body) }));
}

/** Have every view read again now. */
export function readAgain() {
  changes += 1;
  for (const wake of wakers) wake();
}

/** It does not end while the tab is hidden. */
export async function rest(milliseconds, signal) {
  await new Promise((resolve) => {
    const wake = () => (clearTimeout(timer), wakers.delete(wake), resolve());
    const timer = setTimeout(wake, milliseconds);
    wakers.add(wake);
  });
  while (document.hidden && !signal.aborted) {
    await new Promise((shown) => document.addEventListener("visibilitychange", shown, { once: true }));
  }
}

/** An answer that has not changed is the same object, so that nothing is drawn again for it. */
function remember(url, text, took) {
  const data = answers.get(url)?.text === text ? answers.get(url).data : JSON.parse(text);
  answers.delete(url);
  answers.set(url, { text, data, took, at: Date.now() });
  if (answers.size > MOST_REMEMBERED) answers.delete(answers.keys().next().value);
  return data;
}

/** The age in seconds of each answer on the screen that is meant to stay current, and whether its last read failed. */
export const ages = () =>
  [...followed].filter(({ at }) => at).map(({ at, failed }) => ({ seconds: (Date.now() - at) / 1000, failed }));

async function follow(path, values, { every = REST_MS, once, shared, cheap }, signal, tell) {
  const url = path + queryString(values);
  let { data, at, took = Infinity } = once ? {} : (answers.get(url) ?? {});
  const age = { at };
  if (!once) followed.add(age);
  signal.addEventListener("abort", () => followed.delete(age));
  while (!signal.aborted) {
    const [began, before] = [performance.now(), changes];
    const again = shared && (readAtChange.get(path) ?? 0) < changes;
    // One slow read among quick ones was a hiccup, and must not hold the view still for minutes.
    const [tookBefore, soFar] = [took, () => performance.now() - began - roundTrip];
    const earned = () => TIMES_RESTED * Math.min(tookBefore, soFar());
    let pause = every;
    try {
      if (again) readAtChange.set(path, changes);
      const limit = AbortSignal.any([signal, AbortSignal.timeout(LONGEST_READ_MS)]);
      const text = await request(path + queryString({ ...values, again }), { signal: limit });
      took = soFar();
      data = remember(url, text, took);
      Object.assign(age, { at: Date.now(), failed: false });
      tell({ url, data });
      if (once) return;
      if (!shared && !cheap) pause = Math.max(every, Math.min(earned(), LONGEST_REST_MS));
    } catch (error) {
      if (signal.aborted) return;
      const isRefused = error.status < 500 && error.status !== 429;
      if (isRefused) data = age.at = void answers.delete(url);
      [age.failed, took] = [true, soFar()];
      tell({ url, data, error });
      if (once && isRefused) return;
      pause = Math.max(every, REST_MS, Math.min(earned(), LONGEST_RETRY_MS));
    }
    await rest(before === changes ? pause : 0, signal);
  }
}

/**
 * Reads `path`, unless it is null, and again whenever that is due. Gives `{data, error}`.
 *
 * `once` is for a preview, which must hold still. `keep` shows the last answer until that for other
 * values has come. `shared` is for a route whose answers the reconciler keeps and paces itself,
 * and `cheap` for one that is quick whatever the size of the fleet.
 */
export function useLive(path, values = {}, options = {}) {
  const url = path && path + queryString(values);
  const [state, setState] = useState({});
  useEffect(() => {
    if (!url) return undefined;
    const left = new AbortController();
    follow(path, values, options, left.signal, setState);
    return () => left.abort();
  }, [url]);
  if (!url) return {};
  if (state.url === url) return state;
  const known = options.once ? undefined : answers.get(url)?.data;
  return { data: known ?? (options.keep ? state.data : undefined), isOld: true };
}
