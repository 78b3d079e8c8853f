// Making a group, and changing one.

import { edit, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { NO_VPN, routeNames, titleOf } from "../lib/nodes.js";
import { field, form, iconButton, input, problem, select, submit } from "../parts/controls.js";
import { openDialog } from "../parts/dialog.js";
import { attempt, report, Task } from "../parts/task.js";

export const PICKS = new Map([
  ["fastest", "The fastest"],
  ["failover", "The first that works"],
  ["manual", "Your choice"],
  ["balance", "Spread by site"],
]);

export function newGroup() {
  const draft = { name: "", title: "", pick: "fastest", nodes: [], match: "", exclude: "" };
  openForm("New group", "AddGroup", draft, () => live.status.revision);
}

export function editGroup(name) {
  attempt(async () => {
    const { group_outlines: groups, titles, revision } = await get("outline");
    const { pick, listed: nodes, match, exclude } = groups[name];
    const title = Object.hasOwn(titles, name) ? titles[name] : "";
    const draft = { name, title, pick, nodes, match: match ?? "", exclude: exclude ?? "" };
    // After a refusal, which tells of the other change, a second try goes ahead.
    const revisions = [revision];
    openForm(`Edit ${name}`, "EditGroup", draft, () => revisions.pop() ?? live.status.revision);
  });
}

function members(draft) {
  const offered = [...(draft.pick === "manual" ? NO_VPN.keys() : []), ...routeNames()]
    .filter((name) => name !== draft.name && !draft.nodes.includes(name))
    .map((name) => [name, titleOf(name) === name ? name : `${titleOf(name)} (${name})`]);
  const row = (name, at) =>
    h(
      "li.row",
      { key: name },
      h("bdi.grow", titleOf(name)),
      iconButton("close", `Take out ${name}`, () => draft.nodes.splice(at, 1)),
    );
  const add = (name) => name && draft.nodes.push(name);
  return [
    field("Add a member", select("", [["", "Choose…"], ...offered], add), "full"),
    h("ul.rows.full", draft.nodes.map(row)),
  ];
}

function openForm(heading, op, draft, revision) {
  const saving = new Task();
  const isNew = op === "AddGroup";
  const save = (close) =>
    saving.run(async () => {
      const settings = Object.entries(draft).filter(
        ([key, value]) => !isNew || value || key === "name",
      );
      report(await edit(revision(), { op, ...Object.fromEntries(settings) }));
      close();
    });
  openDialog(heading, (close) =>
    form(
      ".fields",
      () => save(close),
      isNew && field("Name", input(draft, "name", { required: true, placeholder: "japan" })),
      field("Title (optional)", input(draft, "title")),
      field(
        "Member to use",
        select(draft.pick, [...PICKS], (pick) => (draft.pick = pick)),
        "full",
      ),
      members(draft),
      field("Keep names that match", input(draft, "match", { placeholder: "jp|japan" })),
      field("Leave out names that match", input(draft, "exclude", { placeholder: "trial" })),
      h("div.full", problem(saving.error)),
      submit("Save group", saving.busy),
    ),
  );
}
