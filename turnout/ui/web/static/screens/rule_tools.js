// Switching one rule off and on, editing it where it stands, and removing it.

import { edit } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { actionChoices, actionName } from "../lib/words.js";
import {
  badge,
  checkbox,
  field,
  form,
  iconButton,
  input,
  problem,
  select,
  submit,
} from "../parts/controls.js";
import { confirmed, openDialog } from "../parts/dialog.js";
import { report, Task } from "../parts/task.js";

const isOff = (rule) => rule.after !== undefined;
const labelOf = (rule) => `${isOff(rule) ? "off" : ""}${rule.number}`;

export class RuleTools {
  #saving = new Task();

  constructor(listing) {
    this.listing = listing;
  }

  view(rule) {
    const off = rule.moving !== undefined;
    const switched = (enabled) =>
      this.#saving.runAloud(() => this.#save(rule, "SwitchRule", { enabled }));
    return h(
      "div.tools",
      h(
        "label.use",
        { title: isOff(rule) ? "Switch this rule on" : "Switch this rule off" },
        checkbox(!isOff(rule), (enabled) => off || switched(enabled), {
          "aria-label": `Use rule ${rule.condition}`,
        }),
      ),
      iconButton("edit", `Edit rule ${rule.condition}`, () => this.#edit(rule), { off }),
      iconButton("remove", `Remove rule ${rule.condition}`, () => this.#remove(rule), { off }),
    );
  }

  /** The rows of `shown`, a page of `all`, with each of the rules `off` where it stands among them. */
  rows(all, shown, off, row) {
    const rows = [];
    const above = all[all.indexOf(shown[0]) - 1]?.number ?? 0;
    const waiting = off.filter((each) => each.after >= above);
    for (const rule of shown) {
      while (waiting[0]?.after < rule.number) rows.push(this.#offRow(waiting.shift()));
      rows.push(row(rule));
    }
    if (shown.at(-1) === all.at(-1)) rows.push(...waiting.map((each) => this.#offRow(each)));
    return rows;
  }

  #offRow(rule) {
    const { rules, off } = this.listing.value;
    const twins = [...rules, ...off].filter((each) => each.condition === rule.condition);
    // With the key that it had while on, it keeps the focus.
    const key = twins.length > 1 ? labelOf(rule) : `${rule.until} ${rule.condition}`;
    return h(
      "li.row.rule.off",
      { key },
      h("span.no-handle"),
      h("span.place"),
      h("div.what", h("code", rule.condition)),
      h(
        "div.outcome",
        h("small.hits", `If on: ${actionName(rule.action)}`),
        badge("inactive", "Off"),
      ),
      this.view(rule),
    );
  }

  /** Its number is looked up late: the list may have changed under a dialog. */
  async #save(rule, op, fields) {
    const { rules, off, revision } = this.listing.value;
    const alike = (isOff(rule) ? off : rules).filter(
      (each) => each.rule === rule.rule && each.until === rule.until,
    );
    const now = alike.find((each) => each.number === rule.number) ?? alike[0];
    if (!now) throw new Error("That rule was changed or removed somewhere else.");
    report(await edit(revision, { op, rule: labelOf(now), ...fields }));
    await this.listing.load();
  }

  async #remove(rule) {
    const title = isOff(rule) ? "Remove this rule?" : `Remove rule ${rule.number}?`;
    if (await confirmed(title, h("code", rule.rule), "Remove")) {
      await new Task().runAloud(() => this.#save(rule, "RemoveRule"));
    }
  }

  #edit(rule) {
    const [state, task] = [{ text: rule.condition, via: rule.action }, new Task()];
    const routes = actionChoices([...new Set([...this.listing.value.actions, rule.action])]);
    const save = async (close) => {
      const via = state.via === rule.action ? null : state.via;
      if (await task.run(() => this.#save(rule, "EditRule", { to: state.text, via }))) close();
    };
    openDialog("Edit rule", (close) =>
      form(
        ".stack",
        () => save(close),
        field("What it matches", input(state, "text", { required: true, autofocus: true })),
        field(
          "Route",
          select(state.via, routes, (via) => (state.via = via)),
        ),
        problem(task.error),
        h("div.actions.end", submit("Save", task.busy)),
      ),
    );
  }
}
