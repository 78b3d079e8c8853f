// The daemon's last known state, kept fresh by its event stream.

import { get, request } from "./api.js";
import { redraw } from "./dom.js";
import { recall, remember } from "./storage.js";

const SILENCE_MS = 4000; // a pulse is due every second
const RETRY_MS = 1000;
const SIGNED_OUT = ": signed out"; // the last line of a stream whose session has ended
const MAX_NOTICES = 100;
export const CHART_SECONDS = 120;

export const live = {
  link: "connecting", // or up, away, signed-out
  heard: null, // when the last pulse came
  status: null,
  apps: null,
  traffic: [],
  notices: [],
};

const listeners = { pulse: [], notice: [] };
let stream, retry;
let streamedNodes = []; // as of the last pulse, which the next one amends

export function on(event, listener) {
  listeners[event].push(listener);
}

export async function connect() {
  disconnect();
  if (!recall("token")) return setLink("signed-out");
  // A browser allows six connections to a host, so tabs that nobody sees give theirs up.
  if (document.hidden) return;
  const mine = (stream = new AbortController());
  const failure = await listen(mine).catch((error) => error);
  if (stream !== mine) return;
  disconnect();
  if (failure?.status === 401 || !recall("token")) return setLink("signed-out");
  setLink("away");
  retry = setTimeout(connect, RETRY_MS);
}

function disconnect() {
  clearTimeout(retry);
  stream?.abort();
  stream = undefined;
}

function setLink(link) {
  live.link = link;
  redraw();
}

async function listen(controller) {
  let watchdog;
  const expectMore = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => controller.abort(), SILENCE_MS);
  };
  try {
    expectMore();
    const response = await request("events?changes=true", { signal: controller.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    catchUpOnNotices();
    for (let unread = ""; ;) {
      const { done, value } = await reader.read();
      if (done) return;
      expectMore();
      const lines = (unread + value).split("\n");
      unread = lines.pop();
      for (const line of lines) if (line.startsWith("data:")) take(JSON.parse(line.slice(5)));
      // Forgetting the token also tells the hidden tabs, which have no stream.
      if (lines.includes(SIGNED_OUT)) return remember("token", null);
    }
  } finally {
    clearTimeout(watchdog);
  }
}

function take(event) {
  if (event.event === "notice") addNotice(event);
  if (event.event !== "pulse") return;
  if (event.only_changes) {
    const changed = new Map(event.status.nodes.map((node) => [node.name, node]));
    event.status.nodes = streamedNodes.map((node) =>
      changed.has(node.name) ? { ...changed.get(node.name), members: node.members } : node,
    );
  }
  streamedNodes = event.status.nodes;
  const newest = live.traffic.at(-1)?.time ?? 0;
  const traffic = [...live.traffic, ...event.traffic.filter((sample) => sample.time > newest)];
  live.traffic = traffic.filter((sample) => sample.time >= traffic.at(-1).time - CHART_SECONDS);
  Object.assign(live, { status: event.status, apps: event.apps, heard: Date.now() / 1000 });
  setLink("up");
  for (const listener of listeners.pulse) listener();
}

function addNotice(notice) {
  if (live.notices.some(({ id, time }) => id === notice.id && time === notice.time)) return;
  live.notices = [notice, ...live.notices].sort((a, b) => b.time - a.time).slice(0, MAX_NOTICES);
  for (const listener of listeners.notice) listener(notice);
  redraw();
}

function catchUpOnNotices() {
  // If this fails the stream fails too, and the next connection asks again.
  get("notices").then(
    (notices) => notices.forEach(addNotice),
    () => {},
  );
}

/** Shows the outcome of a write without waiting for the next pulse. */
export async function refreshStatus() {
  live.status = await get("status").catch(() => live.status);
  redraw();
}

document.addEventListener("visibilitychange", connect);
addEventListener("storage", ({ key }) => key === "turnout.token" && connect());
addEventListener("signedout", () => live.link === "up" && connect());
