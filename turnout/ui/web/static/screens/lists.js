import { edit, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { fetchSources } from "../lib/downloads.js";
import { base64Of, stemOf } from "../lib/files.js";
import { live } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { actionChoices, ago, count, number } from "../lib/words.js";
import {
  button,
  card,
  empty,
  field,
  fileButton,
  form,
  iconButton,
  input,
  loaded,
  note,
  problem,
  select,
  submit,
} from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { attempt, report, Task } from "../parts/task.js";
import { toast } from "../parts/toasts.js";

const GEODATA = ["geosite", "geoip", "asn"];
const lists = new Resource(() => post("lists"), 15);
const entry = { name: "", url: "", file: null, via: "" };
const adding = new Task();
const updating = new Task();

function add() {
  adding.run(async () => {
    const { file, via } = entry;
    const name = entry.name.trim();
    const source = file ? { contents: await base64Of(file) } : { url: entry.url.trim() };
    const rules = via ? [{ op: "AddRule", rule: `list:${name}`, via }] : [];
    const applied = await edit(live.status.revision, { op: "AddList", name, ...source }, ...rules);
    report(
      applied,
      via
        ? `Added ${name}, and a rule for it.`
        : `Added ${name}. Use it in a rule as list:${name}.`,
    );
    Object.assign(entry, { name: "", url: "", file: null });
    if (!file) await fetchSources([`list:${name}`], true).finally(() => lists.load());
  });
}

function update(name) {
  updating.runAloud(async () => {
    await fetchSources([name]).finally(() => lists.load());
    toast("check", `${name} is up to date.`);
  });
}

async function remove(name) {
  const { revision } = live.status;
  if (await confirmed(`Remove ${name}?`, "A list can go once no rule uses it.", "Remove")) {
    attempt(async () => report(await edit(revision, { op: "RemoveList", name })));
  }
}

function listRow(list) {
  const { name } = list;
  const facts = [
    list.entries !== null && `${number(list.entries)} ${list.entries === 1 ? "entry" : "entries"}`,
    list.format && `${list.format} format`,
    list.updated && `changed ${ago(list.updated)}`,
    list.skipped > 0 && `${count(list.skipped, "line")} skipped`,
  ];
  const isRemote = list.source.includes("://");
  return h(
    "li.row",
    { key: name },
    h(
      "div.grow",
      h("strong", h("bdi", name)),
      h("small", facts.filter(Boolean).join(" · ") || "Not loaded yet"),
      h("small", list.source),
      list.error && note("error", list.error),
    ),
    isRemote && iconButton("refresh", `Update ${name}`, () => update(name), { off: updating.busy }),
    !GEODATA.includes(name) && iconButton("remove", `Remove ${name}`, () => remove(name)),
  );
}

function addCard() {
  const choose = (file) => Object.assign(entry, { file, name: entry.name || stemOf(file) });
  const routes = [["", "No rule yet"], ...actionChoices(live.status.nodes.map(({ name }) => name))];
  return card(
    "Add a list",
    null,
    form(
      ".fields",
      add,
      entry.file
        ? [
            field("File", h("input", { value: entry.file.name, readonly: true }), "wide"),
            button("Use an address", () => (entry.file = null)),
          ]
        : [
            field(
              "Web address",
              input(entry, "url", {
                type: "url",
                required: true,
                placeholder: "https://example.com/hosts.txt",
              }),
              "wide",
            ),
            fileButton("Choose a file", choose),
          ],
      h("div.full"),
      field("Name", input(entry, "name", { required: true, placeholder: "ads" })),
      field(
        "Route for its sites",
        select(entry.via, routes, (via) => (entry.via = via)),
      ),
      submit(adding.busy ? "Adding…" : "Add list", adding.busy),
    ),
    problem(adding.error),
  );
}

export function listsView() {
  return [
    card(
      "Lists",
      null,
      h(
        "p.hint",
        "A list holds many sites, such as advertisers, so that one rule can route them all.",
      ),
      loaded(lists, (all) =>
        all.length ? h("ul.rows", all.map(listRow)) : empty("No lists yet."),
      ),
    ),
    addCard(),
  ];
}
