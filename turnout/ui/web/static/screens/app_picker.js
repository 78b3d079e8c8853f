// The searchable list of applications, with a tick for each.

import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { debounced } from "../lib/resource.js";
import { finder } from "../lib/search.js";
import { ago, capitalised, CATEGORIES, count, number } from "../lib/words.js";
import { appIcon } from "../parts/app_icon.js";
import {
  button,
  card,
  checkbox,
  choices,
  empty,
  iconButton,
  note,
  routeBadge,
  search,
  segments,
  select,
} from "../parts/controls.js";
import { Pager } from "../parts/pager.js";
import { attempt, Task } from "../parts/task.js";
import { toast } from "../parts/toasts.js";
import { catalog, draft } from "./app_draft.js";

const RECENT_SECONDS = 14 * 86_400;
const ORDER = Object.keys(CATEGORIES);
const VIEWS = {
  all: ["All", () => true],
  ticked: ["Ticked", (app) => draft.isTicked(app) || draft.isChanged(app)],
  recent: ["Recent", (app) => app.running || app.last_used > Date.now() / 1000 - RECENT_SECONDS],
  favourites: ["Favourites", (app) => app.favourite],
};

const filter = { typed: "", text: "", category: "", view: "all" };
const pager = new Pager("apps");
const rescan = new Task();
const collator = new Intl.Collator(undefined, { numeric: true });
const sortedLists = new WeakMap();

function narrow(change) {
  Object.assign(filter, change);
  pager.page = 0;
}

const applySearch = debounced(200, () => narrow({ text: filter.typed.trim() }));

export function findApp(text) {
  narrow({ typed: text, text, category: "", view: "all" });
}

function matching(apps) {
  if (!sortedLists.has(apps)) {
    const rank = (app) => ORDER.indexOf(app.category);
    sortedLists.set(
      apps,
      apps.toSorted((a, b) => rank(a) - rank(b) || collator.compare(a.name, b.name)),
    );
  }
  const finds = finder(filter.text);
  const found = sortedLists
    .get(apps)
    .filter((app) => !filter.category || app.category === filter.category)
    .filter((app) => finds(app.name, app.id))
    .filter(VIEWS[filter.view][1]);
  if (filter.view !== "recent") return found;
  return found.sort((a, b) => b.running - a.running || b.last_used - a.last_used);
}

export function modeChoice() {
  const modes = [
    ["inclusive", "Only ticked apps use the VPN", "Include mode: the rest go direct."],
    ["exclusive", "Ticked apps skip the VPN", "Exclude mode: the rest use the VPN."],
  ];
  return choices("What a tick means", draft.mode, modes, (mode) => (draft.mode = mode));
}

function toggleFavourite(app) {
  const favourite = !app.favourite;
  attempt(async () => {
    await post("apps/favourite", { id: app.id, favourite });
    app.favourite = favourite;
  });
}

function appRow(app) {
  const used = app.running ? "Running" : app.last_used && `Used ${ago(app.last_used)}`;
  const remark = app.routable ? app.note : "Opens inside another app: tick that one instead";
  return h(
    "li.row.app",
    { key: `app ${app.id}`, class: draft.isChanged(app) && "unsaved" },
    h(
      "label",
      checkbox(draft.isTicked(app), (ticked) => draft.tick(app, ticked), {
        disabled: !app.routable,
        "aria-label": app.name,
      }),
      appIcon(app),
      h(
        "span.grow",
        h("bdi", { title: app.id }, app.name),
        remark ? h("small.remark", capitalised(remark)) : used && h("small", used),
      ),
      app.routable && routeBadge(draft.routeOf(app), live.status.state.outcomes),
    ),
    iconButton("star", `Favourite: ${app.name}`, () => toggleFavourite(app), {
      "aria-pressed": app.favourite,
    }),
  );
}

function categoryRow(category, found) {
  const apps = found.filter((app) => app.category === category && draft.followsBulk(app));
  const ticked = apps.filter(draft.isTicked).length;
  const name = CATEGORIES[category] ?? category;
  return h(
    "li.row.group",
    { key: `category ${category}` },
    h(
      "label",
      checkbox(ticked > 0 && ticked === apps.length, (all) => draft.tickEach(apps, () => all), {
        indeterminate: ticked > 0 && ticked < apps.length,
        disabled: !apps.length,
        "aria-label": `Whole category: ${name}`,
      }),
      h("strong", name),
      h("small", `${number(ticked)} of ${number(apps.length)}`),
    ),
  );
}

function rows(found) {
  return pager.slice(found).flatMap((app, at, page) => {
    const heads = filter.view !== "recent" && app.category !== page[at - 1]?.category;
    return heads ? [categoryRow(app.category, found), appRow(app)] : [appRow(app)];
  });
}

function lookAgain() {
  rescan.runAloud(async () => {
    const { apps } = await post("apps/refresh");
    await catalog.load();
    toast("check", `Found ${count(apps.length, "app")}.`);
  });
}

export function appPicker({ apps, warnings }) {
  const found = matching(apps);
  const present = new Set(apps.map((app) => app.category));
  const categories = Object.entries(CATEGORIES).filter(([category]) => present.has(category));
  const views = Object.entries(VIEWS).map(([view, [label]]) => [view, label]);
  const bulk = (label, wanted) =>
    button(label, () => draft.tickEach(found, wanted), { kind: "quiet", off: !found.length });
  return card(
    draft.mode === "inclusive" ? "Apps that use the VPN" : "Apps that skip the VPN",
    iconButton("refresh", "Look for new apps", lookAgain, { off: rescan.busy }),
    h("p.hint", "Printers and the rest of your local network stay direct."),
    h(
      "div.toolbar",
      search(filter, "typed", "Search apps", applySearch),
      select(
        filter.category,
        [["", "Any category"], ...categories],
        (category) => narrow({ category }),
        { "aria-label": "Category" },
      ),
      segments("Show", filter.view, views, (view) => narrow({ view })),
    ),
    h(
      "div.bulk",
      h(
        "span.hint",
        { role: "status" },
        `${count(found.length, "app")}, ${number(found.filter(draft.isTicked).length)} ticked`,
      ),
      h(
        "div.actions",
        bulk("Tick all", () => true),
        bulk("Tick none", () => false),
        bulk("Invert", (app) => !draft.isTicked(app)),
      ),
    ),
    found.length
      ? h("ul.rows", rows(found))
      : empty(apps.length ? "No app matches." : "No apps were found. Start one, then look again."),
    pager.view(found.length),
    warnings.length > 0 &&
      h(
        "details",
        h("summary", `${count(warnings.length, "warning")} from the search for apps`),
        warnings.slice(0, 50).map((text) => note("warning", text)),
      ),
  );
}
