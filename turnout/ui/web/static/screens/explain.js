import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { capitalised, decider } from "../lib/words.js";
import {
  badge,
  card,
  field,
  form,
  input,
  note,
  problem,
  routeBadge,
  submit,
} from "../parts/controls.js";
import { Task } from "../parts/task.js";

const query = { target: "", app: "" };
const asking = new Task();
let answer = null;

function present() {
  const { revision, state } = live.status;
  return [revision, ...state.concerns.map(({ kind }) => kind)].join();
}

function ask() {
  asking.run(async () => {
    answer = null;
    const moment = present();
    const [outcome] = await post("explain", [
      { target: query.target.trim(), app: query.app.trim() || null },
    ]);
    if (outcome.error) throw new Error(outcome.error);
    answer = { ...outcome.explanation, moment };
  });
}

function answerView() {
  const facts = [
    ["Why", decider(answer)],
    answer.entries.length > 0 && ["Listed as", answer.entries.join(", ")],
    answer.address && ["Address", answer.address],
    answer.resolver && ["Looked up by", answer.resolver],
  ];
  const route = answer.refused
    ? badge("blocked", "Refused")
    : routeBadge(answer.node ?? answer.action, {});
  return h(
    "div.answer",
    h("p", h("strong", h("bdi", answer.target)), " ", route),
    h(
      "dl.facts",
      facts.filter(Boolean).map(([name, value]) => [h("dt", name), h("dd", value)]),
    ),
    answer.refused && note("error", `It would be refused right now: ${answer.refused}`),
    answer.notes.map((text) => note("info", capitalised(text))),
    answer.moment !== present() && note("warning", "Things have changed since. Check again."),
  );
}

export function explainCard() {
  return card(
    "Where would this go?",
    null,
    form(
      ".fields",
      ask,
      field(
        "Site or address",
        input(query, "target", { placeholder: "www.example.com", required: true }),
        "wide",
      ),
      field("From app (optional)", input(query, "app", { placeholder: "firefox" })),
      submit("Check", asking.busy),
    ),
    h("div", { role: "status" }, answer && answerView()),
    problem(asking.error),
  );
}
