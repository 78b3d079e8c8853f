// Short messages. Each goes after a while, or sooner if its cause does. An error stays until the
// user dismisses it, tries something else or leaves the screen.

import { h, redraw } from "../lib/dom.js";
import { live, on } from "../lib/live.js";
import { plainly, topicOf } from "../lib/plain.js";
import { iconButton, withCode } from "./controls.js";
import { glyph } from "./glyphs.js";

const SHOWN_MS = 6000;
const WARNING_MS = 12_000;
const MAX_SHOWN = 3;
const MAX_SHOWN_NARROW = 2;
const narrow = matchMedia("(max-width: 760px)");
let toasts = [];
let serial = 0;
let spoken = "";

/** It replaces any other of the same `topic`, and goes once `holds` turns false. */
export function toast(level, text, link, { topic = topicOf(text), holds } = {}) {
  const isWeighty = Boolean(link) || ["error", "warning"].includes(level);
  const added = { key: ++serial, level, text: plainly(text), link, topic, holds, isWeighty };
  const kept = toasts.filter((old) => old.isWeighty && old.topic !== topic);
  toasts = [...kept, added].slice(narrow.matches ? -MAX_SHOWN_NARROW : -MAX_SHOWN);
  if (!isFailure(added)) setTimeout(() => dismiss(added), isWeighty ? WARNING_MS : SHOWN_MS);
  redraw();
}

const isFailure = ({ level, link }) => level === "error" && !link;

export function dismissFailures() {
  toasts.filter(isFailure).forEach(dismiss);
}

addEventListener("hashchange", dismissFailures);
on("pulse", () => {
  for (const each of toasts) {
    if (!each.holds) continue;
    // A pulse that was already on its way may be older than the cause.
    if (!each.holds() && each.hasSeenPulse) dismiss(each);
    each.hasSeenPulse = true;
  }
});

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
    toasts.filter((each) => live.link !== "away" || !each.link).map(one), // old news by then
    h("p.unseen", spoken),
  );
}
