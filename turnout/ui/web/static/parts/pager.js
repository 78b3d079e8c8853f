// Shows a long list one page at a time, which keeps the document small.

import { h, redraw } from "../lib/dom.js";
import { number } from "../lib/words.js";
import { iconButton } from "./controls.js";

export class Pager {
  page = 0;

  constructor(noun, size = 50) {
    Object.assign(this, { noun, size });
  }

  slice(items) {
    this.page = Math.max(0, Math.min(this.page, Math.ceil(items.length / this.size) - 1));
    return items.slice(this.page * this.size, (this.page + 1) * this.size);
  }

  reveal(index) {
    this.page = Math.floor(index / this.size);
  }

  view(total) {
    if (total <= this.size) return null;
    const first = this.page * this.size;
    const last = Math.min(total, first + this.size);
    const turn = (by) => (event) => {
      const section = event.currentTarget.closest("section");
      this.page += by;
      redraw(() => section.getBoundingClientRect().top < 0 && section.scrollIntoView());
    };
    return h(
      "div.pager",
      { role: "group", "aria-label": `Pages of ${this.noun}` },
      iconButton("previous", "Previous page", turn(-1), { off: first === 0 }),
      h("span", `${number(first + 1)}–${number(last)} of ${number(total)}`),
      iconButton("next", "Next page", turn(1), { off: last === total }),
    );
  }
}
