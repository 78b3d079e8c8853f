// The switch for the desktop's proxy setting.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { capitalised } from "../lib/words.js";
import { button, card, note, problem } from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { Task } from "../parts/task.js";
import { toggle } from "./protection.js";

const setting = new Resource(() => get("system-proxy"), 15);
const task = new Task();

async function change(enabled) {
  const text = "Browsers then go direct, unprotected, unless they have a proxy of their own.";
  const uncovers = !enabled && !live.status.gateway;
  if (uncovers && !(await confirmed("Turn the system proxy off?", text, "Turn it off"))) return;
  task.run(async () => {
    const status = await post("system-proxy", { enabled });
    await setting.load(async () => status);
  });
}

export function systemProxyCard() {
  const known = setting.use();
  const isOn = Boolean(known) && known.state !== "off";
  const obstacle = !isOn && known?.problem;
  return card(
    "System proxy",
    toggle("System proxy", isOn, change, !known || Boolean(obstacle) || task.busy),
    h(
      "p",
      "Points this computer's proxy setting at Turnout, so that browsers follow your rules. It needs no root.",
    ),
    h("p", "Programs that ignore the setting are not covered. Many games and terminal tools do."),
    obstacle && note("info", capitalised(obstacle)),
    isOn && known.warning && note("warning", capitalised(known.warning)),
    known?.state === "broken" &&
      h(
        "div.actions",
        button("Set it again", () => change(true), { off: task.busy }),
      ),
    isOn &&
      known.target?.needs_password &&
      note("info", "Browsers will ask for the proxy's name and password."),
    isOn &&
      h(
        "p.hint",
        "The old setting comes back while Turnout is stopped. After a crash browsers stay offline until you start it again, or run ",
        h("code", "turnout down"),
        ".",
      ),
    problem(task.error ?? setting.error),
  );
}
