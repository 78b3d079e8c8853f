import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { Resource } from "../lib/resource.js";
import { finder } from "../lib/search.js";
import { actionName, ago, bytes, count, decider, number, since } from "../lib/words.js";
import {
  badge,
  button,
  card,
  empty,
  iconButton,
  loaded,
  note,
  routeBadge,
  search,
  segments,
  select,
} from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { Pager } from "../parts/pager.js";
import { attempt } from "../parts/task.js";
import { toast } from "../parts/toasts.js";
import { makeRule } from "./flow_rule.js";

const POINTER_REST_MS = 1500;
const ROUTES = [
  ["", "Any route"],
  ["tunnel", "VPN"],
  ["direct", "Direct"],
  ["block", "Blocked"],
];
const ORDERS = [
  ["newest", "Newest first"],
  ["busiest", "Most data first"],
];
const SOURCES = {
  open: new Resource(() => get("flows", { owners: true }), 0.5),
  recent: new Resource(async () => {
    const entries = await get("log", { limit: 1000 });
    // A flow may be logged twice, as when it is closed.
    const flows = entries
      .filter((entry) => entry.flow)
      .map(({ flow, level, message }) => ({ ...flow, trouble: level !== "info" && message }));
    return [...new Map(flows.map((flow) => [flow.id, flow])).values()];
  }, 0.5),
};

const filter = { text: "", route: "", order: "newest", source: "open" };
const pager = new Pager("flows");
let shown = { flows: [] }; // with the answer and the filter that it was made from
let frozen = false;
let pointed = -Infinity;

function narrow(change) {
  // What was blocked is never open.
  if (change.route === "block") filter.source = "recent";
  Object.assign(filter, change);
  pager.page = 0;
}

function destination({ name, address, port }) {
  const host = name ?? (address?.includes(":") ? `[${address}]` : address);
  return port ? `${host}:${port}` : host;
}

function matches(flow, finds) {
  if (filter.route && flow.action !== filter.route) return false;
  const { address, app, app_id: id, node, transport, client, device } = flow;
  const route = [actionName(flow.action), node, decider(flow)];
  return finds(destination(flow), address, app, id, transport, client, device, ...route);
}

// Rows must not move from under a pointer that is aiming, or from under the keyboard.
function isHeld() {
  const aiming = performance.now() - pointed < POINTER_REST_MS;
  return frozen || aiming || Boolean(document.querySelector(".flow :focus-visible"));
}

function visible(latest) {
  const wanted = JSON.stringify(filter);
  const answer = isHeld() && shown.source === filter.source ? shown.answer : latest;
  if (shown.answer !== answer || shown.wanted !== wanted) {
    const finds = finder(filter.text);
    const weight = (flow) => (filter.order === "newest" ? flow.started : flow.sent + flow.received);
    const flows = answer.filter((flow) => matches(flow, finds));
    flows.sort((a, b) => weight(b) - weight(a));
    shown = { answer, wanted, flows, source: filter.source };
  }
  return shown.flows;
}

async function close(flow) {
  const text = `The connection to ${destination(flow)} ends now. Its app may open a new one.`;
  if (!(await confirmed("Close this connection?", text, "Close it"))) return;
  attempt(async () => {
    const { closed } = await post("flows/close", { ids: [flow.id] });
    toast("check", closed ? `Closed ${destination(flow)}.` : "It had already ended.");
    shown = { ...shown, answer: shown.answer.filter(({ id }) => id !== flow.id), wanted: null };
    await SOURCES.open.load();
  });
}

function onRowKey(event, flow) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const row = event.currentTarget;
  const action = {
    r: () => makeRule(flow),
    x: () => filter.source === "open" && close(flow),
    ArrowDown: () => row.nextElementSibling?.querySelector("button").focus(),
    ArrowUp: () => row.previousElementSibling?.querySelector("button").focus(),
    Escape: () => row.closest("section").focus(),
  }[event.key.length === 1 ? event.key.toLowerCase() : event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

function flowRow(flow) {
  const [target, isOpen] = [destination(flow), filter.source === "open"];
  const isBlocked = flow.action === "block";
  const when = isOpen ? since(flow.started) : ago(flow.started);
  return h(
    "li.row.flow",
    { key: flow.id, onkeydown: (event) => onRowKey(event, flow) },
    h(
      "div.target",
      h(
        "bdi",
        { title: flow.address },
        target.split(/(?=:\d+$)/).map((part) => [part, h("wbr")]),
      ),
      h("small", h("bdi", flow.app ?? flow.device ?? flow.client), ` · ${flow.transport.toUpperCase()} · ${when}`),
    ),
    h(
      "div.route",
      flow.refused ? badge("blocked", "Refused") : routeBadge(flow.node ?? flow.action, {}),
      h("small", decider(flow)),
    ),
    h(
      "small.data",
      h("span", `${bytes(flow.received)} in`),
      " ",
      h("span", `${bytes(flow.sent)} out`),
    ),
    h(
      "div.actions",
      button(isBlocked ? "Unblock" : "Rule", () => makeRule(flow), {
        kind: "quiet",
        icon: "add",
        "aria-label": isBlocked ? `Unblock ${target}` : `Make a rule from ${target}`,
      }),
      isOpen && iconButton("close", `Close ${target}`, () => close(flow)),
    ),
    flow.trouble && note("warning", flow.trouble),
  );
}

function list(latest) {
  const flows = visible(latest);
  const total = shown.answer.length;
  const tally = `${flows.length === total ? "" : `${number(flows.length)} of `}${count(total, "connection")}`;
  const aim = () => (pointed = performance.now());
  return [
    h(
      "div.bulk",
      h("span.hint", tally, isHeld() ? " · held still" : " · live"),
      h(
        "span.hint.keys",
        "On a row: ",
        h("kbd", "R"),
        " makes a rule, ",
        h("kbd", "X"),
        " closes it",
      ),
    ),
    flows.length
      ? h("ul.rows", { onpointermove: aim }, pager.slice(flows).map(flowRow))
      : empty(
          total
            ? "No connection matches."
            : "Nothing here yet. Connections appear as apps make them.",
        ),
    filter.source === "open" && h("p.hint", "Blocked sites and ended connections are under Recent."),
    pager.view(flows.length),
  ];
}

export const flows = {
  title: "Flows",
  enter(text) {
    frozen = false;
    if (text) narrow({ text, route: "" });
  },
  view: () =>
    card(
      "Connections",
      [
        segments(
          "Show",
          filter.source,
          [
            ["open", "Open"],
            ["recent", "Recent"],
          ],
          (source) => narrow({ source }),
        ),
        button("Freeze", () => (frozen = !frozen), { "aria-pressed": frozen }),
      ],
      h(
        "div.toolbar",
        search(filter, "text", "Filter by site, app or rule", () => narrow({})),
        select(filter.route, ROUTES, (route) => narrow({ route }), { "aria-label": "Route" }),
        select(filter.order, ORDERS, (order) => narrow({ order }), { "aria-label": "Order" }),
      ),
      loaded(SOURCES[filter.source], list),
    ),
};
