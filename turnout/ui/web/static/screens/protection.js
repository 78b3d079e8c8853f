// The gateway, the kill switch, encryption and the pause.

import { edit, get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { capitalised, until } from "../lib/words.js";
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
const PAUSES = [
  ["300", "5 minutes"],
  ["900", "15 minutes"],
  ["3600", "1 hour"],
];

export const setup = new Resource(() => get("setup"), 30);
const tasks = { gateway: new Task(), killSwitch: new Task(), encryption: new Task() };
let pauseSeconds = PAUSES[0][0];

// A switch that could cut the user off is undone by the daemon unless they say that all is well.
async function tryOut(task, title, change, undo) {
  if (!(await task.run(() => post("trial", { switch: change, seconds: TRIAL_SECONDS })))) return;
  const answer = await openDialog(title, (close) => {
    if (!live.status.reverts_at) {
      return h("p", "The trial is over. Unless it was kept elsewhere, the change has been undone.");
    }
    return [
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
  if (answer === "undo") task.run(async () => report(await edit(null, undo), "Undone."));
}

async function loosen(task, title, consequence, change) {
  const { revision } = live.status;
  if (await confirmed(title, consequence, "Yes, change it")) {
    task.run(async () => report(await edit(revision, change)));
  }
}

function setGateway(enabled) {
  const to = (state) => ({ op: "SetGateway", enabled: state });
  if (enabled) return tryOut(tasks.gateway, "Keep the gateway on?", to(true), to(false));
  const consequence =
    "Programs that are not set to use the proxy will no longer follow your rules.";
  return loosen(tasks.gateway, "Turn the gateway off?", consequence, to(false));
}

async function setKillSwitch(mode) {
  const to = (state) => ({ op: "SetKillSwitch", mode: state });
  const before = live.status.kill_switch;
  const [, name, meaning] = KILL_SWITCH.find(([each]) => each === mode);
  if (mode === "off" || before === "lockdown") {
    return loosen(tasks.killSwitch, `Set the kill switch to ${name}?`, meaning, to(mode));
  }
  if (mode === "lockdown" && !(await confirmed("Lock down?", meaning, "Lock down"))) return;
  const title = mode === "on" ? "Keep the kill switch on?" : "Keep the lockdown?";
  return tryOut(tasks.killSwitch, title, to(mode), to(before));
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

function toggle(label, checked, changed, disabled) {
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

export function killSwitchCard() {
  const { gateway, kill_switch: mode } = live.status;
  const unavailable = mode === "off" && Boolean(setup.use()?.gateway_problem);
  return card(
    "Kill switch",
    null,
    choices("Kill switch", mode, KILL_SWITCH, setKillSwitch, { disabled: unavailable }),
    unavailable && note("info", "It needs the same rights as the gateway."),
    !gateway &&
      !unavailable &&
      note(
        mode === "off" ? "info" : "warning",
        "With the gateway off, a kill switch cuts off most programs that do not use the proxy.",
      ),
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
        : "Lets everything go direct for a while, then resumes by itself.",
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
