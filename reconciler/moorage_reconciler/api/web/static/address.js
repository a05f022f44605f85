// Each view's address, #/VIEW?NAME=VALUE, and what Back brings back: scroll, open rows and filters.

import { button, h } from "./dom.js";
import { useEffect, useLayoutEffect, useState } from "./vendor/hooks.js";

const ROWS_AT_ONCE = 100;
const TYPING_PAUSE_MS = 200;

export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const address = (view, values = {}) => `#/${view}${queryString(values)}`;
export const link = (text, view, values) => h("a", { href: address(view, values) }, text);
export const buttonLink = (text, view, values) => h("a.button", { href: address(view, values) }, text);
export const hostLink = (name) => h("a.host", { href: address("host", { name }) }, name);
export const guestLink = (id, name) => link(name ?? h("code", id), "guest", { id });

const visits = new Map();
let visit = {};

/** One entry of the browser's history. */
function arrive() {
  visit.scroll = scrollY;
  if (!history.state) history.replaceState(Math.random(), "");
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  visit = visits.get(history.state) ?? { key: history.state, scroll: 0, kept: new Map() };
  visits.set(visit.key, Object.assign(visit, { view, values: Object.fromEntries(new URLSearchParams(query)) }));
  return { ...visit };
}

/** `beforeEach` may change the address before it is read. */
export function useVisit(beforeEach) {
  const next = () => (beforeEach(), arrive());
  const [current, setCurrent] = useState(next);
  useLayoutEffect(() => {
    history.scrollRestoration = "manual";
    addEventListener("hashchange", () => setCurrent(next()));
  }, []);
  useLayoutEffect(() => scrollBack(current.scroll), [current]);
  return current;
}

/** A view that has to be read first is too short at the start. Gives a function that stops trying. */
function scrollBack(top) {
  const observer = new ResizeObserver(attempt);
  const ended = new AbortController();
  const stop = () => (observer.disconnect(), ended.abort());
  function attempt() {
    scrollTo(0, top);
    if (scrollY >= top - 1) stop();
  }
  for (const byUser of ["wheel", "keydown", "pointerdown"]) addEventListener(byUser, stop, { signal: ended.signal });
  observer.observe(document.body);
  attempt();
  return stop;
}

/** Going to the same address asks again. */
export function go(wanted) {
  if (wanted !== location.hash) return void (location.hash = wanted);
  history.replaceState(null, "");
  dispatchEvent(new Event("hashchange"));
}

/** As `useState`, but it is still there after Back. */
function useKept(name, first) {
  const [{ kept }] = useState(visit);
  const [value, setValue] = useState(kept.has(name) ? kept.get(name) : first);
  kept.set(name, value);
  return [value, setValue];
}

/** Fields that act as they are typed in, and are kept in the address. `bind` gives a field's props. */
export function useFilters(first) {
  const [values, setValues] = useState(first);
  function set(name, value) {
    const { marker, after, ...now } = { ...values, [name]: value }; // Back to the first page.
    setValues(now);
    history.replaceState(history.state, "", address(visit.view, now));
  }
  const bind = (name, unset = "") => ({
    value: values[name] ?? unset,
    onInput: (event) => set(name, event.target.value),
  });
  return [values, bind];
}

/** The value, once the typing has paused. */
export function useSettled(value) {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), TYPING_PAUSE_MS);
    return () => clearTimeout(timer);
  }, [value]);
  return settled;
}

/** A form whose fields become the address when it is sent. */
export function addressForm(view, ...content) {
  function onSubmit(event) {
    event.preventDefault();
    go(address(view, Object.fromEntries(new FormData(event.target))));
  }
  return h("form.controls", { onSubmit }, ...content);
}

function Disclosure({ id, summary, content, first }) {
  const [open, setOpen] = useKept(`open ${id}`, first);
  const onToggle = (event) => setOpen(event.target.open);
  return h("details.card", { open, onToggle }, h("summary", summary), open && h("div.body", [content()]));
}

/** A row that opens. `content` is called only while it is open. */
export function disclosure(id, summary, content, open = false) {
  return h(Disclosure, { key: id, id, summary, content, first: open });
}

function InParts({ id, items, draw }) {
  const [count, setCount] = useKept(`shown ${id}`, ROWS_AT_ONCE);
  const left = items.length - count;
  return [
    draw(items.slice(0, count)),
    left > 0 &&
      h(
        "p",
        button(`Show more (${left} left)`, () => setCount(count + ROWS_AT_ONCE)),
      ),
  ];
}

/** A list that may be very long. `draw` is given as many of the items as are wanted so far. */
export const inParts = (id, items, draw) => h(InParts, { id, items, draw });
