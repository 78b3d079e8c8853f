// VPN servers: adding, testing, choosing and removing them.

import { edit, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { fetchSources } from "../lib/downloads.js";
import { nameFrom, stemOf, textOf } from "../lib/files.js";
import { live } from "../lib/live.js";
import { count, latency } from "../lib/words.js";
import {
  button,
  card,
  empty,
  field,
  fileButton,
  form,
  iconButton,
  input,
  problem,
  submit,
} from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { Pager } from "../parts/pager.js";
import { attempt, report, Task } from "../parts/task.js";
import { toast } from "../parts/toasts.js";

const entry = { name: "", source: "" };
const adding = new Task();
const testing = new Task();
const pager = new Pager("servers", 20);
const failures = new Map(); // why the last test of a node failed

function suggestedName() {
  let label = entry.source.trim().match(/^\S+#(.+)$/)?.[1] ?? "";
  try {
    label = decodeURIComponent(label);
  } catch {
    // A stray % is dropped with the other punctuation.
  }
  const base = nameFrom(label) || "vpn";
  const taken = new Set([
    "direct",
    "block",
    "tunnel",
    ...live.status.nodes.map(({ name }) => name),
  ]);
  let name = base;
  for (let suffix = 2; taken.has(name); suffix++) name = `${base}-${suffix}`;
  return name;
}

function editFor(name, source) {
  if (/^\s*\[(interface|peer)\]/im.test(source)) return { op: "AddNode", name, wg_quick: source };
  // An http:// link with neither a path nor a query is a proxy.
  const isSubscription = /^https:\/\/|^http:\/\/[^/?#]*(\/[^?#]|\/?\?[^#])/i.test(source);
  return isSubscription
    ? { op: "AddSubscription", name, url: source }
    : { op: "AddNode", name, link: source };
}

function add() {
  adding.run(async () => {
    const change = editFor(entry.name.trim() || suggestedName(), entry.source.trim());
    report(await edit(live.status.revision, change));
    Object.assign(entry, { name: "", source: "" });
    if (change.op === "AddSubscription") await fetchSources([`subscription:${change.name}`], true);
    else test([change.name]);
  });
}

function test(names) {
  testing.runAloud(async () => {
    const results = await post("nodes/test", { names });
    for (const { name, ok, problem: why } of results) failures.set(name, ok ? null : why);
    const working = results.filter((result) => result.ok).length;
    const [only] = results;
    if (results.length !== 1)
      toast("info", `${working} of ${count(results.length, "server")} answered.`);
    else if (only.ok) toast("check", `The server ${only.name} works.`);
    else toast("warning", `${only.name} failed its test: ${only.problem}`);
  });
}

async function remove(name) {
  const { revision } = live.status;
  const text = "To use it again you will need its link or file.";
  if (await confirmed(`Remove ${name}?`, text, "Remove")) {
    attempt(async () => report(await edit(revision, { op: "RemoveNode", name })));
  }
}

function health(node) {
  if (!node.up) return h("small.error", `Down: ${node.problem}`);
  if (failures.get(node.name))
    return h("small.error", `Last test failed: ${failures.get(node.name)}`);
  if (node.latency_ms === null) return h("small", "Not tested yet");
  return h(
    "small.check",
    `Working, ${latency(node.latency_ms)}`,
    node.member && `, using ${node.member}`,
  );
}

function nodeRow(node) {
  const { name } = node;
  const use = () =>
    attempt(async () => report(await edit(live.status.revision, { op: "UseNode", name })));
  return h(
    "li.row.wraps",
    { key: name },
    h("div.grow", h("strong", h("bdi", name)), h("small", node.description), health(node)),
    h(
      "div.actions",
      button(node.selected ? "In use" : "Use", use, {
        kind: node.selected && "current",
        icon: node.selected && "check",
        off: node.selected,
        "aria-label": node.selected ? `${name} is in use` : `Use ${name}`,
      }),
      button("Test", () => test([name]), { off: testing.busy, "aria-label": `Test ${name}` }),
      iconButton("remove", `Remove ${name}`, () => remove(name)),
    ),
  );
}

export function nodesCard() {
  const { nodes } = live.status;
  return card(
    "VPN servers",
    nodes.length > 1 &&
      button(testing.busy ? "Testing…" : "Test all", () => test([]), { off: testing.busy }),
    nodes.length ? h("ul.rows", pager.slice(nodes).map(nodeRow)) : empty("No server yet."),
    pager.view(nodes.length),
  );
}

export function addNodeCard() {
  const read = (file) =>
    adding.run(async () => {
      entry.source = await textOf(file);
      entry.name ||= stemOf(file);
    });
  return card(
    "Add a server",
    null,
    h("p.hint", "Your VPN provider gives you a link, a subscription address or a WireGuard file."),
    form(
      ".fields",
      add,
      field(
        "Link or WireGuard file",
        input(entry, "source", {
          tag: "textarea",
          rows: 3,
          required: true,
          placeholder: "Paste it here: vless://…, ss://…, https://… or [Interface] …",
        }),
        "full",
      ),
      field("Name (optional)", input(entry, "name", { placeholder: suggestedName() }), "wide"),
      fileButton("Choose a file", read),
      submit("Add server", adding.busy),
    ),
    problem(adding.error),
  );
}
