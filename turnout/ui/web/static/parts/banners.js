// States in which traffic is not covered as the user may think. They show on every screen.

import { edit, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { endOf } from "../lib/nodes.js";
import { linkTo } from "../lib/route.js";
import { clock, until } from "../lib/words.js";
import { button } from "./controls.js";
import { glyph } from "./glyphs.js";
import { attempt, report } from "./task.js";

function banner(level, title, text, action) {
  return h(
    "div.banner",
    { key: title, class: level },
    glyph(level),
    h("p", h("strong", { role: level === "error" ? "alert" : "status" }, title), " ", text),
    action,
  );
}

const link = (label, detail) => h("a.button.quiet", { href: linkTo("settings", detail) }, label);
const act = (label, write, done) =>
  button(label, () => attempt(async () => report(await write(), done)), { kind: "quiet" });

/** `settingUp` leaves out what the first-run page is about to offer. */
export function bannersView(settingUp) {
  const { status } = live;
  if (live.link === "away") return h("div.banners", away());
  if (!status) return null;
  const node = status.nodes.find((each) => each.selected);
  return h("div.banners", [
    status.paused_until &&
      banner(
        "warning",
        "Paused.",
        `This computer's traffic goes direct, unprotected, for another ${until(status.paused_until)}.`,
        act("Resume", () => post("resume"), "Your rules apply again."),
      ),
    status.reverts_at &&
      banner(
        "warning",
        "A change is on trial.",
        `It is undone in ${until(status.reverts_at)} unless you keep it.`,
        act("Keep it", () => post("confirm"), "Kept."),
      ),
    node?.up === false &&
      banner(
        "error",
        "The VPN server is down.",
        "Traffic meant for it is refused, never sent direct.",
        link("Servers", "nodes"),
      ),
    node &&
      endOf(node.name) === "direct" &&
      banner(
        "warning",
        "No VPN is in use.",
        `The group ${node.name} is set to direct, so traffic meant for the VPN goes unprotected.`,
        link("Servers", "nodes"),
      ),
    !status.enabled &&
      banner(
        "warning",
        "Split tunnelling is off.",
        "Your apps and rules are ignored: all but your local network uses the VPN.",
        act("Turn on", () => edit(status.revision, { op: "SetEnabled", enabled: true })),
      ),
    !settingUp &&
      !node &&
      banner(
        "warning",
        "There is no VPN server yet.",
        "Traffic meant for the VPN is refused until you add one.",
        h("a.button.quiet", { href: linkTo("welcome") }, "Set up"),
      ),
    !settingUp &&
      !status.gateway &&
      banner(
        "info",
        "The gateway is off.",
        "Only programs set to use the proxy are covered.",
        link("Change", "protection"),
      ),
  ]);
}

function away() {
  const known = live.heard ? `This is the last known state, from ${clock(live.heard)}. ` : "";
  return banner("error", "Turnout is not answering.", [
    `${known}The page reconnects by itself. If it does not, you may be signed out: run `,
    h("code", "turnout web"),
    ".",
  ]);
}
