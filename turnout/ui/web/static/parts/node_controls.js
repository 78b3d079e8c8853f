// What the rows of servers and of groups share: their health, and testing, using and removing.

import { edit, post } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { endOf, NO_VPN, nodeNamed, nodesBehind, titleOf } from "../lib/nodes.js";
import { count, latency } from "../lib/words.js";
import { button, iconButton } from "./controls.js";
import { confirmed } from "./dialog.js";
import { attempt, report, Task } from "./task.js";
import { toast } from "./toasts.js";

const BATCH = 32; // as many as the daemon tests at once
const testing = new Task();
const failures = new Map(); // why the last test of a node failed
let run = null;

/** In batches, so that results show as they come and a long test can be stopped. */
export function test(names, { group = null, owner = null } = {}) {
  testing.runAloud(async () => {
    const results = [];
    run = { owner, results, total: names.length, stopped: false };
    for (let at = 0; at < names.length && !run.stopped; at += BATCH) {
      const batch = await post("nodes/test", { names: names.slice(at, at + BATCH), group });
      for (const { name, ok, problem } of batch) failures.set(name, ok ? null : problem);
      results.push(...batch);
      redraw();
    }
    const working = results.filter((result) => result.ok).length;
    const [only] = results;
    if (results.length !== 1)
      toast("info", `${working} of ${count(results.length, "server")} answered.`);
    else if (only.ok) toast("check", `The server ${only.name} works.`);
    else toast("warning", `${only.name} failed its test: ${only.problem}`);
  });
}

/** `owner` tells this button from the others, since it turns into Stop while its test runs. */
export function testButton(label, owner, names, group) {
  if (testing.busy && run?.owner === owner && run.total > BATCH) {
    const stop = () => (run.stopped = true);
    return button(`Stop (${run.results.length} of ${run.total})`, stop, { off: run.stopped });
  }
  return button(label, () => test(nodesBehind(names), { group, owner }), {
    off: testing.busy,
    "aria-label": owner,
  });
}

/** With no revision: a choice by name overwrites nothing, and taps may follow each other fast. */
export const change = (made) => attempt(async () => report(await edit(null, made)));

export function useButton({ name, selected }) {
  return button(selected ? "In use" : "Use", () => change({ op: "UseNode", name }), {
    kind: selected && "current",
    icon: selected && "check",
    off: selected,
    "aria-label": selected ? `${name} is in use` : `Use ${name}`,
  });
}

export function removeButton({ name, kind }) {
  const remove = async () => {
    const { revision } = live.status;
    const text =
      kind === "group" ? "Its members stay." : "To use it again you will need its link or file.";
    if (await confirmed(`Remove ${name}?`, text, "Remove")) {
      attempt(async () => report(await edit(revision, { op: "RemoveNode", name })));
    }
  };
  return iconButton("remove", `Remove ${name}`, remove);
}

/** `brief` leaves out causes, for a member's tile. */
export function health(name, brief) {
  const [node, end] = [nodeNamed(name), endOf(name)];
  const state = node?.health ?? name;
  if (NO_VPN.has(state)) return h("small.warning", NO_VPN.get(state));
  if (!node) return null;
  if (state === "down") return h("small.error", brief ? "Down" : `Down: ${node.problem}`);
  const using = node.member && !brief && [", using ", h("bdi", titleOf(node.member))];
  const failure = state !== "up" && failures.get(end);
  if (failure) return h("small.error", "Last test failed", !brief && `: ${failure}`, using);
  if (state !== "up") return h("small", "Not tested yet", using);
  if (node.latency_ms === null) return h("small.check", "Working", using);
  return h("small.check", !brief && "Working, ", latency(node.latency_ms), using);
}
