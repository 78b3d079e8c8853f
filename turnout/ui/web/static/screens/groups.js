// Groups and subscriptions, each with its members and the one in use.

import { h } from "../lib/dom.js";
import { fetchSources } from "../lib/downloads.js";
import { live } from "../lib/live.js";
import { matches, nodeNamed, sorted, titleOf } from "../lib/nodes.js";
import { ago, capitalised, count } from "../lib/words.js";
import { button, card, empty, note } from "../parts/controls.js";
import { glyph } from "../parts/glyphs.js";
import { change, health, removeButton, testButton, useButton } from "../parts/node_controls.js";
import { Pager } from "../parts/pager.js";
import { Task } from "../parts/task.js";
import { editGroup, newGroup, PICKS } from "./group_form.js";

const FEW_MEMBERS = 8; // a manual group of no more starts open
const pager = new Pager("groups", 10);
const memberPagers = new Map();
const opened = new Map(); // by the user's own taps
const updating = new Task();

/** In powers of two, as providers count their plans. */
function size(octets) {
  const [unit, scale] = octets >= 2 ** 30 ? ["GiB", 2 ** 30] : ["MiB", 2 ** 20];
  return `${Number((octets / scale).toFixed(1))} ${unit}`;
}

function accountView({ used, total, expires, updated, notices, warnings }) {
  const date = expires && new Date(expires * 1000).toLocaleDateString([], { dateStyle: "medium" });
  const facts = [
    used !== null ? `${size(used)}${total ? ` of ${size(total)}` : ""} used` : total && size(total),
    expires && `${expires * 1000 > Date.now() ? "expires" : "expired"} ${date}`,
    updated && `updated ${ago(updated)}`,
  ];
  return h(
    "div.account",
    Boolean(total) &&
      used !== null &&
      h("progress", { max: total, value: used, "aria-label": "Quota used" }),
    h("small", capitalised(facts.filter(Boolean).join(", "))),
    warnings.map((text) => note("warning", capitalised(text))),
    notices.map((text) => h("p.note.info", glyph("info"), h("span", "Provider: ", h("bdi", text)))),
  );
}

function memberTile(group, name) {
  const isUsed = group.member === name && group.pick !== "balance";
  const face = [h("strong", isUsed && glyph("check"), h("bdi", titleOf(name))), health(name, true)];
  const props = { key: name, title: [name, nodeNamed(name)?.problem].filter(Boolean).join(": ") };
  if (group.pick !== "manual") {
    return h("div.member", { ...props, "aria-current": isUsed ? "true" : null }, face);
  }
  const onclick = () => change({ op: "ChooseMember", group: group.name, member: name });
  return h("button.member", { ...props, type: "button", "aria-pressed": isUsed, onclick }, face);
}

function membersView(group, { query, order }, account) {
  const { name } = group;
  if (!memberPagers.has(name)) memberPagers.set(name, new Pager(`members of ${name}`, 24));
  const pages = memberPagers.get(name);
  const all = matches(name, query);
  const shown = sorted(
    group.members.filter((member) => all || matches(member, query)),
    order,
  );
  const update = () => updating.runAloud(() => fetchSources([`subscription:${name}`], false));
  return [
    h(
      "div.members",
      pages.slice(shown).map((member) => memberTile(group, member)),
    ),
    pages.view(shown.length),
    h(
      "div.actions.end",
      testButton("Test", `Test ${name}`, shown, name),
      group.kind === "group" &&
        button("Edit", () => editGroup(name), { "aria-label": `Edit ${name}` }),
      account?.every &&
        button("Update", update, { off: updating.busy, "aria-label": `Update ${name}` }),
      removeButton(group),
    ),
  ];
}

function groupView(name, filter) {
  const group = nodeNamed(name);
  const account = live.status.subscriptions.find((each) => each.name === name);
  const startsOpen = group.pick === "manual" && group.members.length <= FEW_MEMBERS;
  const isOpen = opened.get(name) ?? (startsOpen || Boolean(filter.query.trim()));
  const facts = [
    titleOf(name) !== name && name,
    account ? "Subscription" : PICKS.get(group.pick),
    count(group.members.length, "member"),
  ];
  return h(
    "li",
    { key: name },
    h(
      "section.node-group",
      { "aria-label": `Group ${name}` },
      h(
        "div.row",
        h(
          "button.opener",
          { type: "button", "aria-expanded": isOpen, onclick: () => opened.set(name, !isOpen) },
          glyph("next"),
          h(
            "span.grow",
            h("strong", h("bdi", titleOf(name))),
            h("small", facts.filter(Boolean).join(" · ")),
            health(name),
          ),
        ),
        useButton(group),
      ),
      account && accountView(account),
      isOpen && membersView(group, filter, account),
    ),
  );
}

export function groupsCard(filter) {
  const { nodes } = live.status;
  const groups = nodes.filter(({ kind }) => kind !== "node");
  if (!groups.length && nodes.length < 2) return null;
  const found = groups
    .filter(({ name, members }) => [name, ...members].some((each) => matches(each, filter.query)))
    .toSorted((a, b) => (b.kind === "subscription") - (a.kind === "subscription"))
    .map(({ name }) => name);
  const shown = filter.order === "name" ? sorted(found, "name") : found;
  return card(
    "Groups",
    button("New group", newGroup),
    shown.length
      ? h(
          "ul.rows",
          pager.slice(shown).map((name) => groupView(name, filter)),
        )
      : empty(groups.length ? "No group matches." : "A group picks one of several servers."),
    pager.view(shown.length),
  );
}
