"""Reads `devices`, and ties each `from:NAME` to what the name stands for."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from turnout.config.reader import Reader
from turnout.config.tree import Value, show_key
from turnout.core.conditions import is_device_name, parse_source
from turnout.core.rules import AllOf, DeviceIs, MacIs, Not, Private, Rule, SourceIn, Test, parts_of
from turnout.core.verdict import BLOCK

RuleKind = Literal["route", "block", "schedule"]


class DeviceRule(NamedTuple):
    source: DeviceIs | MacIs | SourceIn
    kind: RuleKind
    hours: str | None = None
    days: str | None = None


def read_devices(reader: Reader, value: Value | None) -> dict[str, tuple[str, ...]]:
    devices: dict[str, tuple[str, ...]] = {}
    for name, listed in reader.mapping(value, "devices").items():
        if not is_device_name(name):
            reader.note(listed.key_line, bad_name(name))
        elif listed.null or not listed.data:
            reader.note(listed.key_line, f"device {name} needs a MAC, an address or a network")
        devices[name] = tuple(dict.fromkeys(reader.each(listed, f"devices.{name}", parse_id)))
    return devices


def bad_name(name: str) -> str:
    return (
        f"{show_key(name)} cannot name a device: use up to 64 letters, digits, spaces,"
        " apostrophes, '.', '_' and '-', and nothing that looks like an address"
    )


def parse_id(text: str) -> str:
    """The canonical spelling of a MAC, an address or a network."""
    try:
        return str(parse_source(text.strip())).removeprefix("from:")
    except ValueError:
        raise ValueError(
            "must be a MAC such as aa:bb:cc:00:11:22, an address or a network"
        ) from None


def device_rule(rule: Rule) -> DeviceRule | None:
    """What a rule does to one whole device. None if it has any other condition."""
    parts = [part for part in parts_of(rule.condition) if part != Not(Private())]
    times = [str(part) for part in parts if str(part).startswith(("time:", "day:"))]
    match [part for part in parts if str(part) not in times]:
        case [DeviceIs() | MacIs() | SourceIn() as source] if rule.action == BLOCK:
            when = dict(each.split(":", 1) for each in times)
            return DeviceRule(
                source, "schedule" if when else "block", when.get("time"), when.get("day")
            )
        case [DeviceIs() | MacIs() | SourceIn() as source] if not times:
            return DeviceRule(source, "route")
    return None


def is_held_back(rule: Rule, cover: Rule) -> bool:
    """Whether it is a device's route or schedule, which waits for a block of it to be lifted."""
    own, block = device_rule(rule), device_rule(cover)
    return bool(own and block and block.kind == "block" != own.kind and own.source == block.source)


def with_members(rule: Rule, devices: Mapping[str, tuple[str, ...]]) -> Rule:
    def filled(test: Test) -> Test:
        if not isinstance(test, DeviceIs):
            return test
        return DeviceIs(test.name, tuple(map(parse_source, devices.get(test.name, ()))))

    return with_tests(rule, filled) if rule.devices else rule


def with_tests(rule: Rule, change: Callable[[Test], Test]) -> Rule:
    parts = [
        Not(change(part.test)) if isinstance(part, Not) else change(part)
        for part in parts_of(rule.condition)
    ]
    return replace(rule, condition=parts[0] if len(parts) == 1 else AllOf(tuple(parts)))
