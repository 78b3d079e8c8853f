"""Edits to the active profile's rules.

They are made on a list in memory and written together, since each change of the text has the
whole file read back.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from turnout.config import edits, summary
from turnout.config.document import Data, Keys
from turnout.config.draft import Draft
from turnout.config.profiles import Scope, read_end, read_rule, show_end
from turnout.config.reader import Reader, whole_number
from turnout.core.durations import show_duration
from turnout.core.grammar import RuleError, parse_rule
from turnout.core.rules import Rule
from turnout.core.verdict import Mode


def new_rule(text: str, via: str | None, scope: Scope) -> Rule:
    """Raises RuleError, also for an action or a list that is not there."""
    rule = parse_rule(text)
    if via is not None:
        routed = parse_rule(f"{rule.condition_text} -> {via}")
        if rule.action not in (None, routed.action):
            raise RuleError(f"the rule says -> {rule.action}, but {via} was chosen: pick one")
        rule = routed
    if objection := scope.objection(rule):
        raise RuleError(objection)
    return rule


def drop_expired(draft: Draft) -> int:
    return sum(len(_drop_expired_from(draft, keys)) for keys in draft.rule_lists())


def refuse_if_used(draft: Draft, what: str, uses: Callable[[Rule], bool], remedy: str) -> None:
    """Looks in every profile. Rules that have ended are dropped first."""
    drop_expired(draft)
    for keys in draft.rule_lists():
        for item in draft.rule_items(keys):
            rule = read_rule(Reader(draft.path), item)
            if rule is not None and uses(rule):
                cause = f"{what} is used by the rule '{rule.text}': {remedy} that first"
                raise draft.refusal(cause, item.line)


def _drop_expired_from(draft: Draft, keys: Keys) -> list[Rule | None]:
    reader, now, items = Reader(draft.path), time.time(), draft.rule_items(keys)
    ends = [read_end(reader, item) for item in items]
    expired = [at for at, end in enumerate(ends) if end is not None and end <= now]
    draft.document.delete_items(keys, expired)
    return [read_rule(reader, items[at]) for at in expired]


@dataclass(slots=True, eq=False)
class _Entry:
    rule: Rule | None  # None: not valid
    end: float | None
    index: int | None = None  # in the text; None until it is written there
    changed: bool = False

    @property
    def key(self) -> tuple[str, bool]:
        """A temporary rule and a permanent one never stand in for each other."""
        return self.rule.condition_text if self.rule else "", self.end is not None

    def spelled(self) -> Data:
        text = str(self.rule)
        return text if self.end is None else {"value": text, "until": show_end(self.end)}


def _counterparts(rules: list[Rule], entries: list[_Entry]) -> dict[int, _Entry]:
    """By each rule's index: the entry that has the same rule, or else the same condition."""
    found: dict[int, _Entry] = {}
    likenesses: list[Callable[[Rule], Hashable]] = [str, lambda rule: rule.condition_text]
    for likeness in likenesses:
        wanted, free, taken = defaultdict(list), defaultdict(list), set(found.values())
        for at, rule in enumerate(rules):
            if at not in found:
                wanted[likeness(rule)].append(at)
        for entry in entries:
            if entry.rule is not None and entry not in taken:
                free[likeness(entry.rule)].append(entry)
        for key, places in wanted.items():
            if len(free[key]) > len(places):  # of twins, the permanent one stays
                free[key].sort(key=lambda entry: entry.end is not None)
            found.update(zip(places, free[key], strict=False))
    return found


class RuleList:
    """Nothing else may edit the draft until `write` is called."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._keys = [*draft.active_keys(), "rules"]
        self._scope = draft.scope()
        # So that numbers are those that `st list` shows.
        self._expired = set(_drop_expired_from(draft, self._keys))
        reader = Reader(draft.path)
        self._entries = [
            _Entry(read_rule(reader, item), read_end(reader, item), index)
            for index, item in enumerate(draft.rule_items(self._keys))
        ]
        self._known = {entry.key: entry for entry in reversed(self._entries)}

    def add(self, edit: edits.AddRule) -> None:
        rule, entries = self._new_rule(edit.rule, edit.via), self._entries
        new = _Entry(rule, None if edit.seconds is None else math.ceil(time.time() + edit.seconds))
        before = 1 if edit.before is None and new.end is not None else edit.before
        index = len(entries) if before is None else self._index(before, len(entries) + 1)
        old = self._known.get(new.key)
        if old is None and edit.replaces is not None:
            old = self._known.pop(_Entry(self._parse(edit.replaces), new.end).key, None)
        if old is None:
            entries.insert(index, new)
            what = f"Added rule {index + 1}"
        else:
            at = entries.index(old)
            what = f"Rule {at + 1} is already there"
            if (old.rule, old.end) != (rule, new.end):
                verb = "Changed the action of" if new.end is None else "Renewed"
                what = f"{verb} rule {at + 1}"
                old.rule, old.end, old.changed = rule, new.end, True
            if before is not None and (to := index - (at < index)) != at:
                self._reposition(at, to)
                what += f", now moved to {to + 1}"
        self._known[new.key] = old or new
        if edit.seconds is not None:
            what += f" for {show_duration(edit.seconds)}"
        self._draft.report(what, lambda config: summary.rule_route(config, rule))

    def remove(self, wanted: str) -> None:
        for index in reversed(self._find(wanted)):
            rule = self._entries.pop(index).rule
            what = f"Removed rule {index + 1} ({rule or 'not valid'})"
            self._draft.report(what, summary.unlisted_route)
        self._known = {entry.key: entry for entry in reversed(self._entries)}

    def move(self, wanted: str, to: int) -> None:
        index = self._find(wanted)[0]
        rule = self._entries[index].rule
        self._move_text(index, self._index(to, len(self._entries)))
        if rule is not None:
            what = f"Moved rule {index + 1} to {to}"
            self._draft.report(what, lambda config: summary.rule_route(config, rule))

    def replace(self, texts: list[str]) -> None:
        rules = []
        for number, text in enumerate(texts, 1):
            try:
                rules.append(new_rule(text, None, self._scope))
            except RuleError as error:
                raise self._draft.refusal(f"rule {number}: {error}") from None
        self.write()
        kept, wanted = _counterparts(rules, self._entries), []
        for at, rule in enumerate(rules):
            if entry := kept.get(at):
                entry.rule, entry.changed = rule, entry.rule != rule
            elif rule in self._expired:  # it ended since it was read, and must not become permanent
                self._draft.report(f"Left out {rule}, whose time was up", summary.unlisted_route)
                continue
            wanted.append(entry or _Entry(rule, None))
        staying = set(kept.values())
        what = f"{len(wanted) - len(kept)} added, {len(self._entries) - len(kept)} removed"
        self._entries = [entry for entry in self._entries if entry in staying]
        self.write()
        self._entries = wanted
        written = [entry for entry in wanted if entry in staying]
        self._draft.document.reorder(self._keys, [entry.index or 0 for entry in written])
        for index, entry in enumerate(written):
            entry.index = index
        self._known = {entry.key: entry for entry in reversed(wanted)}
        count = summary.rule_count(len(wanted))
        self._draft.report(f"The list has {count} ({what})", summary.unlisted_route)

    def clear(self) -> None:
        self.write()
        if count := len(self._entries):
            self._draft.document.clear(self._keys)
        self._entries, self._known = [], {}
        self._draft.report(f"Removed {summary.rule_count(count)}", summary.unlisted_route)

    def write(self) -> None:
        document, keys = self._draft.document, self._keys
        kept = {entry.index: entry for entry in self._entries if entry.index is not None}
        count = len(self._draft.rule_items(keys))
        document.set_items(keys, {at: e.spelled() for at, e in kept.items() if e.changed})
        document.delete_items(keys, [at for at in range(count) if at not in kept])
        runs: dict[int, list[Data]] = {}
        passed = 0
        for index, entry in enumerate(self._entries):
            if entry.index is None:
                runs.setdefault(passed, []).append(entry.spelled())
            else:
                passed += 1
            entry.index, entry.changed = index, False
        document.insert_items(keys, runs)

    def _reposition(self, index: int, to: int) -> None:
        """Writes the rule afresh at `to`, unless it has a comment to take along."""
        entry = self._entries[index]
        if entry.index is not None and self._draft.document.has_comment([*self._keys, entry.index]):
            self._move_text(index, to)
        else:
            entry.index = None
            self._entries.insert(to, self._entries.pop(index))

    def _move_text(self, index: int, to: int) -> None:
        self.write()
        self._draft.document.move(self._keys, index, to)
        self._entries.insert(to, self._entries.pop(index))
        for at, entry in enumerate(self._entries):
            entry.index = at

    def _new_rule(self, text: str, via: str | None) -> Rule:
        try:
            return new_rule(text, via, self._scope)
        except RuleError as error:
            raise self._draft.refusal(str(error)) from None

    def _find(self, wanted: str) -> list[int]:
        if (number := whole_number(wanted)) is not None:
            return [self._index(number, len(self._entries))]
        items = self._draft.rule_items(self._keys)
        if broken := [
            at
            for at, entry in enumerate(self._entries)
            if entry.rule is None and entry.index is not None and items[entry.index].data == wanted
        ]:
            return broken
        rule = self._parse(wanted)
        written_mode = (self._draft.text_at([*self._keys[:-1], "mode"]) or "").lower()
        mode: Mode = "inclusive" if written_mode == "inclusive" else "exclusive"
        rules = enumerate(entry.rule for entry in self._entries)
        alike = {i: r for i, r in rules if r and r.condition_text == rule.condition_text}
        found = [i for i, r in alike.items() if rule.action in (None, r.action_in(mode))]
        if not found:
            hint = "".join(f"; rule {i + 1} is '{r.text}'" for i, r in alike.items())
            raise self._draft.refusal(f"there is no rule '{rule.text}'{hint}")
        return found

    def _index(self, number: int, highest: int) -> int:
        if not 1 <= number <= highest:
            choice = f"pick from 1 to {highest}" if highest else "there are no rules"
            raise self._draft.refusal(f"there is no rule {number}: {choice}")
        return number - 1

    def _parse(self, text: str) -> Rule:
        try:
            return parse_rule(text)
        except RuleError as error:
            raise self._draft.refusal(str(error)) from None
