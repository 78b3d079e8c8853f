// Where each application's traffic really goes.

import { h } from "../lib/dom.js";
import { live, on } from "../lib/live.js";
import { linkTo } from "../lib/route.js";
import { actionName, ago, bytes, number } from "../lib/words.js";
import { appIcon } from "./app_icon.js";
import { badge, card, empty } from "./controls.js";
import { Pager } from "./pager.js";

const HIGHLIGHT_MS = 2500;
const PAGE = 8;
const STATES = {
  vpn: "VPN",
  direct: "Direct",
  mixed: "Mixed",
  blocked: "Blocked",
  waiting: "No answer yet",
  inactive: "Inactive",
};
const pagers = new Map();
const expanded = new Set();
let history = null; // by id: the state, and when it changed

on("pulse", () => {
  const entry = ({ id, state }) => {
    const known = history?.get(id);
    if (known?.state === state) return [id, known];
    return [id, { state, changed: history ? performance.now() : -Infinity }];
  };
  history = new Map(live.apps.apps.map(entry));
});

function details(app) {
  const { tunnel_flows: tunnel, direct_flows: direct, refused_flows: refused } = app;
  const facts = [
    ["Your choice", app.expected ? actionName(app.expected) : "None: other rules decide"],
    ["Connections", `${number(tunnel)} VPN, ${number(direct)} direct, ${number(refused)} refused`],
    app.nodes.length > 0 && ["Server", app.nodes.join(", ")],
    ["Data", `${bytes(app.received)} in, ${bytes(app.sent)} out`],
    app.last_seen && ["Last seen", ago(app.last_seen)],
  ];
  return [
    h("p", app.detail),
    h(
      "dl.facts",
      facts.filter(Boolean).map(([name, value]) => [h("dt", name), h("dd", value)]),
    ),
  ];
}

function row(list, app) {
  const key = `${list} ${app.id}`;
  const isOpen = expanded.has(key);
  const isFresh = performance.now() - history.get(app.id)?.changed < HIGHLIGHT_MS;
  return h(
    "li.status",
    { key, class: isFresh && "changed" },
    h(
      "button.row",
      {
        type: "button",
        "aria-expanded": isOpen,
        onclick: () => expanded.delete(key) || expanded.add(key),
      },
      appIcon(app),
      h("bdi.grow.clip", app.name),
      badge(app.state === "waiting" ? "inactive" : app.state, STATES[app.state]),
    ),
    h(
      "div.details",
      details(app),
      isOpen && h("a.button.quiet", { href: linkTo("flows", app.id) }, "See its connections"),
    ),
  );
}

function list(title, apps, nothing) {
  if (!pagers.has(title)) pagers.set(title, new Pager(title, PAGE));
  const pager = pagers.get(title);
  apps.sort((a, b) => a.name.localeCompare(b.name));
  return card(
    title,
    h("span.tally", number(apps.length)),
    apps.length
      ? h(
          "ul.rows",
          pager.slice(apps).map((app) => row(title, app)),
        )
      : empty(nothing),
    pager.view(apps.length),
  );
}

export function appStatuses() {
  const { apps } = live.apps;
  const [onVpn, direct] = [new Set(live.apps.on_vpn), new Set(live.apps.direct)];
  const others = apps.filter(({ id }) => !onVpn.has(id) && !direct.has(id));
  return h(
    "div.columns",
    list(
      "Apps via VPN",
      apps.filter(({ id }) => onVpn.has(id)),
      "No app is using the VPN right now.",
    ),
    list(
      "Apps direct",
      apps.filter(({ id }) => direct.has(id)),
      "No app is going direct right now.",
    ),
    others.length > 0 && list("Inactive or blocked", others),
  );
}
