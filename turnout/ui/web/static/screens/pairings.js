// The phones and other LAN devices that may use this app: pairing one, and signing one out.

import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { connect } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { remember } from "../lib/storage.js";
import { ago, capitalised, until } from "../lib/words.js";
import { button, card, empty, loaded, note } from "../parts/controls.js";
import { confirmed, openDialog } from "../parts/dialog.js";
import { attempt } from "../parts/task.js";

export const isPairedDevice = location.protocol === "https:";

const pairings = new Resource(() => get("web/pairings"), 2);

const fingerprintView = (fingerprint) =>
  h("p.hint", "SHA-256 fingerprint: ", h("code.literal", fingerprint));

async function pair() {
  const known = new Set(pairings.value.devices.map(({ id }) => id));
  let link;
  if (!(await attempt(async () => (link = await post("web/pair"))))) return;
  openDialog("Pair a phone", (close) => {
    const added = pairings.use().devices.find(({ id }) => !known.has(id));
    const done = h("div.actions.end", button("Done", close));
    if (added) return [note("check", `Paired: ${added.name} at ${added.address}.`), done];
    if (link.expires < Date.now() / 1000) {
      return [note("warning", "This code is too old. Close it and make another."), done];
    }
    return [
      h("p", `Scan this, or open the link, on one device within ${until(link.expires)}.`),
      h("img.qr-code", { src: link.qr_code, alt: "QR code of the link" }),
      h("p", h("code.literal", link.url)),
      h("p", "Its browser warns of the certificate. Go on if it shows this fingerprint."),
      fingerprintView(link.fingerprint),
      done,
    ];
  });
}

async function revoke({ id, name, address, is_caller: isThis }) {
  const title = isThis ? "Sign this device out?" : `Sign ${name} at ${address} out?`;
  if (!(await confirmed(title, "It has to be paired again to use Turnout.", "Sign out"))) return;
  await attempt(async () => {
    await post("web/revoke", { id });
    if (!isThis) return pairings.load();
    remember("token", null);
    connect();
  });
}

export async function unpairThisDevice() {
  let all;
  if (await attempt(async () => (all = await get("web/pairings")))) {
    await revoke(all.devices.find((device) => device.is_caller));
  }
}

function deviceRow(device) {
  const { id, name, address } = device;
  return h(
    "li.row",
    { key: id },
    h(
      "div.grow",
      h("strong", device.is_caller ? `${name} (this device)` : name),
      h("small", `${address} · paired ${ago(device.paired)} · seen ${ago(device.last_seen)}`),
    ),
    button("Sign out", () => revoke(device), { "aria-label": `Sign out ${name} at ${address}` }),
  );
}

export function pairingsView() {
  return loaded(pairings, ({ devices, urls, fingerprint, problem }) =>
    card(
      "Paired phones",
      !problem && button("Pair a phone", pair, { kind: "primary" }),
      h("p", "A paired phone, tablet or computer on your network can do all that this page does."),
      problem && note("info", `${capitalised(problem)}.`),
      devices.length ? h("ul.rows", devices.map(deviceRow)) : empty("None is paired."),
      !problem && [
        h("p.hint", "They open ", h("code.literal", urls[0])),
        fingerprintView(fingerprint),
      ],
    ),
  );
}
