"""Edits that name a device, and that route, block or schedule all its traffic."""

import math
import time

from turnout.config import edits, summary
from turnout.config.devices import (
    RuleKind,
    bad_name,
    device_rule,
    parse_id,
    with_members,
    with_tests,
)
from turnout.config.document import Data
from turnout.config.draft import Draft
from turnout.config.loader import no_such
from turnout.config.profiles import is_enabled, read_rule, show_end
from turnout.config.reader import Reader
from turnout.config.rule_edits import drop_expired, new_rule, refuse_if_used
from turnout.config.tree import show_key
from turnout.core.conditions import is_device_name, parse_source
from turnout.core.durations import show_duration
from turnout.core.grammar import RuleError
from turnout.core.rules import DeviceIs, MacIs, OwnerIs, Rule, Test, parts_of
from turnout.core.verdict import BLOCK


def put(draft: Draft, edit: edits.SetDevice) -> None:
    name, old, known = edit.name.strip(), edit.replaces, draft.scope().devices
    if not is_device_name(name):
        raise draft.refusal(bad_name(name))
    ids = list(dict.fromkeys(_parse_id(draft, each) for each in edit.ids))
    if not ids:
        raise draft.refusal(f"device {name} needs a MAC, an address or a network")
    if old is not None and old not in known:
        raise draft.refusal(no_such("device", old, known))
    if name in known and name != old and not set(known[name]) <= set(ids):
        raise draft.refusal(f"another device is already named {name}: pick another name")
    if known.get(name) != tuple(ids):
        draft.set(["devices", name], ids[0] if len(ids) == 1 else [*ids])
    if old is not None and old != name:
        draft.document.delete(["devices", old])
        _replace_in_rules(draft, DeviceIs(old), DeviceIs(name))
    draft.report(f"Named {', '.join(ids)} {name}", lambda _: f"rules can say {DeviceIs(name)}")


def remove(draft: Draft, name: str) -> None:
    if name not in (known := draft.entries(["devices"])):
        raise draft.refusal(no_such("device", name, known))
    if len(ids := draft.scope().devices[name]) == 1:
        _replace_in_rules(draft, DeviceIs(name), parse_source(ids[0]))
    refuse_if_used(draft, f"device {name}", lambda rule: DeviceIs(name) in rule.devices, "remove")
    draft.document.delete(["devices", name])
    draft.report(f"Forgot the name {name}", lambda _: "its traffic goes as before")


def route(draft: Draft, edit: edits.RouteDevice) -> None:
    if edit.via is not None and edit.via.lower() == BLOCK:
        block(draft, edits.BlockDevice(edit.device))
        return
    rules = _DeviceRules(draft, edit.device)
    rules.drop("route")
    if edit.via is None:
        draft.report(f"{rules.label} has no route of its own", lambda _: "it follows the rules")
        return
    at = rules.place_for_route()
    rules.add(at, "not private", edit.via)
    for rule in rules.blocks_from(at + 1):
        draft.report(
            f"{rules.label} now passes the rule '{rule}'",
            lambda _: "move that rule higher to keep it for this device",
        )


def block(draft: Draft, edit: edits.BlockDevice) -> None:
    rules = _DeviceRules(draft, edit.device)
    rules.drop("block")
    if edit.blocked:
        rules.add(0, "", BLOCK, edit.seconds)
    else:
        draft.report(f"Lifted the block of {rules.label}", lambda _: "its other rules apply again")


def schedule(draft: Draft, edit: edits.ScheduleDevice) -> None:
    rules = _DeviceRules(draft, edit.device)
    rules.drop("schedule")
    given = {"time": edit.hours, "day": edit.days}
    words = [f"{key}:{''.join(value.split())}" for key, value in given.items() if value]
    if words:
        rules.add(0, " ".join(words), BLOCK)
    else:
        draft.report(f"{rules.label} has no schedule", lambda _: "its other rules always apply")


class _DeviceRules:
    """The active profile's rules, as they bear on one device."""

    def __init__(self, draft: Draft, device: str) -> None:
        self._draft, self._keys = draft, [*draft.active_keys(), "rules"]
        known = draft.scope().devices
        if device not in known:
            if is_device_name(device):
                raise draft.refusal(no_such("device", device, known))
            written = _parse_id(draft, device)
            device = next((name for name, ids in known.items() if ids == (written,)), written)
        self.label = device
        self._source = DeviceIs(device) if device in known else parse_source(device)
        self._spellings = {self._source, *map(parse_source, known.get(device, ()))}
        drop_expired(draft)

    def drop(self, kind: RuleKind) -> None:
        found = enumerate(rule and device_rule(rule) for rule in self._rules())
        doomed = [
            at for at, own in found if own and own.kind == kind and own.source in self._spellings
        ]
        self._draft.document.delete_items(self._keys, doomed)

    def add(self, at: int, conditions: str, via: str, seconds: float | None = None) -> None:
        try:
            rule = new_rule(f"{self._source} {conditions}", via, self._draft.scope())
        except RuleError as error:
            raise self._draft.refusal(str(error)) from None
        item: Data = rule.text
        if seconds is not None:
            item = {"value": rule.text, "until": show_end(math.ceil(time.time() + seconds))}
        self._draft.document.insert_items(self._keys, {at: [item]})
        number = len([*filter(None, self._rules()[:at])]) + 1
        what = f"Added rule {number}" + (f" for {show_duration(seconds)}" if seconds else "")
        self._draft.report(what, lambda config: summary.rule_route(config, rule))

    def place_for_route(self) -> int:
        """Above the first rule that would route it, but for exceptions made for this device."""
        rules = self._rules()
        for at, rule in enumerate(rules):
            is_general = rule and self._spellings.isdisjoint(parts_of(rule.condition))
            if rule and is_general and rule.action != BLOCK and self._may_hold(rule):
                return at
        return len(rules)

    def blocks_from(self, at: int) -> list[Rule]:
        return [r for r in self._rules()[at:] if r and r.action == BLOCK and self._may_hold(r)]

    def _may_hold(self, rule: Rule) -> bool:
        """False for a rule about this machine's programs, or about a device with another MAC."""
        known = self._draft.scope().devices if rule.devices else {}
        own = {each for each in self._spellings if not isinstance(each, DeviceIs)}
        for part in parts_of(with_members(rule, known).condition):
            if isinstance(part, OwnerIs):
                return False
            others = part.members if isinstance(part, DeviceIs) else [part]
            if all(isinstance(each, MacIs) for each in (*own, *others)) and own.isdisjoint(others):
                return False
        return True

    def _rules(self) -> list[Rule | None]:
        """None for one that is switched off, or not valid."""
        reader, items = Reader(self._draft.path), self._draft.rule_items(self._keys)
        return [read_rule(reader, item) if is_enabled(reader, item) else None for item in items]


def _parse_id(draft: Draft, text: str) -> str:
    try:
        return parse_id(text)
    except ValueError as error:
        raise draft.refusal(f"{show_key(text)} {error}") from None


def _replace_in_rules(draft: Draft, before: DeviceIs, after: Test) -> None:
    for keys in draft.rule_lists():
        for at, item in enumerate(draft.rule_items(keys)):
            rule = read_rule(Reader(draft.path), item)
            if rule is not None and before in rule.devices:
                text = with_tests(rule, lambda test: after if test == before else test).text
                if isinstance(item.data, dict) and "value" in item.data:
                    draft.set([*keys, at, "value"], text)
                else:
                    draft.document.set_items(keys, {at: text})
