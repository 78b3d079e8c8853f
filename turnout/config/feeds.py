"""Lists the lists, geodata and subscriptions that a configuration downloads and keeps fresh.

A subscription's secrets go to private files, never to the download cache.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from turnout.config.groups import routes_named
from turnout.config.lists import list_feeds
from turnout.config.members import members_path, read_members, save_members
from turnout.config.model import GEODATA, Config
from turnout.config.tree import show_key
from turnout.config.urls import parse_url
from turnout.core.errors import BadInput
from turnout.core.private import is_private_host
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.nodes.subscription import MAX_BYTES
from turnout.storage.downloads import DEFAULT_EVERY, DownloadCache, Feed, Record, Remote

PREFIX = "subscription:"
_IF_NODES_ARE_DEAD = "; if its own nodes no longer work, give it `via: direct`"


@dataclass(frozen=True, slots=True)
class _ReceiptCache(DownloadCache):
    def record(self) -> Record:
        """Once the nodes are lost, their receipt counts for nothing."""
        record = DownloadCache.record(self)
        try:
            read_members(self.kind.removeprefix(PREFIX), self.remote.url)
        except ValueError:
            return Record() if record.digest else record
        return record


def subscription_feeds(config: Config) -> list[Feed]:
    return [
        Feed(
            name=PREFIX + name,
            cache=_ReceiptCache(
                PREFIX + name, Remote(each.url, each.every or DEFAULT_EVERY, _via(config, name))
            ),
            limit=MAX_BYTES,
            validate=lambda _receipt: None,
            store_secrets=partial(_store_members, name, each.url),
            if_unreachable=_IF_NODES_ARE_DEAD if each.members and each.via is None else "",
        )
        for name, each in config.subscriptions.items()
        if each.url
    ]


def _store_members(name: str, url: str, download: bytes) -> bytes:
    try:
        save_members(name, url, download)
    except ValueError as error:
        raise ValueError(f"the download cannot be used: {error}") from None
    saved = members_path(name, url).stat()
    return f"{saved.st_ino} {saved.st_mtime_ns}\n".encode()


def _via(config: Config, name: str) -> str | None:
    """The download's route, or None for the rules' own. A first one has no own nodes to use."""
    subscription = config.subscriptions[name]

    def is_own(route: str | None) -> bool:
        route = config.selected if route == TUNNEL else route
        group = config.groups.get(route or "")
        names = group.listed if group else [route or ""]
        return route == name or (bool(names) and all(n.partition(".")[0] == name for n in names))

    if subscription.via is not None:
        return DIRECT if is_own(subscription.via) and not subscription.members else subscription.via
    if is_private_host(parse_url(subscription.url).host):
        return None
    if subscription.members:
        return TUNNEL if config.kill_switch == "lockdown" and is_own(TUNNEL) else None
    if is_own(TUNNEL):
        return DIRECT
    return TUNNEL if any(map(is_own, routes_named(config))) else None


def feeds_of(config: Config, also: Collection[str] = ()) -> list[Feed]:
    """`also` may name geodata that no rule uses."""
    return [*subscription_feeds(config), *list_feeds(config, also)]


def feeds_named(config: Config, names: Collection[str]) -> list[Feed]:
    """Those in use if no name is given. A list's name needs no `list:`."""
    if not names:
        return feeds_of(config)
    feeds = {feed.name: feed for feed in feeds_of(config, GEODATA)}
    chosen = {}
    for name in names:
        if feed := feeds.get(f"list:{name}") or feeds.get(name) or feeds.get(PREFIX + name):
            chosen[feed.name] = feed
        elif name not in GEODATA and name.removeprefix("list:") not in config.lists:
            raise BadInput(f"there is no list named {show_key(name)}; see `turnout list show`")
    return list(chosen.values())
