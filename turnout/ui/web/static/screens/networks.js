import { edit, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { Resource } from "../lib/resource.js";
import { capitalised } from "../lib/words.js";
import {
  card,
  empty,
  field,
  form,
  iconButton,
  input,
  loaded,
  note,
  problem,
  submit,
} from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { attempt, report, Task } from "../parts/task.js";

const listing = new Resource(() => get("networks"), 3);
const draft = { name: "" };
const saving = new Task();

async function nameIt({ revision, gateway_mac, networks }) {
  const name = draft.name.trim();
  const replace = networks.some((each) => each.name === name);
  const text = "Its rules will hold on this network, and no longer on the old one.";
  if (replace && !(await confirmed(`Replace ${name}?`, text, "Replace"))) return;
  saving.run(async () => {
    report(await edit(revision, { op: "SetNetwork", name, gateway_mac, replace }));
    draft.name = "";
    await listing.load();
  });
}

async function forget(name, revision) {
  if (!(await confirmed(`Forget ${name}?`, "You can name it again when there.", "Forget"))) return;
  attempt(async () => {
    report(await edit(revision, { op: "RemoveNetwork", name }));
    await listing.load();
  });
}

/** One row for a link, which has a router for each IP version. */
function uplinkRow(link, uplinks) {
  const ways = uplinks.filter((each) => each.link === link);
  const router = ({ gateway, gateway_mac }) =>
    h("small", gateway ? `Router ${gateway} (${gateway_mac ?? "no MAC"})` : "No router");
  const title = ways[0].ssid ? `Wi-Fi ${ways[0].ssid}` : `Connected by ${link}`;
  return h("li.row", { key: link }, h("div.grow", h("strong", h("bdi", title)), ways.map(router)));
}

function uplinkRows(uplinks) {
  const links = new Set(uplinks.map(({ link }) => link));
  return [...links].map((link) => uplinkRow(link, uplinks));
}

function namedRow({ name, gateway_mac, ssid, here }, revision) {
  const where = here === null ? "Not sure" : here ? "You are here" : "Not here";
  const signs = [...gateway_mac.map((mac) => `router ${mac}`), ssid && `Wi-Fi ${ssid}`];
  return h(
    "li.row",
    { key: name },
    h(
      "div.grow",
      h("strong", h("bdi", name)),
      h("small", `${where}. Known by ${signs.filter(Boolean).join(", ")}`),
    ),
    iconButton("remove", `Forget ${name}`, () => forget(name, revision)),
  );
}

export function networksView() {
  return loaded(listing, (known) => [
    card(
      "This network",
      null,
      h("ul.rows", uplinkRows(known.uplinks)),
      known.naming_problem
        ? note("warning", capitalised(known.naming_problem))
        : form(
            ".fields",
            () => nameIt(known),
            field("Call it", input(draft, "name", { required: true, placeholder: "home" }), "wide"),
            submit("Name this network", saving.busy),
          ),
      problem(saving.error),
    ),
    card(
      "Named networks",
      null,
      h(
        "p.hint",
        "A rule with ",
        h("code", "network:home"),
        " holds only there. Someone who knows your router's MAC or Wi-Fi name can imitate them.",
      ),
      known.networks.length
        ? h(
            "ul.rows",
            known.networks.map((each) => namedRow(each, known.revision)),
          )
        : empty("No network has a name yet."),
    ),
  ]);
}
