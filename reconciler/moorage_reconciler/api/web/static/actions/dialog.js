// Every action is one dialog: its preview, a button that applies just that, and then its progress.

import { newKey } from "../api.js";
import { button, failure, h, loaded } from "../dom.js";
import { useEffect, useLayoutEffect, useRef, useState } from "../vendor/hooks.js";

let show;

/** It is drawn outside the view, so that it stays when the row that opened it goes. */
export const opens =
  (Dialog, props = {}) =>
  () =>
    show(h(Dialog, props));

export function Dialogs() {
  const [content, setContent] = useState(null);
  const dialog = useRef();
  show = setContent;
  useLayoutEffect(() => void (content && !dialog.current.open && dialog.current.showModal()), [content]);
  function onClose() {
    setContent(null);
    if (document.activeElement.closest("main, header") === null)
      document.querySelector("main").focus({ preventScroll: true });
  }
  const onClick = (event) => event.target.closest("a")?.hash === location.hash && dialog.current.close();
  // The second click of a double one would land on the next step's button, before that step has been read.
  function onClickCapture(event) {
    if (event.detail < 2 || !event.target.closest(".actions")) return;
    event.preventDefault();
    event.stopPropagation();
  }
  return h("dialog", { ref: dialog, "aria-labelledby": "dialog-title", onClose, onClick, onClickCapture }, content);
}

function Heading({ text, step }) {
  const heading = useRef();
  // The button that had the focus has gone, and a second Enter must not land on the next one.
  useEffect(() => heading.current.focus(), [step]);
  return h("h2", { id: "dialog-title", tabindex: -1, ref: heading }, text);
}

export const frame = (heading, step, body, ...buttons) => [
  h(Heading, { text: heading, step }),
  h("div.content", { tabindex: 0, role: "group", "aria-label": step }, body),
  h("div.actions", ...buttons),
];
export const closeButton = (text) => button(text, (event) => event.target.closest("dialog").close());

/**
 * `look` reads the preview once, and `preview` draws it. `verb` words the button for it, or is false if
 * there is nothing to do. `apply` is given that same preview and a key. `outcome` draws what it answered.
 */
export function Action({
  heading,
  look = async () => ({}),
  preview,
  verb,
  apply,
  working,
  outcome,
  tone = "primary",
  back,
}) {
  const [looked, setLooked] = useState({});
  const [{ busy, result, error, inDoubt }, setApplied] = useState({});
  const [key] = useState(newKey);
  useEffect(
    () =>
      void look().then(
        (data) => setLooked({ data }),
        (cause) => setLooked({ error: cause }),
      ),
    [],
  );

  function confirm() {
    setApplied({ busy: true });
    apply(looked.data, key).then(
      (answer) => setApplied({ result: answer }),
      (cause) => setApplied({ error: cause, inDoubt: inDoubt || cause.inDoubt }),
    );
  }
  if (busy) return frame(heading, "Progress", working ?? h("p", { role: "status" }, "Working…"), closeButton("Close"));
  if (result) return frame(heading, "Outcome", h("div", { role: "status" }, [outcome(result)]), closeButton("Close"));
  const doubt = inDoubt && h("p.notice.warn", "It may have been done all the same. Trying again here is safe.");
  const label = looked.data && verb(looked.data);
  return frame(
    heading,
    "Preview",
    [error && failure(error), doubt, loaded(looked, preview)],
    back && !inDoubt && button("Back", back),
    closeButton(label ? "Cancel" : "Close"),
    label && button(label, confirm, tone),
  );
}
