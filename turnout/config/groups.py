"""Reads the `groups` and `probe` keys, and works out each group's members."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from turnout.config.model import Config, Group, Pick
from turnout.config.reader import Entries, Reader, filled, interval, one_of, suggestion
from turnout.config.tree import show_key
from turnout.config.urls import parse_url

MAX_GROUPS = 256
MAX_SUBSCRIPTIONS = 32
MAX_SUBSCRIPTION_NAME = 30  # leaves room for a member's part of the name

_PICKS: tuple[Pick, ...] = ("fastest", "failover")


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


def read_groups(reader: Reader, entries: Entries, names: Collection[str]) -> dict[str, Group]:
    groups = {}
    for name, value in entries.items():
        label = f"group {show_key(name)}"
        keys = {"nodes": value}
        if not isinstance(value.data, list):
            keys = reader.section(value, label, ("nodes", "pick", "every", "url"))
        listed = reader.each(keys.get("nodes"), f"the nodes of {label}", filled)
        line = keys.get("nodes", value).key_line
        if not listed:
            reader.note(line, f"{label} needs `nodes: [NAME, ...]`")
        for member in listed:
            if member in entries:
                reader.note(line, f"{label} cannot hold the group {show_key(member)}: list nodes")
            elif member not in names:
                hint = suggestion(member, names)
                reader.note(line, f"{label}: there is no node named {show_key(member)}{hint}")
        groups[name] = Group(
            nodes=listed,
            pick=reader.scalar(keys.get("pick"), f"{label}: pick", parse_pick, "fastest"),
            every=reader.scalar(keys.get("every"), f"{label}: every", interval, None),
            url=reader.scalar(keys.get("url"), f"{label}: url", web_url, None),
            listed=listed,
        )
    return groups


def with_groups_spelled_out(config: Config) -> Config:
    """With each group's `nodes` worked out from `listed` and the subscriptions' members."""
    groups, subscriptions = {}, config.subscriptions
    for name, group in config.groups.items():
        spelled = (
            member
            for listed in group.listed
            for member in (subscriptions[listed].members if listed in subscriptions else [listed])
        )
        nodes = tuple(dict.fromkeys(member for member in spelled if member in config.nodes))
        groups[name] = replace(group, nodes=nodes)
    return replace(config, groups=groups)


def routes_named(config: Config) -> list[str]:
    """The selection, and the actions that the active rules spell out."""
    named = [config.selected, *(rule.action for rule in config.active.rules)]
    return list(dict.fromkeys(filter(None, named)))


def describe_group(config: Config, name: str) -> str:
    group = config.groups[name]
    if name in config.subscriptions:
        return f"subscription, fastest of {len(group.nodes)}"
    return f"group, {group.pick} of {', '.join(group.listed)}"
