"""Lists the lists, geodata and subscriptions that a configuration downloads and keeps fresh.

A subscription's secrets go to private files, never to the download cache.
"""

import hashlib
import os
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

from turnout import __version__
from turnout.config.groups import routes_named
from turnout.config.lists import list_feeds
from turnout.config.members import exclusion, save_members, stored_or_empty
from turnout.config.model import GEODATA, Config, Subscription
from turnout.config.own_ports import OwnPorts
from turnout.config.tree import show_key
from turnout.config.urls import parse_url
from turnout.core.errors import BadInput
from turnout.core.private import is_private_host
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL
from turnout.nodes.subscription import MAX_BYTES
from turnout.storage.downloads import DownloadCache, Feed, Provider, Record, Remote
from turnout.storage.paths import state_dir
from turnout.storage.private import read_private, write_private

PREFIX = "subscription:"
# Panels serve share links to an agent that they do not know, unless they admit only known ones.
# Marzban serves links to v2rayN before 6.40, and Xboard adds Hysteria2 from 6.31.
AGENTS = tuple(
    f"{known}turnout/{__version__}" for known in ("", "v2rayN/6.39 ", "clash.meta/1.19.0 ")
)
_device_key_lock = threading.Lock()
_IF_NODES_ARE_DEAD = "; if its own nodes no longer work, give it `via: direct`"


@dataclass(frozen=True, slots=True)
class _ReceiptCache(DownloadCache):
    def record(self) -> Record:
        """Once the nodes are lost, their receipt counts for nothing."""
        record = DownloadCache.record(self)
        has_nodes = stored_or_empty(self.kind.removeprefix(PREFIX), self.remote.url).members
        return Record() if record.digest and not has_nodes else record


def subscription_feeds(config: Config) -> list[Feed]:
    return [_feed(config, name) for name, each in config.subscriptions.items() if each.url]


def _feed(config: Config, name: str) -> Feed:
    each = config.subscriptions[name]
    stored = stored_or_empty(name, each.url)
    agents = sorted(
        AGENTS, key=lambda agent: agent.partition("/")[0] != stored.agent.partition("/")[0]
    )
    remote = Remote(each.url, each.interval(stored.account), _via(config, name))
    return Feed(
        name=PREFIX + name,
        cache=_ReceiptCache(PREFIX + name, remote),
        limit=MAX_BYTES,
        validate=lambda _receipt: None,
        provider=Provider(
            agents=[each.user_agent] if each.user_agent else agents,
            headers=partial(_headers, each),
            store=partial(_store_members, config, name),
        ),
        if_unreachable=_IF_NODES_ARE_DEAD if each.members and each.via is None else "",
    )


def _headers(subscription: Subscription) -> dict[str, str]:
    device_id = subscription.device_id
    if device_id is True:
        device_id = _made_up_device_id(parse_url(subscription.url).host)
    return {**subscription.headers, **({"X-Hwid": device_id} if device_id else {})}


def _made_up_device_id(host: str) -> str:
    """Lasts, differs for each provider, and says nothing about the machine."""
    path = state_dir() / "subscriptions" / "device-1.key"
    with _device_key_lock:
        if not path.exists():
            write_private(path, os.urandom(32))
        return hashlib.blake2s(host.encode(), key=read_private(path)[:32]).hexdigest()[:32]


def _store_members(
    config: Config, name: str, download: bytes, headers: Mapping[str, str], agent: str
) -> bytes:
    each, own = config.subscriptions[name], OwnPorts(config.proxy, config.dns)
    try:
        stored = save_members(
            name,
            each.url,
            download,
            headers,
            agent,
            is_excluded=exclusion(each.match, each.exclude),
            own_ports=own,
        )
    except ValueError as error:
        raise ValueError(f"the download cannot be used: {error}") from None
    return f"{stored.changed}\n".encode()


def _via(config: Config, name: str) -> str | None:
    """The download's route, or None for the rules' own. A first one has no own nodes to use."""
    subscription = config.subscriptions[name]

    def is_own(route: str | None) -> bool:
        route = config.selected if route == TUNNEL else route
        route = config.follow_choices(route or "")
        sources = {each.partition(".")[0] for each in _sources(config, route)}
        group = config.groups.get(route)
        return sources == {name} or bool(name in sources and group and not group.usable_nodes)

    if subscription.via is not None:
        return DIRECT if is_own(subscription.via) and not subscription.members else subscription.via
    if is_private_host(parse_url(subscription.url).host):
        return None
    if subscription.members:
        return TUNNEL if config.kill_switch == "lockdown" and is_own(TUNNEL) else None
    if is_own(TUNNEL):
        return DIRECT
    return TUNNEL if any(map(is_own, routes_named(config))) else None


def _sources(config: Config, route: str) -> set[str]:
    """The nodes and subscriptions that a route draws on, through any groups."""
    seen, pending = set(), [route]
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += config.groups[name].listed if name in config.groups else ()
    groups = config.groups.keys() - config.subscriptions.keys()
    return seen - groups - {DIRECT, BLOCK}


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
