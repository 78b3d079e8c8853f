// VPN servers: adding, testing, choosing and removing them.

import { edit } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { fetchSources } from "../lib/downloads.js";
import { nameFrom, stemOf, textOf } from "../lib/files.js";
import { live } from "../lib/live.js";
import { matches, nodeNamed, ORDERS, routeNames, sorted, titleOf } from "../lib/nodes.js";
import {
  card,
  empty,
  field,
  fileButton,
  form,
  input,
  problem,
  search,
  select,
  submit,
} from "../parts/controls.js";
import { health, removeButton, test, testButton, useButton } from "../parts/node_controls.js";
import { Pager } from "../parts/pager.js";
import { report, Task } from "../parts/task.js";
import { groupsCard } from "./groups.js";

const FEW_ROWS = 5; // these need no search
const BLANK = { name: "", source: "", via: "", agent: "", exclude: "" };
const entry = { ...BLANK };
const filter = { query: "", order: "config" };
const adding = new Task();
const pager = new Pager("servers", 20);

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
  const via = entry.via || null;
  if (/^\s*\[(interface|peer)\]/im.test(source))
    return { op: "AddNode", name, via, wg_quick: source };
  const subscription = { op: "AddSubscription", name, exclude: entry.exclude || null };
  if (/\n|^[{[]|^[\w+/=-]{40,}$/.test(source)) return { ...subscription, contents: source };
  // An http:// link with neither a path nor a query is a proxy.
  return /^https:\/\/|^http:\/\/[^/?#]*(\/[^?#]|\/?\?[^#])/i.test(source)
    ? { ...subscription, url: source, via, user_agent: entry.agent || null }
    : { op: "AddNode", name, via, link: source };
}

function add() {
  adding.run(async () => {
    const change = editFor(entry.name.trim() || suggestedName(), entry.source.trim());
    report(await edit(live.status.revision, change));
    Object.assign(entry, BLANK);
    if (change.url) await fetchSources([`subscription:${change.name}`], true);
    else if (change.op === "AddNode") test([change.name]);
  });
}

function nodeRow(name) {
  const node = nodeNamed(name);
  const facts = [titleOf(name) !== name && `${name} · `, node.description];
  return h(
    "li.row.wraps",
    { key: name },
    h("div.grow", h("strong", h("bdi", titleOf(name))), h("small", facts), health(name)),
    h(
      "div.actions",
      useButton(node),
      testButton("Test", `Test ${name}`, [name]),
      removeButton(node),
    ),
  );
}

export function nodesCard() {
  const { nodes } = live.status;
  const all = nodes.filter(({ kind }) => kind === "node").map(({ name }) => name);
  const shown = sorted(
    all.filter((name) => matches(name, filter.query)),
    filter.order,
  );
  const label = shown.length < all.length ? "Test these" : "Test all";
  return [
    (nodes.length > FEW_ROWS || filter.query) &&
      h(
        "div.toolbar",
        search(filter, "query", "Search", () => (pager.page = 0)),
        select(filter.order, ORDERS, (order) => (filter.order = order), { "aria-label": "Sort" }),
      ),
    groupsCard(filter),
    card(
      "VPN servers",
      shown.length > 1 && testButton(label, label, shown),
      shown.length
        ? h("ul.rows", pager.slice(shown).map(nodeRow))
        : empty(all.length ? "No server matches." : "No server yet."),
      pager.view(shown.length),
    ),
  ];
}

/** The settings that apply to what has been pasted. */
function options() {
  const { op, url, contents } = editFor("", entry.source.trim());
  if (!entry.source.trim()) return null;
  const routes = [
    ["", url ? "The usual way" : "No other server"],
    ...(url ? [["direct", "direct"]] : []),
    ...routeNames().map((name) => [name, titleOf(name)]),
  ];
  return [
    !contents &&
      routes.length > 1 &&
      field(
        "Reach it through",
        select(entry.via, routes, (via) => (entry.via = via)),
      ),
    op === "AddSubscription" && field("Leave out names that match", input(entry, "exclude")),
    url && field("User-Agent (optional)", input(entry, "agent")),
  ];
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
      options(),
      fileButton("Choose a file", read),
      submit("Add server", adding.busy),
    ),
    problem(adding.error),
  );
}
