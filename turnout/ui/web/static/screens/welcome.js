// The first run: from nothing to a working split.

import { focusSoon, h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { go } from "../lib/route.js";
import { appStatuses } from "../parts/app_statuses.js";
import { button, card, loaded, note, problem } from "../parts/controls.js";
import { glyph } from "../parts/glyphs.js";
import { Task } from "../parts/task.js";
import { catalog, draft } from "./app_draft.js";
import { appPicker, modeChoice } from "./app_picker.js";
import { mayDropTicks } from "./apps.js";
import { addNodeCard, nodesCard } from "./nodes.js";
import { encryptionCard, gatewayCard, killSwitchCard, proxyAddresses, setup } from "./protection.js";
import { systemProxyCard } from "./system_proxy.js";

const saving = new Task();
let step = 0;

const STEPS = [
  {
    name: "Server",
    lead: "Turnout sends some apps through your VPN and lets the rest go direct. First, add the VPN.",
    view: () => [live.status.nodes.length > 0 && nodesCard(), addNodeCard()],
    isDone: () => live.status.nodes.length > 0,
  },
  {
    name: "Apps",
    lead: "Choose which apps use the VPN. You can change this at any time.",
    view: () => loaded(catalog, (known) => [modeChoice(), appPicker(known)]),
  },
  {
    name: "Protect",
    lead: "The gateway covers every program. Without root, turn on the system proxy for your browser.",
    view: () =>
      setup.use()?.gateway_problem
        ? [systemProxyCard(), gatewayCard(), killSwitchCard(), encryptionCard()]
        : [gatewayCard(), killSwitchCard(), encryptionCard()],
  },
  {
    name: "Check",
    lead: "Open an app and use it. Within a few seconds it shows up here, with the route it took.",
    view: () => [
      live.apps.works && note("check", "It works: traffic is going through the VPN."),
      !live.status.gateway &&
        card(
          "Only programs set to use the proxy are covered",
          null,
          live.status.system_proxy === "on" &&
            h("p", "The system proxy is on, so most browsers are. Programs that ignore it are not."),
          proxyAddresses(),
        ),
      appStatuses(),
    ],
  },
];

async function turn(by) {
  if (by > 0 && draft.changes && !(await saving.run(draft.save))) return;
  if (step + by === STEPS.length) return go("dashboard");
  go("welcome", STEPS[step + by].name.toLowerCase());
  scrollTo(0, 0);
  focusSoon(".lead");
}

function progress() {
  const item = ({ name }, at) =>
    h(
      "li",
      { class: at < step && "done", "aria-current": at === step ? "step" : null },
      h("span.dot", at < step ? glyph("check") : at + 1),
      name,
    );
  return h("ol.steps", { "aria-label": "Steps" }, STEPS.map(item));
}

export const welcome = {
  title: "Welcome to Turnout",
  // The step is in the address, so that a reload keeps it.
  enter(detail) {
    step = Math.max(
      0,
      STEPS.findIndex(({ name }) => name.toLowerCase() === detail),
    );
  },
  mayLeave: mayDropTicks,
  view() {
    const { lead, view, isDone } = STEPS[step];
    const label = step === STEPS.length - 1 ? "Finish" : draft.changes ? "Save and go on" : "Next";
    return h(
      "div.stack.narrow",
      progress(),
      h("p.lead", { tabindex: -1 }, lead),
      h("div.stack", { key: "step " + step }, view()),
      h(
        "div.savebar.pending",
        problem(saving.error),
        step
          ? button("Back", () => turn(-1))
          : button("Skip setup", () => go("dashboard"), { kind: "quiet" }),
        button(label, () => turn(1), { kind: "primary", off: saving.busy || isDone?.() === false }),
      ),
    );
  },
};
