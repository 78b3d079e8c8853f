// Takes back the last change of the settings, after saying what that is and what it would expose.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capitalised } from "../lib/words.js";
import { button, iconButton, note, withCode } from "./controls.js";
import { openDialog } from "./dialog.js";
import { report, Task } from "./task.js";
import { toast } from "./toasts.js";

const SHOWN_LINES = 5;
const HAND_EDIT =
  "The settings file was edited by hand since. That edit would be taken back too; " +
  "a copy of the file is kept beside it.";
const task = new Task();

function agreed({ summary, cautions, time, discards_hand_edit }) {
  const warnings = [...cautions, ...(discards_hand_edit ? [HAND_EDIT] : [])];
  const when = new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return openDialog("Take back this change?", (close) => [
    summary.slice(0, SHOWN_LINES).map((line) => h("p", withCode(capitalised(line)))),
    summary.length > SHOWN_LINES && h("p", "And more."),
    h("p.hint", when),
    warnings.map((text) => note("warning", capitalised(text))),
    h(
      "div.actions.end",
      button("Cancel", () => close(false), { autofocus: warnings.length > 0 }),
      button("Take it back", () => close(true), {
        kind: warnings.length ? "danger" : "primary",
        autofocus: !warnings.length,
      }),
    ),
  ]);
}

async function undo() {
  let next;
  if (!(await task.runAloud(async () => (next = await get("undo"))))) return;
  if (!next.token) return toast("info", "There is no change to take back.");
  if (!(await agreed(next))) return;
  await task.runAloud(async () =>
    report(await post("undo", { token: next.token, force: next.discards_hand_edit })),
  );
}

export function undoButton() {
  return iconButton("undo", "Undo the last change", undo, { off: task.busy });
}
