"""Edits to the active profile's rules.

They are made on a list in memory and written together, since each change of the text has the
whole file read back.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from turnout.config import edits, summary
from turnout.config.document import Data, Keys
from turnout.config.draft import Draft
from turnout.config.profiles import Scope, is_enabled, read_end, read_rule, show_end
from turnout.config.reader import Reader, whole_number
from turnout.core.durations import show_duration
from turnout.core.grammar import RuleError, parse_rule
from turnout.core.placement import effective_index
from turnout.core.rules import Rule
from turnout.core.slips import refuse_slips
from turnout.core.verdict import Mode


def new_rule(text: str, via: str | None, scope: Scope, typed: bool = False) -> Rule:
    """Raises RuleError, also for an action or a list that is not there."""
    if typed:
        refuse_slips(text)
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
    enabled: bool = True

    @property
    def key(self) -> tuple[str, bool]:
        """A temporary rule and a permanent one never stand in for each other."""
        return self.rule.condition_text if self.rule else "", self.end is not None

    def spelled(self) -> Data:
        text = str(self.rule)
        more: dict[str, Data] = {} if self.end is None else {"until": show_end(self.end)}
        if not self.enabled:
            more["enabled"] = False
        return {"value": text, **more} if more else text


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

    _entries: list[_Entry]
    _off: list[_Entry]
    _known: dict[tuple[str, bool], _Entry]

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._keys = [*draft.active_keys(), "rules"]
        self._scope = draft.scope()
        # So that numbers are those that `st list` shows.
        self._expired = set(_drop_expired_from(draft, self._keys))
        reader = Reader(draft.path)
        self._hold(
            [
                _Entry(
                    read_rule(reader, item),
                    read_end(reader, item),
                    at,
                    enabled=is_enabled(reader, item),
                )
                for at, item in enumerate(draft.rule_items(self._keys))
            ]
        )

    def add(self, edit: edits.AddRule) -> None:
        rule, entries = self._new_rule(edit.rule, edit.via, edit.typed), self._entries
        new = _Entry(rule, None if edit.seconds is None else math.ceil(time.time() + edit.seconds))
        before = 1 if edit.before is None and new.end is not None else edit.before
        if before is None and edit.lift:
            before = self._lifted(rule, self._known.get(new.key))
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
        effect = summary.rule_effect if edit.typed or edit.lift else summary.rule_route
        self._draft.report(what, lambda config: effect(config, rule))

    def change(self, edit: edits.EditRule) -> None:
        entry = self._find_off(edit.rule) or self._entries[self._find(edit.rule)[0]]
        old, text = entry.rule, edit.to
        if text is None:
            if old is None or edit.via is None:
                raise self._draft.refusal("give the rule's new conditions, its action, or both")
            text = old.condition_text
        is_retyped = old is None or text not in (old.text, old.condition_text)
        rule = self._new_rule(text, edit.via, is_retyped)
        if old is not None and rule.action is None:
            rule = replace(rule, action=old.action)
        key = _Entry(rule, entry.end).key
        if entry.enabled and key != entry.key and (twin := self._known.get(key)):
            cause = f"rule {self._label(twin)} is already '{twin.rule}': edit or remove that one"
            raise self._draft.refusal(cause)
        entry.rule, entry.changed = rule, entry.changed or rule != old
        self._known = {each.key: each for each in reversed(self._entries)}
        self._report(f"Changed rule {self._label(entry)} (it was {old or 'not valid'})", entry)

    def switch(self, wanted: str, enabled: bool) -> None:
        entry = self._find_off(wanted, first=enabled) or self._entries[self._find(wanted)[0]]
        if entry.rule is None:
            raise self._draft.refusal(f"rule {self._label(entry)} is not valid: edit or remove it")
        if entry.enabled == enabled:
            state = "on" if enabled else "off"
            self._report(f"Rule {self._label(entry)} is already {state}", entry)
            return
        self.write()
        label, entry.enabled, entry.changed = self._label(entry), enabled, True
        self._hold(self._in_text_order())
        what = f"on rule {self._label(entry)}" if enabled else f"off rule {label}"
        self._report(f"Switched {what}", entry)

    def remove(self, wanted: str) -> None:
        if off := self._find_off(wanted):
            self._off.remove(off)
            self._draft.report(f"Removed {off.rule or 'a rule'}", lambda _: "it was switched off")
            return
        for index in reversed(self._find(wanted)):
            rule = self._entries.pop(index).rule
            what = f"Removed rule {index + 1} ({rule or 'not valid'})"
            self._draft.report(what, summary.unlisted_route)
        self._known = {entry.key: entry for entry in reversed(self._entries)}

    def move(self, wanted: str, to: int) -> None:
        if self._find_off(wanted):
            raise self._draft.refusal("that rule is off: switch it on to move it")
        index = self._find(wanted)[0]
        rule = self._entries[index].rule
        self._move_text(index, self._index(to, len(self._entries)))
        if rule is not None:
            what = f"Moved rule {index + 1} to {to}"
            self._draft.report(what, lambda config: summary.rule_effect(config, rule))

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
        places = sorted(entry.index or 0 for entry in written)
        order = list(range(len(written) + len(self._off)))  # a rule that is off stays in place
        for place, entry in zip(places, written, strict=True):
            order[place], entry.index = entry.index or 0, place
        self._draft.document.reorder(self._keys, order)
        self._known = {entry.key: entry for entry in reversed(wanted)}
        count = summary.rule_count(len(wanted))
        self._draft.report(f"The list has {count} ({what})", summary.unlisted_route)

    def clear(self) -> None:
        self.write()
        if count := len(self._entries) + len(self._off):
            self._draft.document.clear(self._keys)
        self._hold([])
        self._draft.report(f"Removed {summary.rule_count(count)}", summary.unlisted_route)

    def write(self) -> None:
        document, keys = self._draft.document, self._keys
        kept = {
            entry.index: entry for entry in (*self._entries, *self._off) if entry.index is not None
        }
        count = len(self._draft.rule_items(keys))
        document.set_items(keys, {at: e.spelled() for at, e in kept.items() if e.changed})
        document.delete_items(keys, [at for at in range(count) if at not in kept])
        runs: dict[int, list[Data]] = {}
        passed = 0
        for index, entry in enumerate(self._in_text_order()):
            if entry.index is None:
                runs.setdefault(passed, []).append(entry.spelled())
            else:
                passed += 1
            entry.index, entry.changed = index, False
        document.insert_items(keys, runs)

    def _lifted(self, rule: Rule, old: _Entry | None) -> int | None:
        """The number to go before, if the rule would be hidden where it is or at the end."""
        above = self._entries[: self._entries.index(old) if old else None]
        rules = {at: entry.rule for at, entry in enumerate(above) if entry.rule is not None}
        index = effective_index([*rules.values()], rule, self._mode())
        return [*rules][index] + 1 if index < len(rules) else None

    def _mode(self) -> Mode:
        written = (self._draft.text_at([*self._keys[:-1], "mode"]) or "").lower()
        return "inclusive" if written == "inclusive" else "exclusive"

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
        listed = self._in_text_order()
        start, end = (self._entries[at].index or 0 for at in (index, to))
        self._draft.document.move(self._keys, start, end)
        self._entries.insert(to, self._entries.pop(index))
        listed.insert(end, listed.pop(start))
        for at, entry in enumerate(listed):
            entry.index = at

    def _hold(self, entries: list[_Entry]) -> None:
        """Only the rules that are on have numbers."""
        self._entries = [entry for entry in entries if entry.enabled]
        self._off = [entry for entry in entries if not entry.enabled]
        self._known = {entry.key: entry for entry in reversed(self._entries)}

    def _in_text_order(self) -> list[_Entry]:
        """Every rule. A new one stands just above the next that is on, or last."""
        place = math.inf
        places: dict[_Entry, float] = {entry: entry.index or 0 for entry in self._off}
        for entry in reversed(self._entries):
            places[entry] = place = place if entry.index is None else entry.index
        return sorted([*self._entries, *self._off], key=places.__getitem__)

    def _label(self, entry: _Entry) -> str:
        if entry.enabled:
            return str(self._entries.index(entry) + 1)
        return f"off{self._off.index(entry) + 1}"

    def _report(self, what: str, entry: _Entry) -> None:
        if (rule := entry.rule) and entry.enabled:
            self._draft.report(what, lambda config: summary.rule_effect(config, rule))
        else:
            self._draft.report(what, lambda _: f"{rule} is ignored while it is off")

    def _find_off(self, wanted: str, first: bool = False) -> _Entry | None:
        """The rule that is off and is meant. Unless `first`, a like one that is on wins."""
        if not self._off:
            return None
        if wanted.startswith("off") and (number := whole_number(wanted[3:])):
            if number > len(self._off):
                raise self._draft.refusal(f"there is no rule {wanted}")
            return self._off[number - 1]
        try:
            rule = parse_rule(wanted)
        except RuleError:
            return None
        for entry in self._off if first else (*self._entries, *self._off):
            is_alike = entry.rule and entry.rule.condition_text == rule.condition_text
            if entry.rule and is_alike and rule.action in (None, entry.rule.action):
                return None if entry.enabled else entry
        return None

    def _new_rule(self, text: str, via: str | None, typed: bool = False) -> Rule:
        try:
            return new_rule(text, via, self._scope, typed)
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
        mode = self._mode()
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
