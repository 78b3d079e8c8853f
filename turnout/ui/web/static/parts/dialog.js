// One modal dialog at a time. The browser makes the rest of the page inert.

import { h, redraw } from "../lib/dom.js";
import { button, iconButton } from "./controls.js";

let current = null;
let serial = 0;

/** Resolves with what the view passes to `close`, or with nothing if it is dismissed. */
export function openDialog(title, view) {
  current?.close();
  return new Promise((resolve) => {
    const close = (answer) => {
      if (current?.close === close) current = null;
      redraw(() => resolve(answer));
    };
    current = { key: ++serial, title, view, close };
    redraw();
  });
}

export function confirmed(title, text, verb) {
  return openDialog(title, (close) => [
    h("p", text),
    h(
      "div.actions.end",
      button("Cancel", () => close(false), { autofocus: true }),
      button(verb, () => close(true), { kind: "danger" }),
    ),
  ]);
}

export function dialogView() {
  if (!current) return null;
  const { key, title, view, close } = current;
  return h(
    "dialog",
    {
      key,
      "aria-labelledby": "dialog-title",
      created: (element) => element.showModal(),
      onclose: () => close(),
      onkeydown: wrapFocus,
    },
    h(
      "div.card-head",
      h("h2", { id: "dialog-title" }, title),
      iconButton("close", "Close dialog", () => close()),
    ),
    h("div.stack", { tabindex: -1 }, view(close)),
  );
}

// Left alone, Tab would go on to the browser's own toolbar.
function wrapFocus(event) {
  if (event.key !== "Tab") return;
  const stops = [...event.currentTarget.querySelectorAll("a, button, input, select, textarea")];
  if (event.shiftKey) stops.reverse();
  if (event.target !== stops.at(-1)) return;
  event.preventDefault();
  stops[0].focus();
}
