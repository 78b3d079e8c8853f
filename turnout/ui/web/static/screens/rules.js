import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { Resource } from "../lib/resource.js";
import { finder } from "../lib/search.js";
import { capitalised, count, until, actionName } from "../lib/words.js";
import {
  button,
  card,
  empty,
  loaded,
  note,
  routeBadge,
  search,
} from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { Pager } from "../parts/pager.js";
import { attempt, report } from "../parts/task.js";
import { explainCard } from "./explain.js";
import { RuleForm } from "./rule_form.js";
import { RuleOrder } from "./rule_order.js";
import { RuleTools } from "./rule_tools.js";

const EXAMPLES = [
  ["example.com", "a site, and all under it"],
  ["keyword:ads", "any name with this in it"],
  ["192.0.2.7", "one address"],
  ["10.8.0.0/16", "addresses that start 10.8"],
  ["app:firefox", "an app"],
  ["list:ads", "a list from Settings"],
  ["port:22 tcp", "both must hold"],
  ["not private", "not your local network"],
  ["time:22:00-07:00 day:fri", "Friday night, until Saturday morning"],
  ["from:tablet", "a device named in Devices"],
  ["network:home", "on a network named in Settings"],
];
const IN_FORCE = {
  yes: "Applies now",
  no: "Does not apply now",
  unknown: "The network is not identified, so the safer route applies",
};

const listing = new Resource(() => get("rules"), 1.5);
const pager = new Pager("rules");
const order = new RuleOrder(listing, pager);
const tools = new RuleTools(listing);
const filter = { text: "" };
const adder = new RuleForm("new-rule-check", async (text) => {
  await listing.load();
  filter.text = "";
  const index = listing.value.rules.findIndex(({ rule }) => rule === text);
  pager.reveal(Math.max(0, index));
});

function write(call) {
  attempt(async () => {
    report(await call());
    await listing.load();
  });
}

async function changeDefault({ mode, revision }) {
  const toVpn = mode === "inclusive";
  const title = toVpn ? "Send everything else through the VPN?" : "Send everything else direct?";
  if (await confirmed(title, "Your rules and apps keep their routes.", "Change")) {
    write(() =>
      post("apps/routes", { routes: {}, mode: toVpn ? "exclusive" : "inclusive", revision }),
    );
  }
}

const hits = (value) => h("small.hits", count(value, "hit"));

function ruleRow(rule) {
  return h(
    "li.row.rule",
    { key: `${rule.until} ${rule.condition}`, class: rule.moving && "moving" },
    order.handle(rule, Boolean(filter.text)),
    h("span.place", rule.number),
    h(
      "div.what",
      h("code", rule.condition),
      / not private\b/.test(rule.condition) && h("small", "Except on your local network"),
      rule.in_force && h("small", IN_FORCE[rule.in_force]),
      rule.until && h("small", `Ends in ${until(rule.until)}`),
    ),
    h("div.outcome", hits(rule.hits), routeBadge(rule.action)),
    tools.view(rule),
    rule.warnings.map((text) => note("warning", capitalised(text))),
  );
}

function lastResorts(known) {
  return h(
    "ul.rows.last-resorts",
    h("li.row", h("span.grow", "Then your local network"), routeBadge("direct")),
    h(
      "li.row",
      h("span.grow", "Everything else"),
      hits(known.default_hits),
      routeBadge(known.default),
      button("Change", () => changeDefault(known), {
        kind: "quiet",
        "aria-label": "Change the route of everything else",
      }),
    ),
  );
}

function listCard(known) {
  const text = filter.text.trim();
  const finds = finder(text);
  const rules = order.arranged(known).filter((rule) => finds(rule.rule, actionName(rule.action)));
  const off = known.off.filter((rule) => finds(rule.rule, actionName(rule.action), "off"));
  return card(
    known.profile === "default" ? "Your rules" : `Rules of ${known.profile}`,
    search(filter, "text", "Filter rules", () => (pager.page = 0)),
    h("p.hint", "The first rule that matches decides. Drag a handle, or use the arrow keys on it."),
    rules.length || off.length
      ? h(
          "ol.rows",
          { "aria-label": "Rules in order" },
          tools.rows(rules, pager.slice(rules), off, ruleRow),
        )
      : empty(text ? "No rule matches." : "No rules yet. Add one above, or tick some apps."),
    pager.view(rules.length),
    lastResorts(known),
  );
}

function examplesCard() {
  const example = ([text, meaning]) => [h("dt", h("code", text)), h("dd", meaning)];
  return card("What a rule can say", null, h("dl.facts", EXAMPLES.map(example)));
}

export const rules = {
  title: "Rules",
  view: () =>
    loaded(listing, (known) =>
      h(
        "div.split",
        h("div.stack", card("Add a rule", null, adder.view(known.actions)), listCard(known)),
        h("div.stack", explainCard(), examplesCard()),
      ),
    ),
};
