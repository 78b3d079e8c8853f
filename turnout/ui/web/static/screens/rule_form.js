// Adding a rule. The daemon checks it as it is typed, so the grammar exists only there.

import { edit, post } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { debounced } from "../lib/resource.js";
import { actionChoices, capitalised } from "../lib/words.js";
import { field, form, input, note, problem, select, submit } from "../parts/controls.js";
import { report, Task } from "../parts/task.js";

const PLACES = [
  ["last", "Last"],
  ["first", "First"],
];

const EXAMPLES = ["geosite:netflix", "protocol:bittorrent", "asn:64496", "source-port:5000-5100"];

export class RuleForm {
  text = "";
  via = "tunnel";
  place = "last";
  #check = null;
  #asked = 0;
  #adding = new Task();
  #checkSoon = debounced(200, () => this.#checkNow());

  constructor(id, added) {
    Object.assign(this, { id, added });
  }

  set(change) {
    Object.assign(this, change);
    this.#asked++;
    this.#adding.error = null;
    this.#checkSoon();
  }

  get #namesAction() {
    return /->|→/.test(this.text.replace(/"[^"]*"/g, ""));
  }

  get #draft() {
    const before = this.place === "first" ? 1 : null;
    return { rule: this.text.trim(), via: this.#namesAction ? null : this.via, before };
  }

  async #checkNow() {
    const mine = this.#asked;
    const unchecked = (error) => ({ summary: [], warnings: [`not checked: ${error.message}`] });
    const check = this.text.trim() ? await post("rules/check", this.#draft).catch(unchecked) : null;
    if (mine === this.#asked) this.#check = check;
    redraw();
  }

  #add() {
    const sent = this.text;
    this.#adding.run(async () => {
      report(await edit(live.status.revision, { op: "AddRule", ...this.#draft }));
      if (this.text === sent) this.set({ text: "" });
      this.#check = null;
      await this.added(this.place);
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
      submit("Add rule", this.#adding.busy),
      h("div.full", { id: this.id, role: "status" }, this.#verdict()),
      h("div.full", problem(this.#adding.error)),
    );
  }
}
