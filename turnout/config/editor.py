"""Carries out typed edits on the file's text.

Only the result has to be valid, so an edit can repair a file: remove a bad rule, or add the node
that a rule names.
"""

from collections.abc import Callable
from pathlib import Path
from typing import assert_never

from turnout.config import edits, node_files, summary
from turnout.config.document import Document, Keys
from turnout.config.errors import ConfigError
from turnout.config.loader import (
    check_node_name,
    config_from_tree,
    no_such,
    parse_config,
    parse_node,
    read_node,
)
from turnout.config.model import Config
from turnout.config.profiles import Scope, read_rule
from turnout.config.reader import Reader, whole_number
from turnout.config.source import revision_of
from turnout.config.tree import Value
from turnout.core.grammar import RuleError, parse_rule
from turnout.core.rules import Rule
from turnout.core.text import printable
from turnout.core.verdict import Mode
from turnout.nodes.model import Node
from turnout.nodes.wg_quick import WgQuickError, parse_wg_quick


class Editor:
    def __init__(self, text: str, path: Path) -> None:
        self._original = text
        self._path = path
        self._document = Document(text, path)
        self._unsaved: dict[str, Node] = {}
        self.new_files: dict[Path, str] = {}  # to write before the text
        self.unused_files: list[Path] = []  # to delete after it
        # Where traffic goes is known only once every edit is made.
        self._reports: list[tuple[str, Callable[[Config], str]]] = []

    @property
    def text(self) -> str:
        return self._document.text

    def apply(self, edit: edits.Edit) -> None:
        match edit:
            case edits.AddRule():
                self._add_rule(edit)
            case edits.RemoveRule():
                self._remove_rule(edit.rule)
            case edits.MoveRule():
                self._move_rule(edit.rule, edit.to)
            case edits.SetMode():
                self._set([*self._profile(), "mode"], edit.mode)
                self._report(f"The mode is {edit.mode}", summary.mode_routes)
            case edits.SetEnabled():
                self._set([*self._profile(), "enabled"], edit.enabled)
                state = "enabled" if edit.enabled else "disabled"
                self._report(f"Split tunnelling is {state}", summary.unlisted_route)
            case edits.ClearRules():
                self._clear_rules()
            case edits.AddNode():
                self._add_node(edit)
            case edits.RemoveNode():
                self._remove_node(edit.name)
            case edits.UseNode():
                self._require_node(edit.name)
                self._set(["selected"], edit.name)
                self._report(f"Selected {edit.name}", summary.tunnel_route)
            case edits.SetGateway():
                self._set(["gateway", "enabled"], edit.enabled)
                state = "on" if edit.enabled else "off"
                self._report(f"The gateway is {state}", summary.coverage)
            case edits.SetKillSwitch():
                self._set(["kill_switch"], edit.mode)
                self._report(f"The kill switch is {edit.mode}", summary.protection)
            case _:
                assert_never(edit)

    def finish(self) -> tuple[Config, list[str]]:
        try:
            config = config_from_tree(
                self._document.root, self._path, revision_of(self.text), self._unsaved
            )
        except ConfigError:
            parse_config(self._original, self._path)  # prefer the lines of the file as it stands
            raise
        return config, [printable(f"{what}: {effect(config)}") for what, effect in self._reports]

    def _add_rule(self, edit: edits.AddRule) -> None:
        rule = self._new_rule(edit.rule, edit.via)
        rules, keys = self._rules(), self._rules_keys()
        index = len(rules) if edit.before is None else self._index(edit.before, len(rules) + 1)
        for at, old in enumerate(rules):
            if old is not None and old.condition_text == rule.condition_text:
                what = f"Rule {at + 1} is already there"
                if old.action != rule.action:
                    self._document.set([*keys, at], rule.text)
                    what = f"Changed the action of rule {at + 1}"
                if edit.before is not None and (to := index - (at < index)) != at:
                    self._document.move(keys, at, to)
                    what += f", now moved to {to + 1}"
                break
        else:
            self._document.insert(keys, index, rule.text)
            what = f"Added rule {index + 1}"
        self._report(what, lambda config: summary.rule_route(config, rule))

    def _new_rule(self, text: str, via: str | None) -> Rule:
        rule = self._parse(text)
        if via is not None:
            routed = self._parse(f"{rule.condition_text} -> {via}")
            if rule.action not in (None, routed.action):
                raise self._refusal(
                    f"the rule says -> {rule.action} and --via says {via}: pick one"
                )
            rule = routed
        set_files = [kind for kind in ("geosite", "geoip") if self._text_at([kind])]
        if objection := Scope(self._entries(["nodes"]), set_files).objection(rule):
            raise self._refusal(objection)
        return rule

    def _remove_rule(self, wanted: str) -> None:
        rules = self._rules()
        for index in reversed(self._find(wanted, rules)):
            self._document.delete([*self._rules_keys(), index])
            shown = "not valid" if (rule := rules[index]) is None else rule.text
            self._report(f"Removed rule {index + 1} ({shown})", summary.unlisted_route)

    def _move_rule(self, wanted: str, to: int) -> None:
        rules = self._rules()
        index = self._find(wanted, rules)[0]
        self._document.move(self._rules_keys(), index, self._index(to, len(rules)))
        if (rule := rules[index]) is not None:
            what = f"Moved rule {index + 1} to {to}"
            self._report(what, lambda config: summary.rule_route(config, rule))

    def _clear_rules(self) -> None:
        if count := len(self._items(self._rules_keys())):
            self._document.clear(self._rules_keys())
        self._report(f"Removed {count} rule{'s' * (count != 1)}", summary.unlisted_route)

    def _add_node(self, edit: edits.AddNode) -> None:
        name, written = edit.name, edit.link.strip()
        try:
            check_node_name(name)
            if edit.wg_quick is None:
                node = parse_node(name, written)
            elif written:
                raise ValueError(f"node {name} needs a link or a wg-quick file, not both")
            else:
                node = parse_wg_quick(edit.wg_quick)
        except WgQuickError as error:
            raise self._refusal(f"node {name}, line {error.line} of its file: {error}") from None
        except ValueError as error:
            raise self._refusal(str(error)) from None
        old = self._text_at(["nodes", name])
        if old is None:
            if edit.wg_quick is not None:
                written = node_files.new_copy_name()
                self._unsaved[written] = node
                self.new_files[node_files.locate(written, self._path)] = edit.wg_quick
            self._set(["nodes", name], written)
        elif old != written and (edit.wg_quick is None or self._node(name, old) != node):
            cause = f"there is already a node named {name}: remove it first, or pick another name"
            raise self._refusal(cause, self._entries(["nodes"])[name].key_line)
        what = f"Node {name} is already there" if old else f"Added node {name}, {node.describe()}"
        self._report(what, summary.tunnel_route)

    def _node(self, name: str, written: str) -> Node | None:
        try:
            return self._unsaved.get(written) or read_node(name, written, self._path)
        except (ValueError, ConfigError):
            return None

    def _remove_node(self, name: str) -> None:
        self._require_node(name)
        profiles = [["split_tunnel"], *(["profiles", p] for p in self._entries(["profiles"]))]
        engines = [[*p, "engines", e] for p in profiles for e in self._entries([*p, "engines"])]
        for keys in profiles + engines:
            for item in self._items([*keys, "rules"]):
                rule = read_rule(Reader(self._path), item)
                if rule is not None and rule.action == name:
                    cause = f"node {name} is used by the rule '{rule.text}': change that first"
                    raise self._refusal(cause, item.line)
        written = self._text_at(["nodes", name]) or ""
        self._document.delete(["nodes", name])
        others = (self._text_at(["nodes", other]) or "" for other in self._entries(["nodes"]))
        if node_files.is_copy(written) and not any(other.endswith(written) for other in others):
            self.unused_files.append(node_files.locate(written, self._path))
        if self._text_at(["selected"]) == name:
            self._document.set(["selected"], None)
        self._report(f"Removed node {name}", summary.tunnel_route)

    def _require_node(self, name: str) -> None:
        if name not in (nodes := self._entries(["nodes"])):
            raise self._refusal(no_such("node", name, nodes))

    def _find(self, wanted: str, rules: list[Rule | None]) -> list[int]:
        if (number := whole_number(wanted)) is not None:
            return [self._index(number, len(rules))]
        items = self._items(self._rules_keys())
        if broken := [i for i, item in enumerate(items) if item.data == wanted and not rules[i]]:
            return broken
        rule = self._parse(wanted)
        written_mode = (self._text_at([*self._profile(), "mode"]) or "").lower()
        mode: Mode = "inclusive" if written_mode == "inclusive" else "exclusive"
        alike = {i: r for i, r in enumerate(rules) if r and r.condition_text == rule.condition_text}
        found = [i for i, r in alike.items() if rule.action in (None, r.action_in(mode))]
        if not found:
            hint = "".join(f"; rule {i + 1} is '{r.text}'" for i, r in alike.items())
            raise self._refusal(f"there is no rule '{rule.text}'{hint}")
        return found

    def _index(self, number: int, highest: int) -> int:
        if not 1 <= number <= highest:
            choice = f"pick from 1 to {highest}" if highest else "there are no rules"
            raise self._refusal(f"there is no rule {number}: {choice}")
        return number - 1

    def _parse(self, text: str) -> Rule:
        try:
            return parse_rule(text)
        except RuleError as error:
            raise self._refusal(str(error)) from None

    def _set(self, keys: Keys, data: str | bool) -> None:
        try:
            self._document.set(keys, data)
        except ConfigError:
            parse_config(self._original, self._path)  # a section of the wrong type says more
            raise

    def _profile(self) -> list[str]:
        name = self._text_at(["profile"])
        if name is not None and name not in self._entries(["profiles"]):
            parse_config(self._original, self._path)  # refuses it, with the line
        return ["split_tunnel"] if name is None else ["profiles", name]

    def _rules_keys(self) -> list[str]:
        return [*self._profile(), "rules"]

    def _rules(self) -> list[Rule | None]:
        """The active profile's rules, with None for each that is not valid."""
        reader = Reader(self._path)
        return [read_rule(reader, item) for item in self._items(self._rules_keys())]

    def _items(self, keys: Keys) -> list[Value]:
        value = self._document.get(keys)
        if value is None or value.null:
            return []
        if not isinstance(value.data, list):
            raise self._refusal("rules must be a list: start each rule with '- '", value.line)
        return value.data

    def _entries(self, keys: Keys) -> dict[str, Value]:
        value = self._document.get(keys)
        return value.data if value and isinstance(value.data, dict) else {}

    def _text_at(self, keys: Keys) -> str | None:
        value = self._document.get(keys)
        return value.data if value and isinstance(value.data, str) and not value.null else None

    def _report(self, what: str, effect: Callable[[Config], str]) -> None:
        self._reports.append((what, effect))

    def _refusal(self, cause: str, line: int | None = None) -> ConfigError:
        return ConfigError.at(self._path, line, cause)
