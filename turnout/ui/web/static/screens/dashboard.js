import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { NO_VPN, titleOf } from "../lib/nodes.js";
import { linkTo } from "../lib/route.js";
import { capitalised, latency, number } from "../lib/words.js";
import { appStatuses } from "../parts/app_statuses.js";
import { chart } from "../parts/chart.js";
import { card, note } from "../parts/controls.js";
import { glyph } from "../parts/glyphs.js";

const KILL_SWITCH = {
  off: ["Off", "A crash sends all direct"],
  on: ["On", "No leak after a crash"],
  lockdown: ["Lockdown", "Nothing goes direct"],
};

function tile(href, label, value, detail, level) {
  return h(
    "a.tile",
    { href },
    h("span.label", label),
    h("strong", level && h("span", { class: level }, glyph(level)), h("bdi", value)),
    h("small", detail),
  );
}

function serverTile({ nodes }) {
  const href = linkTo("settings", "nodes");
  const node = nodes.find((each) => each.selected);
  if (!node) return tile(href, "VPN server", "None", "Add one to start", "warning");
  const [title, noVpn] = [titleOf(node.name), NO_VPN.get(node.health)];
  if (noVpn) return tile(href, "VPN server", title, noVpn, "warning");
  if (node.health === "down") {
    return tile(href, "VPN server", title, `Down: ${node.problem}`, "error");
  }
  const member = node.member ? `, using ${titleOf(node.member)}` : "";
  if (node.health !== "up") return tile(href, "VPN server", title, `No answer yet${member}`);
  const detail = node.latency_ms === null ? "Working" : `Latency ${latency(node.latency_ms)}`;
  return tile(href, "VPN server", title, detail + member, "check");
}

function tiles(status) {
  const protection = linkTo("settings", "protection");
  const guarded = status.kill_switch !== "off";
  const { covered, covered_detail: detail } = status.state;
  return h(
    "div.tiles",
    serverTile(status),
    tile(
      protection,
      "Kill switch",
      ...KILL_SWITCH[status.kill_switch],
      guarded ? "check" : "warning",
    ),
    tile(linkTo("apps"), "Uses the VPN", covered, detail),
    tile(
      linkTo("flows"),
      "Connections so far",
      number(status.flows.total),
      `${number(status.flows.refused)} refused`,
    ),
  );
}

export const dashboard = {
  title: "Dashboard",
  view() {
    const { warnings } = live.status;
    const { concerns, level, headline, detail } = live.status.state;
    return [
      // Concerns have their banners.
      !concerns.length && note(level === "ok" ? "check" : level, `${headline}. ${detail}`),
      tiles(live.status),
      card("Traffic", null, chart(live.traffic)),
      appStatuses(),
      live.apps.notes.map((text) => note("info", capitalised(text))),
      warnings.length > 0 &&
        card("Needs a look", null, [
          warnings.slice(0, 20).map((text) => note("warning", capitalised(text))),
          warnings.length > 20 &&
            h("p.hint", h("code", "turnout status --all"), " lists them all."),
        ]),
    ];
  },
};
