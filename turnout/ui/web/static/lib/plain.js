// The daemon words its messages for people who edit the file. Here they get the page's words.

import { live } from "./live.js";
import { capitalised } from "./words.js";

const FIELDS = {
  before: "the position",
  to: "the position",
  seconds: "the length of time",
  source: "the device",
  target: "the site or address",
  url: "the address",
};

export const REWORDINGS = [
  [
    /^bad (?:request|query): .*? - at `\$.*?(\w+)\W*`$/i,
    (_, field) => `${FIELDS[field] ?? `the ${field.replaceAll("_", " ")}`} is not valid`,
  ],
  [/^bad (?:request|query): .*/i, "Turnout did not understand that. Reload the page and try again"],
  [/^the request is larger than \d+ bytes/i, "that is too large to send from here"],
  [/^the import:(\d+): /i, "line $1 of the profile: "],
  [/^the import: /i, ""],
  [/ it has no `turnout_profile: 1` line/, " choose a file that Export made"],
  [/add `\S+: PATH` under `lists:`/, "add it in Settings, under Lists"],
  [/: turnout node add NAME LINK/, ": add one in Settings, under Servers"],
  [/try `turnout st add (list:\S+) --via ACTION`/, "add the rule `$1` in Rules"],
  [/; see `turnout list show`/, ""],
  [/; `turnout st clear` empties it/, ""],
  [/`turnout profile use` another one/, "switch to another one"],
  [/; `name` gives it another/, "; fill in “Import as”"],
  [/^the import gives the profile no name: add `name`/, "the profile has no name: fill in “Import as”"],
  [/: add `name`, or `replace`/, ": fill in “Import as”"],
  [/, or use `renames` \S+, where NEW is one of .*/, " first"],
  [/take it from the file with `with_nodes`/, "add it"],
  [/nodes (\(.*\)) are added only with `with_nodes`/, "servers $1 were left out"],
  [/the URL of (list|subscription)s\.(\S+)/i, "the address of the $1 $2"],
  [/: user_agent must/, ": the User-Agent must"],
  [/: exclude (is|must)/, ": the pattern of names to leave out $1"],
  [/: match (is|must)/, ": the pattern of names to keep $1"],
  [/ that RE2 accepts/, ""],
  [/^node (?=\S+(:| is | went ))/i, "server "],
  [/\b(name a|is no|need the|until a) node\b/g, "$1 server"],
];

function plainLine(line) {
  const file = live.status?.config;
  let plain = line;
  if (file) {
    if (plain.startsWith(`${file}:`)) plain = plain.slice(file.length).replace(/^(:\d+)?: /, "");
    plain = plain
      .replaceAll(file, "the settings file")
      .replace(/(settings file):(\d+)/g, "$1, line $2");
  }
  plain = REWORDINGS.reduce((text, [from, to]) => text.replace(from, to), plain);
  return plain === line ? line : capitalised(plain);
}

export const plainly = (text) => text.split("\n").map(plainLine).join("\n");

/** What a warning is about, which outlasts a change of its line, rule number or figures. */
export function topicOf(warning) {
  const words = plainly(warning).toLowerCase().replace(/^the /, "");
  return words.replace(/(?<= )\d[\d.,hms]*(?=[ ):,]|$)/g, "#");
}
