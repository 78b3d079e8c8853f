// The user's unsaved choices, laid over the daemon's list so that a refresh cannot lose them.

import { get, post } from "../lib/api.js";
import { Resource } from "../lib/resource.js";
import { stateOf } from "../lib/words.js";
import { report } from "../parts/task.js";

export const catalog = new Resource(() => get("apps"), 30);

const routes = new Map(); // by id: an action, or null for no rule
let chosenMode = null;

const tickAction = () => (draft.mode === "inclusive" ? "tunnel" : "direct");
const isTick = (action) => action !== null && stateOf(action) === stateOf(tickAction());

export const draft = {
  get mode() {
    return chosenMode ?? catalog.value.mode;
  },
  set mode(mode) {
    chosenMode = mode === catalog.value.mode ? null : mode;
  },
  get changes() {
    return routes.size + (chosenMode ? 1 : 0);
  },
  get changesMode() {
    return chosenMode !== null;
  },

  isChanged: (app) => routes.has(app.id),
  actionOf: (app) => (routes.has(app.id) ? routes.get(app.id) : app.action),
  routeOf: (app) =>
    (routes.has(app.id) ? routes.get(app.id) : app.route) ??
    (draft.mode === "inclusive" ? "direct" : "tunnel"),
  isTicked: (app) => isTick(draft.actionOf(app)),

  route(app, action) {
    if (action === app.action) routes.delete(app.id);
    else routes.set(app.id, action);
  },

  /** Ticking twice gives back what was saved, which may be a block or a named server. */
  tick(app, ticked) {
    if (ticked === isTick(app.action)) routes.delete(app.id);
    else routes.set(app.id, ticked ? tickAction() : null);
  },

  /** Leaves blocked apps blocked. */
  tickEach(apps, wanted) {
    for (const app of apps.filter(draft.followsBulk)) {
      if (wanted(app) !== draft.isTicked(app)) draft.tick(app, wanted(app));
    }
  },
  followsBulk: (app) => app.routable && draft.actionOf(app) !== "block",

  discard() {
    routes.clear();
    chosenMode = null;
  },

  async save() {
    const [sent, mode] = [new Map(routes), chosenMode];
    const installed = new Set(catalog.value.apps.map((app) => app.id));
    let applied;
    try {
      applied = await post("apps/routes", {
        routes: Object.fromEntries([...sent].filter(([id]) => installed.has(id))),
        mode,
        revision: catalog.value.revision,
      });
    } finally {
      await catalog.load();
    }
    // What was ticked while the save was under way is still unsaved.
    for (const [id, action] of sent) if (routes.get(id) === action) routes.delete(id);
    if (chosenMode === mode) chosenMode = null;
    const gone = [...sent.keys()].filter((id) => !installed.has(id));
    const skipped = gone.length ? ` Left out, since they are gone: ${gone.join(", ")}.` : "";
    report(applied, `Saved. Your choices apply now.${skipped}`);
  },
};

addEventListener("beforeunload", (event) => draft.changes && event.preventDefault());
