// Figures and routes in plain words.

const NUMBER = new Intl.NumberFormat("en");

export const number = (value) => NUMBER.format(value);

export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function bytes(value) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= 1000;
  return `${unit && value < 9.95 ? value.toFixed(1) : Math.round(value)} ${units[unit]}`;
}

export const rate = (value) => `${bytes(value)}/s`;
export const latency = (ms) => (ms < 1 ? "under 1 ms" : `${number(Math.round(ms))} ms`);

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 90) return `${whole} s`;
  if (whole < 5400) return `${Math.round(whole / 60)} min`;
  return whole < 129_600
    ? `${Math.round(whole / 3600)} h`
    : count(Math.round(whole / 86_400), "day");
}

export const until = (time) => duration(time - Date.now() / 1000);
export const since = (time) => duration(Date.now() / 1000 - time);
export const ago = (time) => (Date.now() / 1000 - time < 5 ? "just now" : `${since(time)} ago`);
export const clock = (time) => new Date(time * 1000).toLocaleTimeString();

/** Leaves a site's name or a path at the start as it is. */
export function capitalised(text) {
  return text.replace(/^[a-z](?=[a-z]*([ ,]|: |$))/, (letter) => letter.toUpperCase());
}

/** An action is direct, block, tunnel, or the name of a node. */
export function stateOf(action) {
  return action === "direct" ? "direct" : action === "block" ? "blocked" : "vpn";
}

export function actionName(action) {
  if (action === "direct") return "Direct";
  if (action === "block") return "Blocked";
  return action === "tunnel" ? "VPN" : `VPN: ${action}`;
}

export function actionChoices(actions) {
  const usual = [
    ["tunnel", "Use the VPN"],
    ["direct", "Go direct"],
    ["block", "Block"],
  ];
  const nodes = actions.filter((action) => !usual.some(([known]) => known === action));
  return [...usual, ...nodes.map((node) => [node, `Use ${node}`])];
}

/** What decided a flow or an explanation. */
export function decider({ rule, rule_text: text, reason, overruled }) {
  if (overruled) return overruled === "paused" ? "Turnout is paused" : "Lockdown";
  if (rule) return text ? `Rule ${rule}: ${text}` : `Rule ${rule}`;
  const reasons = {
    rule: "A rule that has since changed",
    private: "Local network",
    exec: "Started with turnout exec",
    portal: "Wi-Fi sign-in browser",
  };
  return reasons[reason] ?? "No rule matched";
}

export function onTrial({ on_trial: switches }) {
  const one = ({ op, enabled, mode }) =>
    op === "SetGateway"
      ? `the gateway ${enabled ? "on" : "off"}`
      : `the kill switch ${mode === "lockdown" ? "in lockdown" : mode}`;
  return `You are trying ${switches.map(one).join(" and ")}.`;
}

export const CATEGORIES = {
  browser: "Browsers",
  messaging: "Messaging",
  email: "Email",
  office: "Office",
  development: "Development",
  media: "Music and video",
  graphics: "Graphics",
  game: "Games",
  "file-sharing": "File sharing",
  network: "Network tools",
  system: "System",
  other: "Other",
};
