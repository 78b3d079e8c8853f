// The LAN's devices. One tap opens a device, and a second routes, blocks or schedules it.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { finder } from "../lib/search.js";
import { bytes, count, until } from "../lib/words.js";
import {
  badge,
  button,
  card,
  empty,
  field,
  form,
  input,
  loaded,
  note,
  problem,
  search,
  segments,
  select,
  submit,
} from "../parts/controls.js";
import { openDialog } from "../parts/dialog.js";
import { glyph } from "../parts/glyphs.js";
import { report, Task } from "../parts/task.js";

const SEARCH_FROM = 8;
const BADGES = { down: "blocked", uncovered: "inactive" };
const ROUTES = [
  ["", "By the rules"],
  ["tunnel", "VPN"],
  ["direct", "Direct"],
];
const DAYS = [
  ["", "Every day"],
  ["mon-fri", "Monday to Friday"],
  ["mon-thu,sun", "Sunday to Thursday"],
  ["sat,sun", "Saturday and Sunday"],
];

const listing = new Resource(() => get("devices"), 2);
const filter = { words: "" };

const routeOf = ({ state, route }) => badge(BADGES[state] ?? state, route);
const maker = (device) => (device.is_random_mac ? "Randomised MAC" : device.vendor);

function scheduleText({ hours, days }) {
  const when = DAYS.find(([value]) => value === (days ?? ""))?.[1] ?? days;
  return `${when}, blocked ${hours?.replaceAll("-", " to ") ?? "all day"}`;
}

function deviceRow(device) {
  const address = device.addresses.find((each) => each !== device.name && !/^fe80:/.test(each));
  const facts = [!device.is_present && "Away", maker(device), address, bytes(device.bytes)];
  return h(
    "li.row",
    { key: device.id },
    h(
      "button.opener.device",
      { type: "button", "aria-haspopup": "dialog", onclick: () => open(device) },
      h(
        "span.grow",
        h("strong", h("bdi", device.name)),
        h("small", facts.filter(Boolean).join(" · ")),
        device.schedule && h("small", scheduleText(device.schedule)),
      ),
      routeOf(device),
      glyph("next"),
    ),
  );
}

function factsView(device) {
  const traffic =
    `${bytes(device.tunnel_bytes)} by VPN, ${bytes(device.direct_bytes)} direct, ` +
    `${count(device.open_flows, "connection")} open`;
  const facts = [
    ["Traffic", traffic],
    ["Addresses", device.addresses.length > 0 && device.addresses.map((each) => h("div", each))],
    ["MAC", device.mac],
    ["Made by", device.vendor],
  ];
  return [
    h(
      "dl.facts",
      facts.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]),
    ),
    device.is_random_mac &&
      note(
        "info",
        "This MAC is randomised. If the device picks a new one, it appears as a new device " +
          "without these settings. Its Wi-Fi settings can keep the address fixed.",
      ),
  ];
}

function open(first) {
  const saving = new Task();
  const [, from = "22:00", to = "07:00"] = first.schedule?.hours?.match(/^(.{5})-(.{5})/) ?? [];
  const entry = {
    name: first.is_named ? first.name : "",
    from,
    to: to === "24:00" ? "00:00" : to,
    days: first.schedule?.days ?? "",
  };
  const days = DAYS.some(([value]) => value === entry.days)
    ? DAYS
    : [...DAYS, [entry.days, entry.days]];

  openDialog(first.name, (close) => {
    const device = listing.use()?.devices.find(({ id }) => id === first.id) ?? first;
    const off = saving.busy;
    // No revision: each edit says all that it wants, so it cannot undo a change made elsewhere.
    const save = async (change, done) => {
      const worked = await saving.run(async () => {
        const applied = await post("edit", { edits: [change] });
        await listing.load();
        const isPlain = done && !applied.summary.some((line) => / now passes | once /.test(line));
        const after = listing.value?.devices.find(({ id }) => id === device.id);
        const now = after ? ` Right now: ${after.route}.` : "";
        report(applied, isPlain ? `${device.name} ${done}.${now}` : undefined);
      });
      if (worked) close();
    };
    const steer = (op, fields, done) => save({ op, device: device.id, ...fields }, done);
    const route = (via) => steer("RouteDevice", { via: via || null }, "has its new route");
    const block = (seconds) => steer("BlockDevice", { seconds }, "is blocked");
    const schedule = () =>
      steer(
        "ScheduleDevice",
        { hours: `${entry.from}-${entry.to}`, days: entry.days || null },
        "has its schedule",
      );
    const rename = () => {
      const [name, replaces] = [entry.name.trim(), device.is_named ? device.id : null];
      save({ op: "SetDevice", name, ids: device.ids, replaces }, `is now called ${name}`);
    };
    const servers = live.status.nodes.map(({ name, title }) => [name, title ?? name]);
    const server = servers.some(([name]) => name === device.via) ? device.via : "";

    return [
      h("div.device-now", routeOf(device), h("small", device.detail)),
      problem(saving.error),
      h(
        "div.actions",
        device.blocked
          ? [
              button("Unblock", () => steer("BlockDevice", { blocked: false }, "has its block lifted"), {
                kind: "primary",
                off,
              }),
              device.blocked_until && h("small", `The block ends in ${until(device.blocked_until)}.`),
            ]
          : [
              button("Block", () => block(null), { kind: "danger", icon: "blocked", off }),
              button("Block for an hour", () => block(3600), { off }),
            ],
      ),
      h("h3.device-part", device.blocked ? "Route, once it is unblocked" : "Route"),
      segments("Route", device.via ?? "", ROUTES, route),
      (servers.length > 1 || server) &&
        field("Or one server", select(server, [["", "None"], ...servers], route)),
      h("h3.device-part", "Schedule"),
      device.schedule && h("p", `${scheduleText(device.schedule)}.`),
      form(
        ".fields.schedule",
        schedule,
        field("Block from", input(entry, "from", { type: "time", required: true })),
        field("Until", input(entry, "to", { type: "time", required: true })),
        field(
          "Starts on",
          select(entry.days, days, (chosen) => (entry.days = chosen)),
        ),
        submit("Set schedule", off),
        device.schedule &&
          button("Remove schedule", () => steer("ScheduleDevice", {}, "has no schedule"), { off }),
      ),
      form(
        ".fields",
        rename,
        field("Name", input(entry, "name", { required: true, maxlength: 64, placeholder: "Tablet" })),
        submit("Save name", off),
        device.is_named &&
          button("Forget name", () => save({ op: "RemoveDevice", name: device.id }), { off }),
      ),
      factsView(device),
    ];
  });
}

function matches({ name, vendor, mac, route, addresses }) {
  return finder(filter.words)([name, vendor, mac, route, ...addresses].join(" "));
}

function listView({ devices: all, notes }) {
  const canSearch = all.length >= SEARCH_FROM;
  const shown = canSearch ? all.filter(matches) : all;
  return [
    notes.map((text) => note("info", text)),
    canSearch && search(filter, "words", "Search devices"),
    shown.length
      ? h("ul.rows", shown.map(deviceRow))
      : empty(all.length ? "No device matches." : "No device has been seen yet."),
  ];
}

export const devices = {
  title: "Devices",
  enter: () => listing.value && listing.load(),
  view: () => card("Your network", null, loaded(listing, listView)),
};
