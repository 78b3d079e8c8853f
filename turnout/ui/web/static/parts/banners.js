// States in which traffic is not covered as the user may think. They show on every screen.

import { edit, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { linkTo } from "../lib/route.js";
import { clock, onTrial, until } from "../lib/words.js";
import { button, withCode } from "./controls.js";
import { glyph } from "./glyphs.js";
import { attempt, report } from "./task.js";

function banner(level, title, text, action) {
  return h(
    "div.banner",
    { key: title, class: level },
    glyph(level),
    h(
      "p",
      h("strong", { role: level === "error" ? "alert" : "status" }, title),
      " ",
      withCode(text),
    ),
    action,
  );
}

const link = (label, detail) => h("a.button.quiet", { href: linkTo("settings", detail) }, label);
const act = (label, write, done) =>
  button(label, () => attempt(async () => report(await write(), done)), { kind: "quiet" });

function concernBanner({ kind, level, headline, detail }) {
  const actions = {
    paused: act("Resume", () => post("resume"), "Your rules apply again."),
    no_node: h("a.button.quiet", { href: linkTo("welcome") }, "Set up"),
    node_down: link("Servers", "nodes"),
    no_vpn: link("Servers", "nodes"),
  };
  const left = kind === "paused" ? ` ${until(live.status.paused_until)} left.` : "";
  return banner(
    level,
    `${headline}.`,
    detail + left,
    actions[kind] ?? link("Change", "protection"),
  );
}

/** `settingUp` leaves out what the first-run page is about to offer. */
export function bannersView(settingUp) {
  const { status } = live;
  if (live.link === "away") return h("div.banners", away());
  if (!status) return null;
  const offered = settingUp ? ["no_node", "proxy_only"] : [];
  const concerns = status.state.concerns.filter(({ kind }) => !offered.includes(kind));
  return h("div.banners", [
    concerns.map(concernBanner),
    status.reverts_at &&
      banner(
        "warning",
        "A change is on trial.",
        `${onTrial(status)} It is undone in ${until(status.reverts_at)} unless you keep it.`,
        h(
          "div.actions",
          act("Undo", () => post("revert"), "Undone."),
          act("Keep it", () => post("confirm"), "Kept."),
        ),
      ),
    !status.enabled &&
      banner(
        "warning",
        "Split tunnelling is off.",
        "Your apps and rules are ignored: all but your local network uses the VPN.",
        act("Turn on", () => edit(status.revision, { op: "SetEnabled", enabled: true })),
      ),
  ]);
}

// The page cannot tell a crash from a stop, so it says what each leaves behind.
function whileAway({ gateway, kill_switch: mode }) {
  const back = "Start Turnout again, or run `sudo turnout down` to go online without the VPN.";
  if (mode === "lockdown") return `Lockdown blocks all but your local network. ${back}`;
  if (mode === "on") {
    return `If it crashed, most of the internet is blocked. If it was stopped, everything goes direct. ${back}`;
  }
  return gateway
    ? "If it is not running, everything goes direct, unprotected, until you start it again."
    : "If it is not running, programs that use the proxy are offline until you start it again. The rest go direct.";
}

function away() {
  const known = live.heard ? `This is the last known state, from ${clock(live.heard)}. ` : "";
  const text =
    `${known}${live.status ? whileAway(live.status) : ""} The page reconnects by itself. ` +
    "If it does not, you may be signed out: run `turnout web`.";
  return banner("error", "Turnout is not answering.", text);
}
