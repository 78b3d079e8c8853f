// Something read from the daemon, and read again when it may have changed.

import { redraw } from "./dom.js";
import { live } from "./live.js";

const REST_FACTOR = 5; // a slow answer is asked for less often, to spare the daemon

export class Resource {
  value = null;
  error = null;
  #read;
  #everyMs;
  #due = 0;
  #seen;
  #latest = 0;
  #pending = 0;
  #loading;

  constructor(read, everySeconds = Infinity) {
    this.#read = read;
    this.#everyMs = everySeconds * 1000;
  }

  /** For views: the last value, while a newer one is fetched if it is due. */
  use() {
    const stale = this.#seen !== configuration() || performance.now() >= this.#due;
    if (stale && !this.#pending && live.link === "up") this.load();
    return this.value;
  }

  /** Resolves once `value` is at least as new as this call. */
  async load(read = this.#read) {
    let awaited = (this.#loading = this.#fetch(read));
    for (await awaited; awaited !== this.#loading; await awaited) awaited = this.#loading;
  }

  async #fetch(read) {
    const [mine, began] = [++this.#latest, performance.now()];
    this.#seen = configuration();
    this.#pending++;
    const outcome = await read().then(
      (value) => ({ value, error: null }),
      (error) => ({ error }),
    );
    this.#pending--;
    redraw();
    if (mine !== this.#latest) return;
    Object.assign(this, outcome);
    const now = performance.now();
    this.#due = now + Math.max(this.error ? 3000 : this.#everyMs, REST_FACTOR * (now - began));
  }
}

function configuration() {
  return `${live.status?.started} ${live.status?.revision}`;
}

export function debounced(milliseconds, call) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      call();
      redraw();
    }, milliseconds);
  };
}
