// The lasting totals of traffic, through the VPN and direct.

import { edit, get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { finder } from "../lib/search.js";
import { bytes } from "../lib/words.js";
import { button, card, empty, loaded, note, search, segments, select } from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { Pager } from "../parts/pager.js";
import { attempt } from "../parts/task.js";

const REFRESH_SECONDS = 5;
const KINDS = [
  ["device", "Devices"],
  ["app", "Apps"],
  ["site", "Sites"],
  ["node", "Servers"],
];
const SPANS = [
  ["24h", "24 hours"],
  ["7d", "7 days"],
  ["30d", "30 days"],
  ["", "All time"],
];
const PLAIN_NAMES = {
  "device local": "This machine",
  "node direct": "No server (direct)",
  "app (unknown)": "Other devices and unknown apps",
};
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

const choice = { by: "device", since: "7d", text: "" };
const pager = new Pager("totals");
let report = source();

// A new one for each choice, so that no figures are shown under another choice's heading.
function source() {
  const { by, since } = choice;
  return new Resource(() => get("usage/totals", since ? { by, since } : { by }), REFRESH_SECONDS);
}

function choose(change) {
  Object.assign(choice, change);
  pager.page = 0;
  report = source();
}

function nameOf({ key, name }) {
  return key === "(other)" ? "Smaller ones together" : (PLAIN_NAMES[`${choice.by} ${key}`] ?? name);
}

function record(enabled) {
  attempt(async () => {
    await edit(live.status.revision, { op: "SetHistory", enabled });
    await report.load();
  });
}

async function wipe() {
  const text = "These totals and the counts behind suggested rules are deleted for good.";
  if (!(await confirmed("Delete the history?", text, "Delete it"))) return;
  attempt(async () => {
    await post("usage/wipe");
    await report.load();
  });
}

function figures({ tunnelled, direct }) {
  return h(
    "small.figures",
    h("span.tunnelled", `VPN ${bytes(tunnelled)}`),
    h("span.straight", `Direct ${bytes(direct)}`),
  );
}

function totalRow(row, most) {
  const [tunnelled, direct] = [row.tunnelled, row.direct].map((part) => (100 * part) / most);
  return h(
    "li.usage",
    { key: row.key },
    h("bdi", nameOf(row)),
    h("strong", bytes(row.bytes)),
    h(
      "svg",
      { viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": "true" },
      h("rect.tunnelled", { width: tunnelled, height: 1 }),
      h("rect.straight", { x: tunnelled, width: direct, height: 1 }),
    ),
    figures(row),
  );
}

function list({ rows, total, since }) {
  if (!rows.length) return empty("No traffic has been counted for this time.");
  const wanted = choice.text.trim();
  const finds = finder(wanted);
  const found = rows.filter((row) => finds(nameOf(row)));
  return [
    h(
      "div.usage.in-all",
      h("span", `In all, since ${MOMENT.format(since * 1000)}`),
      h("strong", bytes(total.bytes)),
      figures(total),
    ),
    found.length
      ? h(
          "ul.rows",
          pager.slice(found).map((row) => totalRow(row, rows[0].bytes)),
        )
      : empty("Nothing matches."),
    pager.view(found.length),
  ];
}

function totals(value) {
  const isCounting = value.is_counting;
  return [
    !isCounting && note("warning", "The history is off, so new traffic is not counted."),
    value.notes.map((text) => note("warning", text)),
    list(value),
    h(
      "div.bulk",
      h("span.hint", "Kept only on the machine that runs Turnout."),
      h(
        "div.actions",
        button(isCounting ? "Stop counting" : "Start counting", () => record(!isCounting), {
          kind: "quiet",
        }),
        button("Delete history", wipe, { kind: "quiet" }),
      ),
    ),
  ];
}

export const usage = {
  title: "Usage",
  enter: () => choose({}),
  view: () =>
    card(
      "Data used",
      null,
      h(
        "div.toolbar",
        segments("Totals by", choice.by, KINDS, (by) => choose({ by, text: "" })),
        select(choice.since, SPANS, (since) => choose({ since }), { "aria-label": "Time" }),
        search(choice, "text", "Search", () => (pager.page = 0)),
      ),
      loaded(report, totals),
    ),
};
