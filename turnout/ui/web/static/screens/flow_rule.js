// Turns a flow into a rule. The daemon proposes the conditions.

import { post } from "../lib/api.js";
import { live } from "../lib/live.js";
import { field, select } from "../parts/controls.js";
import { openDialog } from "../parts/dialog.js";
import { attempt } from "../parts/task.js";
import { RuleForm } from "./rule_form.js";

export async function makeRule(flow) {
  let proposals, finish;
  if (!(await attempt(async () => (proposals = await post("rules/propose", flow))))) return;
  const rule = new RuleForm("flow-rule-check", () => finish());
  // First, since the rule that decided this flow would otherwise go on winning.
  const isBlocked = flow.action === "block";
  const via =
    flow.action === "tunnel" || (isBlocked && !live.status.selected) ? "direct" : "tunnel";
  // To unblock all of the site would also let its trackers through.
  const exact = isBlocked && proposals.find(({ condition }) => condition.startsWith("full:"));
  rule.set({ text: (exact || proposals[0])?.condition ?? "", via, place: "first" });
  const options = proposals.map(({ label, condition }) => [condition, label]);
  const isProposed = () => proposals.some(({ condition }) => condition === rule.text);
  openDialog(isBlocked ? "Unblock" : "Make a rule", (close) => {
    finish = close;
    return [
      field(
        "What it covers",
        select(
          isProposed() ? rule.text : "",
          isProposed() ? options : [...options, ["", "What I type below"]],
          (text) => rule.set({ text }),
          { autofocus: true },
        ),
        "alone",
      ),
      rule.view(live.status.nodes.map((node) => node.name)),
    ];
  });
}
