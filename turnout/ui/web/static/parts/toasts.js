// Short messages. Errors and warnings stay until they are dismissed, but for notices, which come
// with a link and are kept behind the bell.

import { h, redraw } from "../lib/dom.js";
import { iconButton, withCode } from "./controls.js";
import { glyph } from "./glyphs.js";

const SHOWN_MS = 6000;
const NOTICE_MS = 12_000;
const MAX_SHOWN = 3;
let toasts = [];
let serial = 0;
let spoken = "";

export function toast(level, text, link) {
  const added = {
    key: ++serial,
    level,
    text,
    link,
    lasting: !link && ["error", "warning"].includes(level),
  };
  const kept = toasts.filter((old) => (old.lasting || old.link) && old.text !== text);
  toasts = [...kept, added].slice(-MAX_SHOWN);
  if (!added.lasting) setTimeout(() => dismiss(added), link ? NOTICE_MS : SHOWN_MS);
  redraw();
}

/** For screen readers alone. */
export function announce(text) {
  spoken = text;
  redraw();
}

function dismiss(gone) {
  toasts = toasts.filter((each) => each !== gone);
  redraw();
}

export function toastsView() {
  const one = (each) =>
    h(
      "div.toast",
      { key: each.key, class: each.level, role: each.level === "error" ? "alert" : null },
      glyph(each.level),
      h(
        "div",
        h("p", withCode(each.text)),
        each.link &&
          h(
            "a.button.quiet",
            { href: each.link.href, onclick: () => dismiss(each) },
            each.link.label,
          ),
      ),
      iconButton("close", "Dismiss", () => dismiss(each)),
    );
  return h(
    "section.toasts",
    { "aria-live": "polite", "aria-label": "Messages" },
    toasts.map(one),
    h("p.unseen", spoken),
  );
}
