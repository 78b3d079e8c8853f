"""`split_tunnel` and the profiles that share its shape."""

from collections.abc import Collection
from dataclasses import dataclass

from turnout.config.model import Profile
from turnout.config.reader import Entries, Reader, as_text, boolean, one_of, suggestion
from turnout.config.tree import Value
from turnout.core.grammar import RuleError, parse_rule, parse_typed
from turnout.core.rules import Rule
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Mode

BUILT_IN_ACTIONS = (DIRECT, BLOCK, TUNNEL)
ENGINES = ("xray", "sing-box", "wireguard")

_MODES: tuple[Mode, ...] = ("exclusive", "inclusive")
_TYPED_KEYS = ("value", "type")


@dataclass(frozen=True, slots=True)
class Scope:
    """What rules may refer to."""

    nodes: Collection[str]
    set_files: Collection[str]  # which of `geosite` and `geoip` are set

    def objection(self, rule: Rule) -> str | None:
        action = rule.action
        if action is not None and action not in BUILT_IN_ACTIONS and action not in self.nodes:
            hint = suggestion(action, [*BUILT_IN_ACTIONS, *self.nodes])
            return f"the action '{action}' is not direct, block, tunnel or a node's name{hint}"
        for name in rule.sets:
            kind = name.partition(":")[0]
            if kind not in self.set_files:
                return f"{name} needs a file: add `{kind}: PATH` at the top level"
        return None


def read_profile(reader: Reader, value: Value | None, label: str, scope: Scope) -> Profile:
    entries = reader.section(value, label, ("enabled", "mode", "rules", "engines"))
    enabled = reader.scalar(entries.get("enabled"), f"{label}.enabled", boolean, True)
    mode = _read_mode(reader, entries, label, "exclusive")
    rules, lines = _read_rules(reader, entries.get("rules"), label, scope)
    engines = {}
    for engine, block in reader.section(
        entries.get("engines"), f"{label}.engines", ENGINES
    ).items():
        place = f"{label}.engines.{engine}"
        own = reader.section(block, place, ("mode", "rules"))
        found = (
            _read_rules(reader, own["rules"], place, scope) if "rules" in own else (rules, lines)
        )
        engines[engine] = Profile(enabled, _read_mode(reader, own, place, mode), *found)
    deciding = entries.get("mode" if enabled else "enabled", value)
    return Profile(enabled, mode, rules, lines, engines, deciding.key_line if deciding else 1)


def read_rule(reader: Reader, item: Value) -> Rule | None:
    try:
        if isinstance(item.data, dict) and not item.data.keys().isdisjoint(_TYPED_KEYS):
            return _read_typed(reader, item)
        text = as_text(item).data
        if isinstance(text, str) and not item.null:
            return parse_rule(text)
    except RuleError as error:
        reader.note(item.line, f"{error}{_yaml_hint(item)}")
        return None
    cause = "is empty" if item.null else "must be one line of text; put it in quotes"
    reader.note(item.line, f"this rule {cause}")
    return None


def _read_mode(reader: Reader, entries: Entries, label: str, default: Mode) -> Mode:
    return reader.scalar(entries.get("mode"), f"{label}.mode", one_of(*_MODES), default)


def _read_rules(
    reader: Reader, value: Value | None, label: str, scope: Scope
) -> tuple[tuple[Rule, ...], tuple[int, ...]]:
    if value is None:
        return (), ()
    if not isinstance(value.data, list):
        reader.note(value.line, f"{label}.rules must be a list: start each rule with '- '")
        return (), ()
    rules, lines = [], []
    for item in value.data:
        if (rule := read_rule(reader, item)) is not None:
            if objection := scope.objection(rule):
                reader.note(item.line, objection)
            rules.append(rule)
            lines.append(item.line)
    return tuple(rules), tuple(lines)


def _read_typed(reader: Reader, item: Value) -> Rule | None:
    entries = reader.section(item, "a typed rule", _TYPED_KEYS)
    if "value" not in entries:
        reader.note(item.line, "a typed rule needs a value")
    value = reader.scalar(entries.get("value"), "a rule's value", str, None)
    kind = reader.scalar(entries.get("type"), "a rule's type", str, None)
    if value is None:
        return None
    return parse_rule(value) if kind is None else parse_typed(value, kind)


def _yaml_hint(item: Value) -> str:
    if isinstance(item.data, dict) and "value" not in item.data:
        return " (a rule is written `CONDITION -> ACTION`, with no space after a colon)"
    if isinstance(item.data, str) and " - " in item.data:
        return " (if the next line is another rule, give both the same indentation)"
    return ""
