// Turns a flow into a rule. The daemon proposes the conditions.

import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { capitalised } from "../lib/words.js";
import { choices } from "../parts/controls.js";
import { openDialog } from "../parts/dialog.js";
import { attempt } from "../parts/task.js";
import { RuleForm } from "./rule_form.js";

export async function makeRule(flow) {
  let proposals, finish;
  if (!(await attempt(async () => (proposals = await post("rules/propose", flow))))) return;
  const rule = new RuleForm("flow-rule-check", () => finish());
  // First, since the rule that decided this flow would otherwise go on winning.
  const via = flow.action === "tunnel" ? "direct" : "tunnel";
  rule.set({ text: proposals[0]?.condition ?? "", via, place: "first" });
  const options = proposals.map(({ label, condition }) => [condition, capitalised(label)]);
  openDialog("Make a rule", (close) => {
    finish = close;
    return [
      h(
        "div.compact",
        choices("What it covers", rule.text, options, (text) => rule.set({ text }), {
          autofocus: true,
        }),
      ),
      rule.view(live.status.nodes.map((node) => node.name)),
    ];
  });
}
