import { edit, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { capitalised, CATEGORIES, count } from "../lib/words.js";
import { button, card, empty, loaded, problem, routeBadge } from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { attempt, report, Task } from "../parts/task.js";
import { announce } from "../parts/toasts.js";
import { catalog, draft } from "./app_draft.js";
import { appPicker, findApp, modeChoice } from "./app_picker.js";

const MAX_SUGGESTIONS = 5;
const suggestions = new Resource(() => get("suggestions"), 60);
const saving = new Task();

function presetsCard({ apps, presets }) {
  const row = ([name, categories]) => {
    const use = () => {
      draft.mode = "inclusive";
      draft.tickEach(apps, (app) => categories.includes(app.category));
      announce(`Ticked the apps of the ${name} preset. Save to apply it.`);
    };
    const names = categories.map((category) => CATEGORIES[category] ?? category);
    return h(
      "li.row",
      { key: name },
      h("div.grow", h("strong", capitalised(name)), h("small", names.join(", "))),
      button("Use", use, { "aria-label": `Use the ${name} preset` }),
    );
  };
  return card(
    "Presets",
    null,
    h("p.hint", "Each sends these kinds of app through the VPN, and the rest direct."),
    h("ul.rows", Object.entries(presets).map(row)),
  );
}

function suggestionsCard({ apps }) {
  const row = ({ rule, action, why, app_id: id }) => {
    const app = apps.find((each) => each.id === id);
    const taken = app && draft.actionOf(app) === action;
    const addRule = async () =>
      report(await edit(live.status.revision, { op: "AddRule", rule, via: action, lift: true }));
    const name = app?.name ?? rule;
    const verb = taken ? "Chosen" : app ? "Use" : "Add";
    return h(
      "li.row",
      { key: rule },
      h(
        "div.grow",
        h("strong", h("bdi", name)),
        " ",
        routeBadge(action),
        h("small", capitalised(why)),
      ),
      button(verb, () => (app ? draft.route(app, action) : attempt(addRule)), {
        off: taken,
        "aria-label": `${verb}: suggestion for ${name}`,
      }),
    );
  };
  return card(
    "Suggestions",
    null,
    loaded(suggestions, (all) =>
      all.length
        ? h("ul.rows", all.slice(0, MAX_SUGGESTIONS).map(row))
        : empty("None yet. They come from the apps and sites that you use."),
    ),
  );
}

async function reset() {
  const text = "Every app loses its own choice, blocks included. Nothing changes until you save.";
  if (!(await confirmed("Reset all apps?", text, "Reset"))) return;
  for (const app of catalog.value.apps) draft.route(app, null);
  announce("All apps were reset. Save to apply it.");
}

function saveBar() {
  const rest = draft.mode === "inclusive" ? "go direct" : "use the VPN";
  const unsaved = count(draft.changes, "unsaved change");
  const summary = draft.changesMode ? `${unsaved}. Unticked apps will ${rest}.` : unsaved;
  const off = saving.busy || !draft.changes;
  const cancel = () => {
    draft.discard();
    saving.error = null;
  };
  return h(
    "div.savebar",
    { class: draft.changes > 0 && "pending" },
    problem(saving.error),
    h("p", { role: "status" }, draft.changes ? summary : "Everything is saved"),
    h(
      "div.actions",
      button("Reset", reset, { kind: "quiet", off: saving.busy }),
      button("Cancel", cancel, { off }),
      button("Save", () => saving.run(draft.save), { kind: "primary", off }),
    ),
  );
}

export async function mayDropTicks() {
  if (!draft.changes) return true;
  const text = `You have ${count(draft.changes, "unsaved change")} to your apps.`;
  if (!(await confirmed("Leave without saving?", text, "Discard changes"))) return false;
  draft.discard();
  saving.error = null;
  return true;
}

export const apps = {
  title: "Apps",
  enter: (id) => id && findApp(id),
  mayLeave: mayDropTicks,
  view: () =>
    loaded(catalog, (known) => [
      modeChoice(),
      h(
        "div.split",
        h("div.stack", appPicker(known), saveBar()),
        h("div.stack", presetsCard(known), suggestionsCard(known)),
      ),
    ]),
};
