import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { connect, live } from "../lib/live.js";
import { linkTo } from "../lib/route.js";
import { remember } from "../lib/storage.js";
import { button } from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { attempt } from "../parts/task.js";
import { listsView } from "./lists.js";
import { networksView } from "./networks.js";
import { addNodeCard, nodesCard } from "./nodes.js";
import { isPairedDevice, pairingsView, unpairThisDevice } from "./pairings.js";
import { profilesView } from "./profiles.js";
import {
  encryptionCard,
  gatewayCard,
  killSwitchCard,
  pauseCard,
  splittingCard,
} from "./protection.js";
import { systemProxyCard } from "./system_proxy.js";

const SECTIONS = {
  nodes: ["Servers", () => [nodesCard(), addNodeCard()]],
  protection: [
    "Protection",
    () => [
      gatewayCard(),
      systemProxyCard(),
      killSwitchCard(),
      pauseCard(),
      splittingCard(),
      encryptionCard(),
    ],
  ],
  lists: ["Lists", listsView],
  networks: ["Networks", networksView],
  profiles: ["Profiles", profilesView],
  phones: ["Phones", pairingsView],
};

async function signOut() {
  if (isPairedDevice) return unpairThisDevice();
  const text = [
    "Every browser and paired phone is signed out. Turnout keeps running, and ",
    h("code", "turnout web"),
    " signs you in again.",
  ];
  if (!(await confirmed("Sign out?", text, "Sign out"))) return;
  attempt(async () => {
    await post("web/sign-out");
    remember("token", null);
    connect();
  });
}

export const settings = {
  title: "Settings",
  view(detail) {
    const shown = Object.hasOwn(SECTIONS, detail) ? detail : "nodes";
    const tab = ([section, [label]]) =>
      h(
        "a.button",
        { href: linkTo("settings", section), "aria-current": section === shown ? "page" : null },
        label,
      );
    return h(
      "div.stack.narrow",
      h("nav.segments", { "aria-label": "Settings" }, Object.entries(SECTIONS).map(tab)),
      h("div.stack", { key: shown }, SECTIONS[shown][1]()),
      h(
        "div.bulk",
        h("span.hint", `Turnout ${live.status.version}`),
        h(
          "div.actions",
          h("a.button.quiet", { href: linkTo("welcome") }, "Guided setup"),
          button("Sign out", signOut, { kind: "quiet" }),
        ),
      ),
    );
  },
};
