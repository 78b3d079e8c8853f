// The gateway, the kill switch, encryption and the pause.

import { edit, get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { capitalised, onTrial, until } from "../lib/words.js";
import {
  button,
  card,
  checkbox,
  choices,
  field,
  note,
  problem,
  select,
} from "../parts/controls.js";
import { confirmed, openDialog } from "../parts/dialog.js";
import { attempt, report, Task } from "../parts/task.js";

const TRIAL_SECONDS = 60;
const KILL_SWITCH = [
  ["off", "Off", "If Turnout stops or crashes, everything goes direct."],
  ["on", "On", "If Turnout crashes, traffic meant for the VPN is blocked. Best for most people."],
  [
    "lockdown",
    "Lockdown",
    "Nothing goes direct but your local network, even with Turnout stopped. Apps set to go direct are cut off.",
  ],
];
const NO_GATEWAY =
  "With the gateway off, a kill switch cuts off most programs that do not use the proxy.";
const UNSERVED = "Any device that uses this computer as its router may lose the internet.";
const PAUSES = [
  ["300", "5 minutes"],
  ["900", "15 minutes"],
  ["3600", "1 hour"],
];

export const setup = new Resource(() => get("setup"), 30);
const tasks = { gateway: new Task(), killSwitch: new Task(), encryption: new Task() };
let pauseSeconds = PAUSES[0][0];

// A switch that could cut the user off is undone by the daemon unless they say that all is well.
async function tryOut(task, title, change) {
  if (!(await task.run(() => post("trial", { switch: change, seconds: TRIAL_SECONDS })))) return;
  const answer = await openDialog(title, (close) => {
    if (!live.status.reverts_at) {
      return h("p", "The trial is over. Unless it was kept elsewhere, the change has been undone.");
    }
    return [
      h(
        "p",
        onTrial(live.status),
        live.status.on_trial.length > 1 && " Both are kept or undone together.",
      ),
      h("p", "Check that you can still open a website. If you do nothing, the change is undone."),
      h("p.hint", { role: "timer" }, `${until(live.status.reverts_at)} left`),
      h(
        "div.actions.end",
        button("Undo", () => close("undo")),
        button("Keep it", () => close("keep"), { kind: "primary", autofocus: true }),
      ),
    ];
  });
  if (answer === "keep") task.run(async () => report(await post("confirm"), "Kept."));
  if (answer === "undo") task.run(async () => report(await post("revert"), "Undone."));
}

async function loosen(task, title, consequence, change) {
  const { revision } = live.status;
  if (await confirmed(title, consequence, "Yes, change it")) {
    task.run(async () => report(await edit(revision, change)));
  }
}

async function setGateway(enabled) {
  const change = { op: "SetGateway", enabled };
  if (enabled) return tryOut(tasks.gateway, "Keep the gateway on?", change);
  const { revision, kill_switch: mode, kill_switch_is_set: staysOn } = live.status;
  const [title, others] = ["Turn the gateway off?", "programs that are not set to use the proxy"];
  const open = `${others} go direct, unprotected. ${UNSERVED}`;
  if (mode === "off") return loosen(tasks.gateway, title, capitalised(open), change);
  if (!staysOn) {
    return loosen(tasks.gateway, title, `The kill switch goes off with it. Then ${open}`, change);
  }
  const answer = await openDialog(title, (close) => [
    h("p", `The kill switch is on, so ${others} would lose the internet.`),
    h("p", "If you turn both off, they go direct, unprotected."),
    h("p.hint", UNSERVED),
    h(
      "div.actions.end",
      button("Cancel", () => close(), { autofocus: true }),
      button("Keep blocking", () => close("block")),
      button("Turn both off", () => close("open"), { kind: "danger" }),
    ),
  ]);
  if (answer === "block") return tryOut(tasks.gateway, "Keep the gateway off?", change);
  if (answer !== "open") return;
  const both = [{ op: "SetKillSwitch", mode: "off" }, change];
  tasks.gateway.run(async () => report(await edit(revision, ...both)));
}

async function setKillSwitch(mode) {
  const change = { op: "SetKillSwitch", mode };
  const { gateway, kill_switch: before } = live.status;
  const [, name, usual] = KILL_SWITCH.find(([each]) => each === mode);
  const meaning = gateway || mode === "off" ? usual : `${usual} ${NO_GATEWAY}`;
  if (mode === "off" || before === "lockdown") {
    return loosen(tasks.killSwitch, `Set the kill switch to ${name}?`, meaning, change);
  }
  if (mode === "lockdown" && !(await confirmed("Lock down?", meaning, "Lock down"))) return;
  const cutsOff = mode === "on" && !gateway;
  if (cutsOff && !(await confirmed("Turn the kill switch on?", NO_GATEWAY, "Turn it on"))) return;
  const title = mode === "on" ? "Keep the kill switch on?" : "Keep the lockdown?";
  return tryOut(tasks.killSwitch, title, change);
}

export function proxyAddresses() {
  const proxies = live.status.listeners.filter(({ kind }) => kind !== "dns");
  if (!proxies.length)
    return note("warning", "No proxy port is open either, so nothing is covered.");
  const row = ({ kind, address, port }) => [
    h("dt", { socks: "SOCKS5 proxy", http: "HTTP proxy", mixed: "SOCKS5 and HTTP proxy" }[kind]),
    h("dd", h("code", `${address.includes(":") ? `[${address}]` : address}:${port}`)),
  ];
  return [
    h("p.hint", "Without the gateway, enter one of these in each app's own network settings:"),
    h("dl.facts", proxies.map(row)),
  ];
}

export function toggle(label, checked, changed, disabled) {
  const props = { role: "switch", "aria-label": label, disabled };
  return h("label.switch", h("span", checked ? "On" : "Off"), checkbox(checked, changed, props));
}

export function gatewayCard() {
  const { gateway } = live.status;
  const obstacle = !gateway && setup.use()?.gateway_problem;
  return card(
    "Gateway",
    toggle("Gateway", gateway, setGateway, Boolean(obstacle)),
    h("p", "Covers every program on this computer, with nothing to set up in each."),
    obstacle && note("info", capitalised(obstacle)),
    problem(tasks.gateway.error),
    !gateway && proxyAddresses(),
  );
}

function presentEffect(gateway, mode) {
  if (mode === "off") {
    return note("info", `Now: the kill switch blocks nothing. ${gateway ? "" : NO_GATEWAY}`);
  }
  const now = !gateway
    ? "most programs that do not use the proxy have no internet. Turn the gateway on, or choose Off."
    : mode === "lockdown"
      ? "only the VPN and your local network are open. Choose On to let direct traffic out."
      : "traffic follows your rules. After a crash, your local network stays open and most of the internet is blocked. If you stop Turnout yourself, everything goes direct.";
  return [
    note(gateway ? "info" : "warning", `Now: ${now}`),
    h(
      "p.hint",
      "If you are cut off and this page is gone, start Turnout again, or run ",
      h("code", "sudo turnout down"),
      " to go online without the VPN.",
    ),
  ];
}

export function killSwitchCard() {
  const { gateway, kill_switch: mode } = live.status;
  const unavailable = mode === "off" && Boolean(setup.use()?.gateway_problem);
  return card(
    "Kill switch",
    null,
    choices("Kill switch", mode, KILL_SWITCH, setKillSwitch, { disabled: unavailable }),
    unavailable && note("info", "It needs the same rights as the gateway."),
    !unavailable && presentEffect(gateway, mode),
    problem(tasks.killSwitch.error),
  );
}

export function encryptionCard() {
  const known = setup.use();
  if (!known) return card("Encryption", null, problem(setup.error));
  const place =
    known.encryption_key === "service" ? "a file that only root can read" : "your system's keyring";
  const encrypt = async () => {
    const text = `The key is kept in ${place}. If it is lost, so are your settings, unless you have a backup.`;
    if (!(await confirmed("Encrypt your settings?", text, "Encrypt"))) return;
    tasks.encryption.run(async () => {
      report(await post("encrypt"));
      await setup.load();
    });
  };
  const obstacle = !known.encrypted && known.encryption_problem;
  return card(
    "Encryption",
    !known.encrypted &&
      button("Encrypt", encrypt, { off: Boolean(obstacle) || tasks.encryption.busy }),
    h("p", "Keeps your servers' passwords, your rules and your history unreadable on the disk."),
    known.encrypted && note("check", "Your settings are encrypted."),
    obstacle && note("info", capitalised(obstacle)),
    problem(tasks.encryption.error),
  );
}

async function pause() {
  const text =
    "Until the pause ends, every app on this computer goes direct and sites see your real address.";
  if (await confirmed("Pause protection?", text, "Pause")) {
    attempt(() => post("pause", { seconds: Number(pauseSeconds) }));
  }
}

export function pauseCard() {
  const ends = live.status.paused_until;
  return card(
    "Pause",
    null,
    h(
      "p",
      ends
        ? `Paused for another ${until(ends)}.`
        : "Lets all of this computer's traffic go direct for a while, then resumes by itself.",
    ),
    h(
      "div.fields",
      !ends &&
        field(
          "For",
          select(pauseSeconds, PAUSES, (seconds) => (pauseSeconds = seconds)),
        ),
      button(ends ? "Resume now" : "Pause", ends ? () => attempt(() => post("resume")) : pause),
    ),
  );
}

export function splittingCard() {
  const change = (enabled) => {
    const write = { op: "SetEnabled", enabled };
    attempt(async () => report(await edit(live.status.revision, write)));
  };
  return card(
    "Split tunnelling",
    toggle("Split tunnelling", live.status.enabled, change),
    h(
      "p",
      "When off, your apps and rules are ignored, and all but your local network uses the VPN.",
    ),
  );
}
