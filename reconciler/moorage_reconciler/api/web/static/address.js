// Each view's address: #/VIEW?NAME=VALUE.

import { h } from "./dom.js";

export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const address = (view, values = {}) => `#/${view}${queryString(values)}`;
export const link = (text, view, values) => h("a", { href: address(view, values) }, text);
export const hostLink = (name) => h("a.host", { href: address("host", { name }) }, name);

export function currentAddress() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { view: view || "fleet", values: Object.fromEntries(new URLSearchParams(query)) };
}

/** Change the address without drawing the view again. */
export const remember = (view, values) => history.replaceState(null, "", address(view, values));

/** A form whose fields become the address. Sending the same values again asks again. */
export function addressForm(view, ...content) {
  function onsubmit(event) {
    event.preventDefault();
    const wanted = address(view, Object.fromEntries(new FormData(event.target)));
    if (wanted === location.hash) dispatchEvent(new Event("hashchange"));
    else location.hash = wanted;
  }
  return h("form.controls", { onsubmit }, content);
}
