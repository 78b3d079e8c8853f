"""Reads `split_tunnel`, `profiles` and `presets`, and drops temporary rules that have ended."""

import time
from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache

from turnout.config.devices import with_members
from turnout.config.document import Data
from turnout.config.edits import ProfileContents
from turnout.config.model import Config, OffRule, Profile
from turnout.config.reader import Entries, Reader, as_text, boolean, one_of, suggestion
from turnout.config.tree import Value
from turnout.core.circumstances import networks_in
from turnout.core.grammar import RuleError, parse_rule, parse_typed
from turnout.core.rules import Rule
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Mode

BUILT_IN_ACTIONS = (DIRECT, BLOCK, TUNNEL)
DEFAULT_PROFILE = "default"  # what commands call `split_tunnel`
ENGINES = ("xray", "sing-box", "wireguard")

PROFILE_KEYS = ("enabled", "mode", "rules", "engines")
_MODES: tuple[Mode, ...] = ("exclusive", "inclusive")
_TYPED_KEYS = ("value", "type", "until", "enabled")

_parse_rule = lru_cache(maxsize=2048)(parse_rule)  # an edit reads every rule twice more

CATEGORIES = (
    *("browser", "messaging", "email", "office", "development", "media", "graphics", "game"),
    *("file-sharing", "network", "system", "other"),
)


@dataclass(frozen=True, slots=True)
class Scope:
    """What rules may refer to."""

    nodes: Collection[str]
    any_action: bool = False  # for a caller that checks actions itself
    lists: Collection[str] = ()
    devices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    networks: Collection[str] = ()

    def objection(self, rule: Rule) -> str | None:
        action = rule.action
        is_known = action in BUILT_IN_ACTIONS or action in self.nodes
        if action and not self.any_action and not is_known:
            hint = suggestion(action, [*BUILT_IN_ACTIONS, *self.nodes])
            return f"the action '{action}' is not direct, block, tunnel or a node's name{hint}"
        for device in rule.devices:
            if device.name not in self.devices:
                hint = suggestion(device.name, self.devices) or ": name it under Devices first"
                return f"there is no device named '{device.name}'{hint}"
        for name in networks_in(rule.condition):
            if name not in self.networks:
                hint = (
                    suggestion(name, self.networks) or f": there, run `turnout network name {name}`"
                )
                return f"there is no network named '{name}'{hint}"
        for name in rule.sets:
            kind, _, key = name.partition(":")
            if kind == "list" and key not in self.lists:
                hint = suggestion(key, self.lists) or f": add `{key}: PATH` under `lists:`"
                return f"there is no list named '{key}'{hint}"
        return None


def read_profiles(reader: Reader, value: Value | None, scope: Scope) -> dict[str, Profile]:
    entries = reader.mapping(value, "profiles")
    if reserved := entries.get(DEFAULT_PROFILE):
        reader.note(reserved.key_line, "`default` means split_tunnel: give this another name")
    return {n: read_profile(reader, each, f"profiles.{n}", scope) for n, each in entries.items()}


def read_profile(reader: Reader, value: Value | None, label: str, scope: Scope) -> Profile:
    entries = reader.section(value, label, PROFILE_KEYS)
    profile = replace(
        _read_rules(reader, entries.get("rules"), label, scope),
        enabled=reader.scalar(entries.get("enabled"), f"{label}.enabled", boolean, True),
        mode=_read_mode(reader, entries, label, "exclusive"),
    )
    engines = {}
    for engine, block in reader.section(
        entries.get("engines"), f"{label}.engines", ENGINES
    ).items():
        place = f"{label}.engines.{engine}"
        own = reader.section(block, place, ("mode", "rules"))
        found = _read_rules(reader, own["rules"], place, scope) if "rules" in own else profile
        mode = _read_mode(reader, own, place, profile.mode)
        engines[engine] = replace(found, enabled=profile.enabled, mode=mode)
    deciding = entries.get("mode" if profile.enabled else "enabled", value)
    return replace(profile, engines=engines, mode_line=deciding.key_line if deciding else 1)


def contents_of(profile: Profile) -> ProfileContents:
    """What a copy holds: all but the temporary rules."""
    lasting = [at for at in range(len(profile.rules)) if at not in profile.ends]
    rules = [profile.rules[at].text for at in lasting]
    off = [(bisect_left(lasting, e.index), e.rule.text) for e in profile.off if e.end is None]
    engines = {name: contents_of(engine) for name, engine in profile.engines.items()}
    return ProfileContents(profile.enabled, profile.mode, rules, engines, off)


def spelled(contents: ProfileContents) -> dict[str, Data]:
    data: dict[str, Data] = {} if contents.enabled else {"enabled": False}
    data |= {"mode": contents.mode, "rules": _spelled_rules(contents)}
    engines: dict[str, Data] = {}
    for name, engine in contents.engines.items():
        # An engine without rules of its own keeps following the profile's.
        rules = _spelled_rules(engine)
        own: dict[str, Data] = {} if rules == data["rules"] else {"rules": rules}
        engines[name] = {"mode": engine.mode, **own}
    return data | {"engines": engines} if engines else data


def _spelled_rules(contents: ProfileContents) -> list[Data]:
    items: list[Data] = [*contents.rules]
    for index, text in reversed(contents.off):
        items.insert(index, {"value": text, "enabled": False})
    return items


def is_enabled(reader: Reader, item: Value) -> bool:
    enabled = item.data.get("enabled") if isinstance(item.data, dict) else None
    if enabled is None or enabled.null:
        return True
    return reader.scalar(enabled, "a rule's `enabled`", boolean, True)


def read_end(reader: Reader, item: Value) -> float | None:
    """When a temporary rule ends."""
    until = item.data.get("until") if isinstance(item.data, dict) else None
    if until is None or until.null:
        return None
    return reader.scalar(until, "a rule's `until`", parse_end, None)


def read_rule(reader: Reader, item: Value) -> Rule | None:
    try:
        if isinstance(item.data, dict) and not item.data.keys().isdisjoint(_TYPED_KEYS):
            return _read_typed(reader, item)
        text = as_text(item).data
        if isinstance(text, str) and not item.null:
            return _parse_rule(text)
    except RuleError as error:
        reader.note(item.line, f"{error}{_yaml_hint(item)}")
        return None
    cause = "is empty" if item.null else "must be one line of text; put it in quotes"
    reader.note(item.line, f"this rule {cause}")
    return None


def _read_mode(reader: Reader, entries: Entries, label: str, default: Mode) -> Mode:
    return reader.scalar(entries.get("mode"), f"{label}.mode", one_of(*_MODES), default)


def _read_rules(reader: Reader, value: Value | None, label: str, scope: Scope) -> Profile:
    if value is None:
        return Profile()
    if not isinstance(value.data, list):
        reader.note(value.line, f"{label}.rules must be a list: start each rule with '- '")
        return Profile()
    rules: list[Rule] = []
    off: list[OffRule] = []
    lines, ends, expired, now = [], {}, 0, time.time()
    for item in value.data:
        end = read_end(reader, item)
        if end is not None and end <= now:
            expired += 1
        elif (rule := read_rule(reader, item)) is not None:
            if objection := scope.objection(rule):
                reader.note(item.line, objection)
            if not is_enabled(reader, item):
                off.append(OffRule(rule, len(rules), item.line, end))
                continue
            if end is not None:
                ends[len(rules)] = end
            rules.append(with_members(rule, scope.devices))
            lines.append(item.line)
    return Profile(
        rules=tuple(rules), lines=tuple(lines), ends=ends, expired=expired, off=tuple(off)
    )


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


def parse_category(text: str) -> str:
    word = text.strip().lower()
    for spelling in (word, word.removesuffix("s")):
        if spelling in CATEGORIES:
            return spelling
    raise ValueError(f"must be one of {', '.join(CATEGORIES)}{suggestion(word, CATEGORIES)}")


def read_presets(reader: Reader, value: Value | None) -> dict[str, tuple[str, ...]]:
    presets = {}
    for name, listed in reader.mapping(value, "presets").items():
        if listed.null or not listed.data:
            reader.note(listed.key_line, f"presets.{name} needs categories, such as [browser]")
        presets[name] = reader.each(listed, f"presets.{name}", parse_category)
    return presets


def parse_end(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError("must be a date and time such as 2030-01-31T18:00:00Z") from None
    if moment.tzinfo is None:
        raise ValueError("needs a time and its zone, as in 2030-01-31T18:00:00Z (Z is UTC)")
    return moment.timestamp()


def show_end(end: float) -> str:
    return datetime.fromtimestamp(end, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def next_end(config: Config) -> float | None:
    profiles = _profiles(config)
    ends = [end for profile in profiles for end in profile.ends.values()]
    ends += [each.end for profile in profiles for each in profile.off if each.end is not None]
    return min(ends, default=None)


def lists_expired(config: Config) -> bool:
    """Whether the file still held rules that had ended when it was read."""
    return any(profile.expired for profile in _profiles(config))


def without_expired(config: Config, now: float) -> Config:
    profiles = {name: _unexpired(profile, now) for name, profile in config.profiles.items()}
    return replace(config, split_tunnel=_unexpired(config.split_tunnel, now), profiles=profiles)


def _profiles(config: Config) -> list[Profile]:
    return [config.split_tunnel, *config.profiles.values()]


def _unexpired(profile: Profile, now: float) -> Profile:
    ends = profile.ends
    kept = [at for at in range(len(profile.rules)) if at not in ends or ends[at] > now]
    off = [each for each in profile.off if each.end is None or each.end > now]
    return replace(
        profile,
        rules=tuple(profile.rules[at] for at in kept),
        lines=tuple(profile.lines[at] for at in kept),
        ends={new: ends[at] for new, at in enumerate(kept) if at in ends},
        expired=profile.expired + len(profile.rules) - len(kept) + len(profile.off) - len(off),
        off=tuple(replace(each, index=bisect_left(kept, each.index)) for each in off),
        engines={name: _unexpired(engine, now) for name, engine in profile.engines.items()},
    )
