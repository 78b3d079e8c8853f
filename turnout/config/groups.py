"""Reads the `groups` and `probe` keys, and works out each group's members."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from turnout.config.errors import Problem
from turnout.config.model import Config, Group, Pick
from turnout.config.reader import Entries, Reader, filled, interval, one_of, suggestion
from turnout.config.tree import Value, show_key
from turnout.config.urls import parse_url
from turnout.core.regexes import compile_regex
from turnout.core.text import printable
from turnout.core.verdict import BLOCK, DIRECT

MAX_GROUPS = 256
MAX_TITLE = 200
MAX_PATTERN = 4096
MAX_MEMBERS_DESCRIBED = 8
MAX_SUBSCRIPTIONS = 32
MAX_SUBSCRIPTION_NAME = 30  # leaves room for a member's part of the name

_PICKS: tuple[Pick, ...] = ("fastest", "failover", "manual", "balance")
_KEYS = ("nodes", "match", "exclude", "pick", "every", "url", "tolerance", "title", "selected")
_TOLERANCE = re.compile(r"(\d{1,6}(?:\.\d{1,6})?) *(ms|s)")


class RouteNames(Collection[str]):
    """What can stand for a node. Any `SUBSCRIPTION.x` does, since members come and go."""

    def __init__(self, names: Collection[str], subscriptions: Collection[str]) -> None:
        self._names = dict.fromkeys([*names, *subscriptions])
        self._subscriptions = subscriptions

    def __contains__(self, name: object) -> bool:
        owner, _, slug = str(name).partition(".")
        return name in self._names or (bool(slug) and owner in self._subscriptions)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def web_url(text: str) -> str:
    """The message never repeats it."""
    parse_url(text.strip())
    return text.strip()


def parse_pick(text: str) -> Pick:
    return one_of(*_PICKS)(text)


def check_names(reader: Reader, nodes: Entries, groups: Entries, subscriptions: Entries) -> None:
    """Nodes, groups and subscriptions share one set of names."""
    kinds: dict[str, str] = {}
    for kind, entries in (("node", nodes), ("group", groups), ("subscription", subscriptions)):
        for name, value in entries.items():
            owner, dot, _ = name.partition(".")
            if kinds.setdefault(name, kind) != kind:
                cause = f"already names a {kinds[name]}: give the {kind} another name"
            elif kind == "subscription" and (dot or len(name) > MAX_SUBSCRIPTION_NAME):
                cause = f"cannot name a subscription: use {MAX_SUBSCRIPTION_NAME} characters"
                cause += " at most, and no '.'"
            elif dot and owner in subscriptions:
                cause = f"is kept for the nodes of subscription {show_key(owner)}"
            else:
                continue
            reader.note(value.key_line, f"{show_key(name)} {cause}")
    for label, entries, limit in (
        ("groups", groups, MAX_GROUPS),
        ("subscriptions", subscriptions, MAX_SUBSCRIPTIONS),
    ):
        if len(entries) > limit:
            reader.note([*entries.values()][limit].key_line, f"more than {limit} {label}")


def member_name(text: str) -> str:
    name = filled(text)
    return name.lower() if name.lower() in (DIRECT, BLOCK) else name


def _pattern(text: str) -> str:
    if not 0 < len(text) <= MAX_PATTERN:
        raise ValueError(f"must be a regular expression of up to {MAX_PATTERN} characters")
    try:
        compile_regex(text)
    except ValueError as error:
        raise ValueError(f"is {error}") from None
    return text


def _tolerance(text: str) -> float:
    if found := _TOLERANCE.fullmatch(text.strip().lower()):
        return float(found[1]) / (1000 if found[2] == "ms" else 1)
    raise ValueError("must be a length of time such as 50ms")


def _title(text: str) -> str:
    # Emoji are joined by characters that `isprintable` refuses.
    if len(text) > MAX_TITLE or re.search(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e]", text):
        raise ValueError(f"must be one line of up to {MAX_TITLE} characters")
    return text.strip()


def read_groups(reader: Reader, entries: Entries, names: Collection[str]) -> dict[str, Group]:
    groups = {name: _read_group(reader, name, value, names) for name, value in entries.items()}
    try:
        inner_first(groups)
    except CycleError as error:
        cycle = error.args[1][::-1]
        cause = f"group {show_key(cycle[0])} holds itself, a cycle: {printable(' -> '.join(cycle))}"
        reader.note(groups[cycle[0]].line, cause)
    return groups


def _read_group(reader: Reader, name: str, value: Value, names: Collection[str]) -> Group:
    label = f"group {show_key(name)}"
    keys = {"nodes": value} if isinstance(value.data, list) else reader.section(value, label, _KEYS)
    group = Group(
        nodes=(),
        listed=reader.each(keys.get("nodes"), f"the nodes of {label}", member_name),
        pick=reader.scalar(keys.get("pick"), f"{label}: pick", parse_pick, "fastest"),
        every=reader.scalar(keys.get("every"), f"{label}: every", interval, None),
        url=reader.scalar(keys.get("url"), f"{label}: url", web_url, None),
        match=reader.scalar(keys.get("match"), f"{label}: match", _pattern, None),
        exclude=reader.scalar(keys.get("exclude"), f"{label}: exclude", _pattern, None),
        tolerance=reader.scalar(keys.get("tolerance"), f"{label}: tolerance", _tolerance, None),
        title=reader.scalar(keys.get("title"), f"{label}: title", _title, None),
        selected=reader.scalar(keys.get("selected"), f"{label}: selected", member_name, None),
        line=value.key_line,
    )
    line = keys.get("nodes", value).key_line
    if not group.listed:
        reader.note(line, f"{label} needs `nodes: [NAME, ...]`")
    for member in group.listed:
        if member in (DIRECT, BLOCK):
            if group.pick != "manual":
                reader.note(line, f"{label} can hold {member} only with `pick: manual`")
        elif member not in names:
            hint = suggestion(member, names)
            reader.note(line, f"{label}: there is no node named {show_key(member)}{hint}")
    if group.selected and group.pick != "manual":
        reader.note(keys["selected"].line, f"{label}: selected needs `pick: manual`")
    elif group.selected and not lists(group.listed, group.selected):
        reader.note(keys["selected"].line, f"{label}: selected must be one of its members")
    return group


def lists(listed: Collection[str], member: str) -> bool:
    """Whether `listed` names the member, or the subscription that it would come from."""
    return member in listed or member.partition(".")[0] in listed


def inner_first(groups: Mapping[str, Group]) -> list[str]:
    """The names, each after those of the groups that it holds. Raises `CycleError`."""
    held = {name: [n for n in group.listed if n in groups] for name, group in groups.items()}
    return list(TopologicalSorter(held).static_order())


def with_groups_spelled_out(config: Config) -> Config:
    """With each group's members worked out from `listed` and the subscriptions' nodes."""
    groups = dict(config.groups)
    for name in inner_first(groups):
        group, members = groups[name], _members(config, groups[name])
        chosen = _chosen(config, groups, group, members) if group.pick == "manual" else None
        nodes = dict.fromkeys(node for member in members for node in _nodes_of(groups, member))
        usable: set[str] = set()
        for member in filter(None, [chosen] if group.pick == "manual" else members):
            usable.update(groups[member].usable_nodes if member in groups else [member])
        groups[name] = replace(
            group,
            nodes=tuple(nodes),
            members=members,
            chosen=chosen,
            out_of_use=frozenset(nodes.keys() - usable),
        )
    return replace(config, groups=groups)


def _members(config: Config, group: Group) -> tuple[str, ...]:
    wanted = compile_regex(group.match).search if group.match else lambda _remark: True
    unwanted = compile_regex(group.exclude).search if group.exclude else lambda _remark: False

    def belongs(member: str) -> bool:
        if member not in config.nodes:
            return member in config.groups or member in (DIRECT, BLOCK)
        remark = config.remarks.get(member) or member
        return bool(wanted(remark)) and not unwanted(remark)

    spelled: list[str] = []
    for name in group.listed:
        spelled += config.subscriptions[name].members if name in config.subscriptions else [name]
    return tuple(filter(belongs, dict.fromkeys(spelled)))


def _nodes_of(groups: Mapping[str, Group], member: str) -> tuple[str, ...]:
    if member in groups:
        return groups[member].nodes
    return () if member in (DIRECT, BLOCK) else (member,)


def _chosen(
    config: Config, groups: Mapping[str, Group], group: Group, members: tuple[str, ...]
) -> str | None:
    if group.selected:
        # A whole subscription stands for its fastest node, which a pattern might leave out.
        is_whole = group.selected in config.subscriptions and not (group.match or group.exclude)
        return group.selected if is_whole or group.selected in members else None
    first = next(iter(members), None)
    if first is None or first == group.listed[0]:
        return first
    # Nobody chose to go direct if it is first only since those before it are missing.
    return None if replace(config, groups=groups).follow_choices(first) == DIRECT else first


def why_empty(group: Group) -> str | None:
    """Why the group has no member to use, whatever the nodes' health."""
    if group.chosen or (group.members and group.pick != "manual"):
        return None
    if group.selected:
        return f"its chosen member {group.selected} has gone; choose another"
    if group.members:
        return f"{group.listed[0]} gives it no node, and it goes direct only if you choose that"
    return "no node fits its patterns" if group.match or group.exclude else "it has no nodes"


def group_warnings(config: Config) -> list[str]:
    """The groups in use that patterns or a lost choice leave with no member."""
    warnings = []
    for name in routes_in_use(config):
        group = config.groups.get(name)
        if not group or not (group.match or group.exclude or group.pick == "manual"):
            continue
        if why := why_empty(group):
            cause = f"group {name} refuses its traffic: {why}"
            warnings.append(str(Problem(config.path, group.line, cause)))
    return warnings


def routes_in_use(config: Config) -> list[str]:
    """`routes_named`, with each manual group replaced by its choice."""
    return list(dict.fromkeys(map(config.follow_choices, routes_named(config))))


def routes_named(config: Config) -> list[str]:
    """The selection, and the actions that the active rules spell out."""
    named = [config.selected, *(rule.action for rule in config.active.rules)]
    return list(dict.fromkeys(filter(None, named)))


def describe_group(config: Config, name: str) -> str:
    group = config.groups[name]
    if name in config.subscriptions:
        return f"subscription, fastest of {len(group.nodes)}"
    shown = ", ".join(group.listed[:MAX_MEMBERS_DESCRIBED])
    if hidden := len(group.listed[MAX_MEMBERS_DESCRIBED:]):
        shown += f" and {hidden} more"
    if group.match or group.exclude:
        shown += f" by pattern ({len(group.members)} now)"
    return f"group, {group.pick} of {shown}"
