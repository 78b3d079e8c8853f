// Runs what the user asked for, one at a time, and keeps the reason if it fails.

import { ApiError } from "../lib/api.js";
import { redraw } from "../lib/dom.js";
import { live, refreshStatus } from "../lib/live.js";
import { topicOf } from "../lib/plain.js";
import { capitalised, count } from "../lib/words.js";
import { dismissFailures, toast } from "./toasts.js";

const STALE =
  "The settings were changed somewhere else, so this was not saved. The page now shows them, " +
  "and what you entered is kept: check it and try again.";

const HAS_BANNER = /`turnout (resume|confirm)`$/; // a pause, or a trial

let warnedBefore = []; // the warnings as they were when the latest task began

export class Task {
  busy = false;
  error = null;

  /** Whether it worked. The view shows `error`. */
  async run(work) {
    if (this.busy) return false;
    Object.assign(this, { busy: true, error: null });
    dismissFailures();
    warnedBefore = live.status?.warnings ?? [];
    redraw();
    try {
      if (live.link !== "up")
        throw new ApiError("Turnout is not answering, so nothing was changed.");
      await work();
    } catch (error) {
      this.error = new Error(error.status === 409 ? STALE : capitalised(error.message));
    }
    if (live.link === "up") await refreshStatus();
    this.busy = false;
    redraw();
    return !this.error;
  }

  /** For a control with no room for an error beside it. */
  async runAloud(work) {
    if (this.busy) return false;
    const worked = await this.run(work);
    if (!worked) toast("error", this.error.message);
    return worked;
  }
}

export const attempt = (work) => new Task().runAloud(work);

function warnOfNew(warnings) {
  const known = new Set(warnedBefore.map(topicOf));
  const fresh = warnings.filter((each) => !known.has(topicOf(each)) && !HAS_BANNER.test(each));
  if (!fresh.length) return;
  const topic = topicOf(fresh[0]);
  const more =
    fresh.length > 1 ? `\nThe dashboard has ${count(fresh.length - 1, "more warning")}.` : "";
  const holds = () => live.status.warnings.some((each) => topicOf(each) === topic);
  toast("warning", capitalised(fresh[0]) + more, null, { topic, holds });
}

/** Tells what a write did: in the daemon's words, unless `text` is given. */
export function report(applied, text) {
  const lines = text ? [text] : applied.summary.slice(0, 3).map(capitalised);
  if (applied.ended_flows) {
    lines.push(`Closed ${count(applied.ended_flows, "connection")} that had the old route.`);
  }
  warnOfNew(applied.warnings);
  toast("check", lines.join("\n") || "Saved.");
}
