// The search box. "/" goes to it, the arrows choose, and Enter opens.

import { address, go, useSettled } from "./address.js";
import { useLive } from "./api.js";
import { badge, h } from "./dom.js";
import { useMe } from "./session.js";
import { useEffect, useRef, useState } from "./vendor/hooks.js";

const MOST_SHOWN = 12;
const ADDRESSES = {
  guest: ({ id }) => address("guest", { id }),
  host: ({ name }) => address("host", { name }),
  group: ({ id, project }) => address("group", { id, project }),
  device: ({ host }) => address("devices", { host, kind: "all" }),
  rack: ({ name }) => address("fleet", { filter: name }),
  zone: ({ name }) => address("fleet", { filter: name }),
};

export function Search() {
  const input = useRef();
  const [text, setText] = useState("");
  const [{ open, chosen, entered }, setList] = useState({ open: false, chosen: 0 });
  const asked = useSettled(text.trim());
  const found = useLive(open && asked ? "find" : null, { text: asked, limit: MOST_SHOWN }, { once: true, keep: true });
  const matches = found.data?.matches ?? [];
  const isCurrent = asked === text.trim() && !found.isOld && Boolean(found.data);
  const expanded = open && Boolean(text.trim()) && matches.length > 0;

  function openMatch(match) {
    setText("");
    setList({ open: false, chosen: 0 });
    go(ADDRESSES[match.kind](match));
  }
  // Enter may come before the answer, and must not open what was found for less of the text.
  useEffect(() => void (entered && isCurrent && matches[chosen] && openMatch(matches[chosen])));
  useEffect(() => {
    function onKey(event) {
      if (
        event.key !== "/" ||
        event.ctrlKey ||
        event.metaKey ||
        event.target.closest("input, textarea, select, dialog")
      )
        return;
      event.preventDefault();
      input.current.focus();
    }
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);

  function onKeyDown(event) {
    const step = (by) => ({ open: true, chosen: (chosen + by + matches.length) % matches.length || 0 });
    const next = {
      ArrowDown: step(1),
      ArrowUp: step(-1),
      Enter: { open: true, chosen, entered: true },
      Escape: { open: false, chosen: 0 },
    }[event.key];
    if (!next || event.isComposing) return;
    event.preventDefault();
    setList(next);
  }

  const option = (match, at) =>
    h(
      "li",
      { id: `match-${at}`, role: "option", "aria-selected": at === chosen, onClick: () => openMatch(match) },
      badge(match.kind),
      h("b", match.name),
      match.by !== "name" && h("code", match.value),
      h("span.quiet", [match.project, match.host && `on ${match.host}`].filter(Boolean).join(" · ")),
    );
  const remark = found.error?.message ?? (isCurrent && remarkOn(found.data));
  return h(
    "div.search",
    { role: "search" },
    h("input", {
      ref: input,
      value: text,
      role: "combobox",
      maxlength: 255,
      autocomplete: "off",
      autocapitalize: "off",
      spellcheck: false,
      placeholder: `Name, UUID, IP${useMe().admin ? ", MAC or PCI" : " or MAC"}`,
      "aria-label": "Search",
      "aria-keyshortcuts": "/",
      "aria-expanded": expanded,
      "aria-controls": "matches",
      "aria-activedescendant": expanded ? `match-${chosen}` : null,
      onInput: (event) => (setText(event.target.value), setList({ open: true, chosen: 0 })),
      onFocus: () => setList({ open: true, chosen: 0 }),
      onBlur: () => setList({ open: false, chosen: 0 }),
      onKeyDown,
    }),
    h(
      "div.card.matches",
      { hidden: !(expanded || (open && text.trim() && remark)), onMouseDown: (event) => event.preventDefault() },
      h("ul", { id: "matches", role: "listbox", "aria-label": "Matches", hidden: !expanded }, matches.map(option)),
      h("p.quiet", { role: "status" }, remark),
    ),
  );
}

const remarkOn = ({ matches, more }) =>
  matches.length ? more && "There are more. Type more of it." : "Nothing matches.";
