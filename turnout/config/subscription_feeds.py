"""Subscriptions as things to download. Their secrets go to private files, never to the shelf."""

from dataclasses import dataclass
from functools import partial

from turnout.config.group_reports import routes_named
from turnout.config.model import Config, Remote
from turnout.config.urls import parse_url
from turnout.core.private import is_private_host
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.nodes.subscription import MAX_BYTES
from turnout.storage.downloads import Feed, Record, Shelf
from turnout.storage.members import members_path, read_members, save_members

PREFIX = "subscription:"
_IF_NODES_ARE_DEAD = "; if its own nodes no longer work, give it `via: direct`"


@dataclass(frozen=True, slots=True)
class _ReceiptShelf(Shelf):
    def record(self) -> Record:
        """Once the nodes are lost, their receipt counts for nothing."""
        record = Shelf.record(self)
        try:
            read_members(self.kind.removeprefix(PREFIX), self.remote.url)
        except ValueError:
            return Record() if record.digest else record
        return record


def subscription_feeds(config: Config) -> list[Feed]:
    return [
        Feed(
            name=PREFIX + name,
            shelf=_ReceiptShelf(PREFIX + name, Remote(each.url, each.every, _via(config, name))),
            limit=MAX_BYTES,
            vet=lambda _receipt: None,
            absorb=partial(_absorb, name, each.url),
            if_unreachable=_IF_NODES_ARE_DEAD if each.members and each.via is None else "",
        )
        for name, each in config.subscriptions.items()
    ]


def _absorb(name: str, url: str, download: bytes) -> bytes:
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
