// Moving a rule by mouse, touch or keys. The list shows where it would land, and one edit is made
// at the end, so traffic never follows the orders in between.

import { edit } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { debounced } from "../lib/resource.js";
import { number } from "../lib/words.js";
import { field, form, iconButton, input, submit } from "../parts/controls.js";
import { openDialog } from "../parts/dialog.js";
import { Task } from "../parts/task.js";
import { announce } from "../parts/toasts.js";

const DRAG_PIXELS = 6;
const EDGE_PIXELS = 90;
const SCROLL_PIXELS = 10;

export class RuleOrder {
  #move = null; // the listing in which it began, the rule, and the number that it would get
  #dragged = false;
  #queued = []; // keys pressed on another rule while a move was unsaved
  #saving = new Task();
  #settle = debounced(600, () => this.#dragged || this.#commit());

  constructor(resource, pager) {
    Object.assign(this, { resource, pager });
  }

  /** The rules as they would be numbered if the move ended now. */
  arranged(listing) {
    if (!this.#move) return listing.rules;
    const { rule, to } = this.#move;
    const rules = this.#move.listing.rules.filter((each) => each !== rule);
    rules.splice(to - 1, 0, rule);
    return rules.map((each, at) => ({ ...each, number: at + 1, moving: each === rule }));
  }

  /** `filtered`: its neighbours on the screen are not its neighbours in the list. */
  handle(rule, filtered) {
    return iconButton("grip", `Move rule ${rule.condition}`, () => this.#ask(rule), {
      kind: "icon handle",
      title: "Drag, use the arrow keys, or click to type a position",
      onpointerdown: (event) => filtered || this.#grab(rule, event),
      onkeydown: (event) => filtered || this.#step(rule, event),
    });
  }

  #aim(rule, to) {
    const listing = this.resource.value;
    this.#move ??= { listing, rule: listing.rules[rule.number - 1] };
    this.#move.to = Math.max(1, Math.min(to, this.#move.listing.rules.length));
    redraw();
  }

  #step(rule, event) {
    if (event.key === "Escape" && !this.#saving.busy) this.#move = null;
    const from = this.#move?.to ?? rule.number;
    const to = { ArrowUp: from - 1, ArrowDown: from + 1, Home: 1, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    if (this.#move && this.#move.rule.rule !== rule.rule) {
      this.#queued.push([rule.rule, event]);
      this.#commit();
      return;
    }
    this.#aim(rule, to);
    this.pager.reveal(this.#move.to - 1);
    announce(`Position ${this.#move.to}`);
    redraw(() => event.target.scrollIntoView({ block: "nearest" }));
    this.#settle();
  }

  #grab(rule, down) {
    if (down.button !== 0 || this.#move) return;
    const list = down.currentTarget.closest("ol");
    const listening = new AbortController();
    let y = down.clientY;
    down.currentTarget.focus();
    const follow = () => {
      if (listening.signal.aborted) return;
      requestAnimationFrame(follow);
      if (!this.#dragged && Math.abs(y - down.clientY) < DRAG_PIXELS) return;
      if (this.#dragged && !this.#move) return; // Escape was pressed
      this.#dragged = true;
      if (y < EDGE_PIXELS) scrollBy(0, -SCROLL_PIXELS);
      if (y > innerHeight - EDGE_PIXELS) scrollBy(0, SCROLL_PIXELS);
      const above = [...list.querySelectorAll(".rule:not(.off)")].filter((row) => {
        const { top, height } = row.getBoundingClientRect();
        return !row.contains(down.target) && top + height / 2 < y;
      });
      this.#aim(rule, this.pager.page * this.pager.size + above.length + 1);
    };
    const release = ({ type }) => {
      listening.abort();
      if (type === "pointercancel") this.#move = null;
      this.#commit();
      setTimeout(() => (this.#dragged = false)); // after the click that ends a drag
      redraw();
    };
    const { signal } = listening;
    addEventListener("pointermove", (event) => (y = event.clientY), { signal });
    addEventListener("pointerup", release, { signal });
    addEventListener("pointercancel", release, { signal });
    follow();
  }

  async #ask(rule) {
    if (this.#dragged) return;
    if (this.#move) return this.#commit();
    const listing = this.resource.value;
    const [state, max] = [{ to: String(rule.number) }, listing.rules.length];
    const box = { type: "number", min: 1, max, required: true, autofocus: true };
    const to = await openDialog("Move rule", (close) => [
      h("p", h("code", rule.condition)),
      form(
        ".fields",
        () => close(Number(state.to)),
        field(`New position, 1 to ${number(max)}`, input(state, "to", box)),
        submit("Move"),
      ),
    ]);
    if (!to) return;
    this.#move = { listing, rule: listing.rules[rule.number - 1], to };
    this.#commit();
  }

  async #commit() {
    if (!this.#move || this.#saving.busy) return;
    const { listing, rule, to } = this.#move;
    let saved = true;
    if (to !== rule.number) {
      saved = await this.#saving.runAloud(async () => {
        await edit(listing.revision, { op: "MoveRule", rule: String(rule.number), to });
        await this.resource.load();
        announce(`Moved ${rule.condition} to position ${to}`);
      });
    }
    const aimed = this.#move?.to ?? to;
    const queued = this.#queued.splice(0);
    this.#move = null;
    redraw();
    if (!saved) return;
    const rules = this.resource.value.rules;
    if (aimed !== to && rules[to - 1]?.rule === rule.rule) {
      this.#aim(rules[to - 1], aimed); // keys were pressed during the save
      this.#settle();
    }
    for (const [text, event] of queued) {
      const next = rules.find((each) => each.rule === text);
      if (next) this.#step(next, event);
    }
  }
}
