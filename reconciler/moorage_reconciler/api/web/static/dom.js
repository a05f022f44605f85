// Building elements. A string only ever becomes a text node or an attribute's value.

const ROWS_AT_ONCE = 100;

/** h("a.badge", {href}, "text"). Attributes and children that are null or false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (isGiven(child)) element.append(child);
  return element;
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const empty = (...content) => h("p.empty", content);
export const loading = () => h("p.empty", { role: "status" }, "Loading…");
export const failure = (error) => h("p.notice.bad", { role: "alert" }, error.message);
export const field = (label, control) => h("label", h("span", label), control);
export const joined = (items) => items.map((item, position) => [position > 0 && ", ", item]);

export function title(text, ...remarks) {
  return h("div.title", h("h1", text), h("p.quiet", remarks));
}

export function table(headings, rows) {
  const head = h("tr", headings.map((each) => h("th", { scope: "col" }, each)));
  const body = rows.map((cells) => h("tr", cells.map((cell) => h("td", [cell]))));
  return h("table", h("thead", head), h("tbody", body));
}

export function select(options, chosen, attributes) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", attributes, options.map(option));
}

/** A list that may be very long, drawn a part at a time. */
export function inParts(items, draw) {
  const list = h("div.stack");
  const more = h("button", { type: "button", onclick: () => add().querySelector("summary")?.focus() });
  function add() {
    const part = items.slice(list.children.length, list.children.length + ROWS_AT_ONCE).map(draw);
    list.append(...part);
    more.textContent = `Show more (${items.length - list.children.length} left)`;
    more.hidden = list.children.length === items.length;
    return part[0];
  }
  add();
  return [list, more];
}

/** A row that opens. `content` may be asynchronous, and is called when the row is first opened. */
export function disclosure(summary, content, open = false) {
  const body = h("div.body");
  const details = h("details.card", { open }, h("summary", summary), body);
  async function draw() {
    fill(body, loading());
    try {
      fill(body, await content());
    } catch (error) {
      fill(body, failure(error));
    }
  }
  details.addEventListener("toggle", draw, { once: true });
  return details;
}
