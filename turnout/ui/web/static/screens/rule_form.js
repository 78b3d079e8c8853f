// Adding a rule. The daemon checks it as it is typed, so the grammar exists only there.

import { edit, post } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { debounced } from "../lib/resource.js";
import { actionChoices, capitalised } from "../lib/words.js";
import { field, form, input, note, problem, select, submit } from "../parts/controls.js";
import { report, Task } from "../parts/task.js";

const PLACES = [
  ["auto", "Automatic"],
  ["first", "First"],
  ["last", "Last"],
];

const EXAMPLES = ["geosite:netflix", "protocol:bittorrent", "asn:64496", "source-port:5000-5100"];

export class RuleForm {
  text = "";
  via = "tunnel";
  place = "auto";
  #check = null;
  #checkedAt = null; // the revision that the page knew when it last asked
  #agreed = null; // the rule that the user was told this one would replace
  #asked = 0;
  #adding = new Task();
  #checkSoon = debounced(200, () => this.#checkNow());

  constructor(id, added) {
    Object.assign(this, { id, added });
  }

  set(change) {
    Object.assign(this, change);
    this.#asked++;
    this.#agreed = null;
    this.#adding.error = null;
    this.#checkSoon();
  }

  get #namesAction() {
    return /->|→/.test(this.text.replace(/"[^"]*"/g, ""));
  }

  get #draft() {
    const before = this.place === "first" ? 1 : null;
    const via = this.#namesAction ? null : this.via;
    return { rule: this.text.trim(), via, before, typed: true, lift: this.place === "auto" };
  }

  /** A check that the user did not prompt may go unread, so it counts as no agreement. */
  async #checkNow(prompted = true) {
    const mine = this.#asked;
    this.#checkedAt = live.status.revision;
    const unchecked = (error) => ({ summary: [], warnings: [`not checked: ${error.message}`] });
    const check = this.text.trim() ? await post("rules/check", this.#draft).catch(unchecked) : null;
    if (mine !== this.#asked) return;
    this.#check = check;
    if (prompted) this.#agreed = check?.replaces;
    redraw();
  }

  #add() {
    const [sent, draft, agreed] = [this.text, this.#draft, this.#agreed];
    const save = async () => {
      const check = await post("rules/check", draft);
      if (check.error) throw new Error(check.error);
      if (check.replaces && check.replaces !== agreed) {
        this.#agreed = check.replaces;
        this.#check = check;
        throw new Error(
          `There is already a rule “${check.replaces}”. Press “Change rule” to replace it.`,
        );
      }
      report(await edit(check.revision, { op: "AddRule", ...draft }));
      return check.rule;
    };
    this.#adding.run(async () => {
      const rule = await save().catch((error) => {
        if (error.status !== 409) throw error;
        return save();
      });
      this.#check = null;
      await this.added(rule);
      if (this.text === sent) this.set({ text: "" });
    });
  }

  #verdict() {
    const check = this.#check;
    if (this.#adding.error) return null;
    if (!check) {
      const examples = EXAMPLES.map((text, at) => [at > 0 && ", ", h("code", text)]);
      return h(
        "p.hint",
        "A site such as example.com also covers www.example.com. Or try ",
        examples,
        ".",
      );
    }
    if (check.error) return note("error", capitalised(check.error));
    return [
      check.summary.map((text) => note("check", text)),
      check.warnings.map((text) => note("warning", capitalised(text))),
    ];
  }

  view(actions) {
    if (this.#check && this.#checkedAt !== live.status.revision) this.#checkNow(false);
    return form(
      ".fields",
      () => this.#add(),
      field(
        "Site, address or condition",
        input(this, "text", {
          placeholder: "example.com",
          required: true,
          "aria-invalid": Boolean(this.#check?.error),
          "aria-describedby": this.id,
          changed: () => this.set({}),
        }),
        "wide",
      ),
      field(
        "Route",
        select(this.via, actionChoices(actions), (via) => this.set({ via }), {
          disabled: this.#namesAction,
        }),
      ),
      field(
        "Position",
        select(this.place, PLACES, (place) => this.set({ place })),
      ),
      submit(this.#check?.replaces ? "Change rule" : "Add rule", this.#adding.busy),
      h("div.full", { id: this.id, role: "status" }, this.#verdict()),
      h("div.full", problem(this.#adding.error)),
    );
  }
}
