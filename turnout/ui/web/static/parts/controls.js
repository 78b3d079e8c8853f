// Buttons, fields and other small pieces that every screen shares.

import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { plainly } from "../lib/plain.js";
import { actionName, capitalised, stateOf } from "../lib/words.js";
import { glyph } from "./glyphs.js";

/** An `off` button stays focusable, so that the keyboard's place is kept while it is busy. */
export function button(label, onclick, { kind, icon, off, ...props } = {}) {
  return h(
    "button.button",
    {
      type: "button",
      class: kind,
      "aria-disabled": off ? true : null,
      onclick: (event) => (off ? event.preventDefault() : onclick?.(event)),
      ...props,
    },
    icon && glyph(icon),
    label,
  );
}

export function iconButton(icon, label, onclick, props) {
  return button(null, onclick, { kind: "icon", icon, "aria-label": label, title: label, ...props });
}

export function submit(label, off) {
  return button(label, null, { kind: "primary", type: "submit", off });
}

export function form(selector, onsubmit, ...children) {
  const handle = (event) => {
    event.preventDefault();
    onsubmit();
  };
  return h(`form${selector}`, { onsubmit: handle }, ...children);
}

export function field(label, control, kind) {
  return h("label.field", { class: kind }, h("span", label), control);
}

/** A text box that edits `state[name]`. */
export function input(state, name, { tag = "input", changed, ...props } = {}) {
  const oninput = (event) => {
    state[name] = event.target.value;
    changed?.();
  };
  const literal = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return h(tag, { ...literal, value: state[name], oninput, ...props });
}

export function search(state, name, label, changed) {
  return input(state, name, { type: "search", "aria-label": label, placeholder: label, changed });
}

export function select(value, choices, chosen, props) {
  return h(
    "select",
    // `input` comes first; a redraw before `change` would put the old choice back.
    { value, oninput: (event) => chosen(event.target.value), ...props },
    choices.map(([choice, label]) => h("option", { key: choice, value: choice }, label)),
  );
}

export function checkbox(checked, changed, props) {
  const onchange = (event) => changed(event.target.checked);
  return h("input", { type: "checkbox", checked, onchange, ...props });
}

/** Radio buttons as cards. Each choice is `[value, title, explanation]`. */
export function choices(legend, value, options, chosen, props) {
  const option = ([choice, title, explanation]) =>
    h(
      "label.choice",
      h("input", {
        type: "radio",
        name: legend,
        checked: choice === value,
        ...props,
        onchange: () => chosen(choice),
      }),
      h("span", h("strong", title), explanation && h("small", explanation)),
    );
  return h("fieldset.choices", h("legend.unseen", legend), options.map(option));
}

export function segments(label, value, options, chosen) {
  const segment = ([choice, name]) =>
    button(name, () => chosen(choice), { "aria-pressed": choice === value });
  return h("div.segments", { role: "group", "aria-label": label }, options.map(segment));
}

export function fileButton(label, chosen) {
  const onchange = ({ target }) => {
    if (target.files.length) chosen(target.files[0]);
    target.value = ""; // so that the same file can be chosen again
  };
  return h("label.button.file", label, h("input", { type: "file", onchange }));
}

export function badge(state, label) {
  return h("span.badge", { class: state }, glyph(state), h("span", label));
}

/** What the daemon says that an action comes to. `outcomes` of `{}` shows it as it is. */
export function routeBadge(action, outcomes = live.status.outcomes) {
  return Object.hasOwn(outcomes, action)
    ? badge(outcomes[action].state, outcomes[action].label)
    : badge(stateOf(action), actionName(action));
}

/** `level` is info, warning, error or check. */
export function note(level, text) {
  return h("p.note", { class: level }, glyph(level), h("span", withCode(plainly(text))));
}

/** The daemon puts commands between backticks. */
export function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));
}

export function problem(error) {
  return h("div", { role: "alert" }, error && note("error", error.message));
}

export function card(title, actions, ...children) {
  const head = h("div.card-head", h("h2", title), actions && h("div.actions", actions));
  return h("section.card", { tabindex: -1, "aria-label": title }, head, ...children);
}

export const empty = (...text) => h("p.empty", ...text);

/** Draws a resource once it has loaded, and says so when it could not be refreshed. */
export function loaded(resource, view) {
  const value = resource.use();
  // An unanswered request needs no note: the banner says that Turnout is away.
  const refused = resource.error?.status && resource.error;
  return [
    refused ? note("error", capitalised(refused.message)) : null,
    value ? view(value) : !refused && empty("Loading…"),
  ];
}
