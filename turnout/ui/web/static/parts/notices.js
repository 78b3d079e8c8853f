// What the daemon wants the user to know, each with a link to where it can be put right.

import { h } from "../lib/dom.js";
import { live, on } from "../lib/live.js";
import { plainly } from "../lib/plain.js";
import { linkTo } from "../lib/route.js";
import { recall, remember } from "../lib/storage.js";
import { ago } from "../lib/words.js";
import { button, empty } from "./controls.js";
import { openDialog } from "./dialog.js";
import { glyph } from "./glyphs.js";
import { toast } from "./toasts.js";

const opened = Date.now() / 1000;

function linkOf({ setting, subject }) {
  if (setting === "apps") return { href: linkTo("apps", subject), label: "Open apps" };
  const label = setting === "nodes" ? "Open servers" : "Open protection";
  return { href: linkTo("settings", setting), label };
}

on("notice", (notice) => {
  if (notice.time < opened) return;
  const { kind, subject } = notice;
  // News of a server replaces the older news of it.
  const topic = kind.startsWith("node_") ? `server ${subject}` : undefined;
  const isDown = () => live.status.nodes.some(({ name, up }) => name === subject && !up);
  // The toast would only cover the banner that says the same.
  const hasBanner = () => live.status.state.concerns.some((each) => each.kind === kind);
  const holds = kind === "node_down" ? () => isDown() && !hasBanner() : undefined;
  toast(notice.level, notice.message, linkOf(notice), { topic, holds });
});

export function noticesButton() {
  const read = Number(recall("notices-read"));
  const unread = live.notices.filter((notice) => notice.time > read).length;
  return button(unread > 0 && h("span.count", unread), showNotices, {
    kind: "icon",
    icon: "bell",
    title: "Notices",
    "aria-label": unread ? `Notices, ${unread} new` : "Notices",
  });
}

async function showNotices() {
  const row = (notice, close) => {
    const { href, label } = linkOf(notice);
    return h(
      "li.row.notice",
      { key: `${notice.id} ${notice.time}`, class: notice.level },
      glyph(notice.level),
      h(
        "div.grow",
        h("p", plainly(notice.message)),
        h(
          "div.bulk",
          h("small", ago(notice.time)),
          h("a.button.quiet", { href, onclick: () => close() }, label),
        ),
      ),
    );
  };
  await openDialog("Notices", (close) =>
    live.notices.length
      ? h(
          "ul.rows",
          live.notices.map((notice) => row(notice, close)),
        )
      : empty(
          "Nothing to report. You will hear here if a server goes down or an app changes route.",
        ),
  );
  if (live.notices.length) remember("notices-read", live.notices[0].time);
}
