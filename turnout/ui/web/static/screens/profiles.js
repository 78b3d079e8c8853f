import { edit, get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { download, textOf } from "../lib/files.js";
import { live } from "../lib/live.js";
import { Resource } from "../lib/resource.js";
import { count } from "../lib/words.js";
import {
  button,
  card,
  field,
  fileButton,
  form,
  iconButton,
  input,
  loaded,
  problem,
  submit,
} from "../parts/controls.js";
import { confirmed } from "../parts/dialog.js";
import { attempt, report, Task } from "../parts/task.js";

const outline = new Resource(() => get("outline"));
const copy = { name: "" };
const imported = { name: "", text: "" };
const saving = new Task();
const importing = new Task();

const write = (revision, change) => attempt(async () => report(await edit(revision, change)));

const switching = new Task();

/** With no revision: a choice by name overwrites nothing. */
function use(name) {
  switching.runAloud(async () => {
    report(await edit(null, { op: "UseProfile", name }));
    await outline.load();
  });
}

/** Null if the name is taken and the user would rather keep that profile. */
async function replacing(name) {
  if (!Object.hasOwn(outline.value.profiles, name)) return false;
  return (await confirmed(`Replace ${name}?`, "Its present rules are lost.", "Replace")) || null;
}

async function saveCopy() {
  const [name, { revision }] = [copy.name.trim(), live.status];
  const replace = await replacing(name);
  if (replace === null) return;
  saving.run(async () => {
    report(await edit(revision, { op: "SaveProfile", name, replace }));
    copy.name = "";
  });
}

async function importProfile() {
  const [name, { revision }] = [imported.name.trim() || null, live.status];
  const replace = await replacing(name);
  if (replace === null) return;
  importing.run(async () => {
    report(await post("profiles/import", { text: imported.text, name, replace, revision }));
    Object.assign(imported, { name: "", text: "" });
  });
}

function profileRow(name, { mode, rules }, known) {
  const inUse = name === (known.profile ?? "default");
  const exportIt = async () =>
    download(`${name}.yaml`, (await get("profiles/export", { name })).text);
  const remove = async () => {
    const sure = await confirmed(
      `Delete ${name}?`,
      `Its ${count(rules.length, "rule")} will be lost.`,
      "Delete",
    );
    if (sure) write(known.revision, { op: "DeleteProfile", name });
  };
  const rest = mode === "inclusive" ? "goes direct" : "uses the VPN";
  return h(
    "li.row.wraps",
    { key: name },
    h(
      "div.grow",
      h("strong", h("bdi", name)),
      h("small", `${count(rules.length, "rule")}; everything else ${rest}`),
    ),
    h(
      "div.actions",
      button(inUse ? "In use" : "Use", () => use(name), {
        kind: inUse && "current",
        icon: inUse && "check",
        off: inUse,
        "aria-label": inUse ? `${name} is in use` : `Use ${name}`,
      }),
      button("Export", () => attempt(exportIt), { "aria-label": `Export ${name}` }),
      iconButton("remove", `Delete ${name}`, remove, { off: inUse || name === "default" }),
    ),
  );
}

function importCard() {
  const read = (file) => importing.run(async () => (imported.text = await textOf(file)));
  return card(
    "Import a profile",
    null,
    h("p.hint", "To replace one of yours, or if its name is taken, fill in “Import as”."),
    form(
      ".fields",
      importProfile,
      field(
        "Exported profile",
        input(imported, "text", {
          tag: "textarea",
          rows: 3,
          required: true,
          placeholder: "Paste it here, or choose its file",
        }),
        "full",
      ),
      field("Import as (optional)", input(imported, "name"), "wide"),
      fileButton("Choose a file", read),
      submit("Import", importing.busy),
    ),
    problem(importing.error),
  );
}

export function profilesView() {
  return loaded(outline, (known) => [
    card(
      "Profiles",
      null,
      h("p.hint", "A profile is a set of app choices and rules. An export holds no passwords."),
      h(
        "ul.rows",
        Object.entries(known.profiles).map(([name, each]) => profileRow(name, each, known)),
      ),
      form(
        ".fields",
        saveCopy,
        field(
          "Copy the one in use as",
          input(copy, "name", { required: true, placeholder: "travel" }),
          "wide",
        ),
        submit("Save copy", saving.busy),
      ),
      problem(saving.error),
    ),
    importCard(),
  ]);
}
