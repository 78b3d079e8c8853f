"""Reads the `groups`, `subscriptions` and `probe` keys, and reports on their members."""

from collections.abc import Collection, Iterator

from turnout.config.errors import Problem
from turnout.config.model import Config, Group, Pick, Subscription
from turnout.config.reader import Entries, Reader, filled, interval, one_of, suggestion
from turnout.config.tree import Value, show_key
from turnout.config.urls import parse_url
from turnout.core.verdict import DIRECT, TUNNEL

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


def read_subscriptions(
    reader: Reader, entries: Entries, names: Collection[str]
) -> dict[str, Subscription]:
    return {name: _subscription(reader, name, value, names) for name, value in entries.items()}


def _subscription(reader: Reader, name: str, value: Value, names: Collection[str]) -> Subscription:
    label = f"subscription {show_key(name)}"
    keys = {} if value.null else {"url": value}
    if isinstance(value.data, dict):
        keys = reader.section(value, label, ("url", "every", "via"))
    if "url" not in keys:
        reader.note(value.key_line, f"{label} needs a URL")
    via = reader.scalar(keys.get("via"), f"{label}: via", filled, None)
    if via is not None and via.lower() in (DIRECT, TUNNEL):
        via = via.lower()
    elif via is not None and via not in names:
        reader.note(keys["via"].line, f"{label}: via must be direct, tunnel, a node or a group")
    plain = Subscription(reader.scalar(keys.get("url"), label, web_url, ""))
    every = reader.scalar(keys.get("every"), f"{label}: every", interval, plain.every)
    return Subscription(plain.url, every, via, value.key_line)


def member_warnings(config: Config) -> list[str]:
    """What subscriptions lack, and the names in use that they no longer have."""
    warnings = []
    for name, subscription in config.subscriptions.items():
        causes = [subscription.problem] if subscription.problem else []
        for gone in routes_named(config):
            if subscription.members and gone.startswith(f"{name}.") and gone not in config.nodes:
                causes.append(f"it has no node {gone} now, so what is sent there is refused")
        for group_name, group in config.groups.items():
            for gone in group.listed if subscription.members else ():
                if gone.startswith(f"{name}.") and gone not in config.nodes:
                    causes.append(f"it has no node {gone} now, so {group_name} does without it")
        warnings += [
            str(Problem(config.path, subscription.line, f"subscription {name}: {cause}"))
            for cause in causes
        ]
    return warnings


def routes_named(config: Config) -> list[str]:
    """The selection, and the actions that the active rules spell out."""
    named = [config.selected, *(rule.action for rule in config.active.rules)]
    return list(dict.fromkeys(filter(None, named)))


def describe_group(config: Config, name: str) -> str:
    group = config.groups[name]
    if name in config.subscriptions:
        return f"subscription, fastest of {len(group.nodes)}"
    return f"group, {group.pick} of {', '.join(group.listed)}"
