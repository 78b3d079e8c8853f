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
import { confirmed, openDialog } from "../parts/dialog.js";
import { attempt, report, Task } from "../parts/task.js";
import { toast } from "../parts/toasts.js";

const GEODATA = ["geosite", "geoip", "asn"];
const COPY = /turnout-list-[0-9a-f]{16}\.list$/;
const lists = new Resource(() => post("lists"), 15);
const entry = { name: "", url: "", file: null, via: "" };
const adding = new Task();
const updating = new Task();

/** The daemon reads the file or fetches the address first, and saves only what is a list. */
async function save({ name, url, file, via }, replace) {
  const source = file ? { contents: await base64Of(file) } : { url: url.trim() };
  const list = { op: "AddList", name, replace, ...source };
  const applied = await post("lists/add", { list, action: via || null });
  const alone = replace ? `Replaced ${name}.` : `Added ${name}. Use it in a rule as list:${name}.`;
  report(applied, via ? `Added ${name}. ${applied.summary.at(-1)}.` : alone);
  await lists.load();
}

function add() {
  adding.run(async () => {
    await save({ ...entry, name: entry.name.trim() }, false);
    Object.assign(entry, { name: "", url: "", file: null });
  });
}

function replace(name) {
  const [source, saving] = [{ name, url: "", file: null }, new Task()];
  openDialog(`Replace ${name}`, (close) => [
    h("p.hint", "Its rules stay. If the new file or address is no list, the old one stays too."),
    form(
      ".fields",
      async () => (await saving.run(() => save(source, true))) && close(),
      sourceFields(source, (file) => (source.file = file)),
      submit(saving.busy ? "Replacing…" : "Replace", saving.busy),
    ),
    problem(saving.error),
  ]);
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
      h("small", COPY.test(list.source) ? "A copy of the file that you chose" : list.source),
      list.error && note("error", list.error),
    ),
    isRemote && iconButton("refresh", `Update ${name}`, () => update(name), { off: updating.busy }),
    !GEODATA.includes(name) &&
      button("Replace", () => replace(name), { kind: "quiet", "aria-label": `Replace ${name}` }),
    !GEODATA.includes(name) && iconButton("remove", `Remove ${name}`, () => remove(name)),
  );
}

function sourceFields(source, choose) {
  return source.file
    ? [
        field("File", h("input", { value: source.file.name, readonly: true }), "wide"),
        button("Use an address", () => (source.file = null)),
      ]
    : [
        field(
          "Web address",
          input(source, "url", {
            type: "url",
            required: true,
            placeholder: "https://example.com/hosts.txt",
          }),
          "wide",
        ),
        fileButton("Choose a file", choose),
      ];
}

function addCard() {
  const choose = (file) => {
    const isOwn = entry.name && entry.name !== (entry.file && stemOf(entry.file));
    Object.assign(entry, { file, name: isOwn ? entry.name : stemOf(file) });
  };
  const routes = [["", "No rule yet"], ...actionChoices(live.status.nodes.map(({ name }) => name))];
  return card(
    "Add a list",
    null,
    form(
      ".fields",
      add,
      sourceFields(entry, choose),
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
