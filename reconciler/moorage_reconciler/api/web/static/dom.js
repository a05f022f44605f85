// The parts that views are made of. A string only ever becomes a text node or an attribute's value.

import { useEffect } from "./vendor/hooks.js";
import { h as element } from "./vendor/preact.js";

/** h("a.badge", {href}, "text"), or h(Component, {props}, children). */
export function h(kind, ...rest) {
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  if (typeof kind !== "string") return element(kind, props, ...rest);
  const [tag, ...classes] = kind.split(".");
  return element(tag, classes.length ? { ...props, class: classes.join(" ") } : props, ...rest);
}

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const empty = (...content) => h("p.empty", content);
export const field = (label, control) => h("label", h("span", label), control);
export const joined = (items) => items.map((item, position) => [position > 0 && ", ", item]);
export const button = (text, onClick, kind = "plain") => h(`button.${kind}`, { type: "button", onClick }, text);
export const section = (heading, ...content) => h("section", h("h2", heading), ...content);

/** The reconciler's sentences put commands between backticks. A lone one is a user's. */
export const withCode = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));
export const failure = (error) => h("p.notice.bad", { role: "alert" }, withCode(error.message));

/** Draws what `useLive` has read. If a later read fails, the last answer stays, under the error. */
export function loaded({ data, error }, draw) {
  const waiting = !data && !error && h("p.empty.loading", { role: "status" }, "Loading…");
  return [error && !(data && error.unanswered) && failure(error), waiting, data && draw(data)];
}

function Title({ text, remarks, children }) {
  useEffect(() => void (document.title = `${text} · Moorage`), [text]);
  return h("div.title", h("h1", text), h("p.quiet", remarks), h("div.actions", children));
}

export const title = (text, remarks, ...actions) => h(Title, { text, remarks }, ...actions);

/** A row's `key`, if it has one, keeps the focus with it when rows come and go. */
export function table(headings, rows, keys = []) {
  const head = h(
    "tr",
    headings.map((each) => h("th", { scope: "col" }, each)),
  );
  const cell = (content, at) => h("td", { "data-label": headings[at] }, h("div", [content]));
  const body = rows.map((cells, at) => h("tr", { key: keys[at] }, cells.map(cell)));
  return h("table.rows", h("thead", head), h("tbody", body));
}

/** Pairs of a term and what it is. Those with nothing to say are left out. */
export function facts(pairs) {
  const said = pairs.filter(([, value]) => value && value.length !== 0);
  return h(
    "dl.facts",
    said.map(([term, value]) => h("div", { key: term }, h("dt", term), h("dd", [value]))),
  );
}

export function select(options, props) {
  return h(
    "select",
    props,
    options.map(([value, text]) => h("option", { value }, text)),
  );
}

export const checkbox = (label, props) => h("label.check", h("input", { type: "checkbox", ...props }), label);
