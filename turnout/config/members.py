"""The nodes that subscriptions gave, kept in the state folder so that they load offline."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import msgspec

from turnout.config.errors import ConfigError
from turnout.config.groups import with_groups_spelled_out
from turnout.config.model import Config, Group
from turnout.config.tree import parse_tree
from turnout.nodes.links import LinkError, parse_link
from turnout.nodes.subscription import Entry, name_entries, read_subscription
from turnout.storage.paths import state_dir
from turnout.storage.private import read_private, write_private

VERSION: Final = 1


class Stored(msgspec.Struct, frozen=True):
    version: int
    members: dict[str, tuple[str, str]]  # by slug: the remark and the link
    skipped: str = ""

    def __repr__(self) -> str:
        return f"Stored({len(self.members)} members)"

    def entries(self) -> dict[str, Entry]:
        """Without any that this version of Turnout no longer accepts."""
        entries = {}
        for slug, (remark, link) in self.members.items():
            try:
                entries[slug] = Entry(remark, parse_link(link), link)
            except LinkError:
                continue
        return entries


def members_path(name: str, url: str) -> Path:
    digest = hashlib.sha256(f"{name} {url}".encode()).hexdigest()[:24]
    return state_dir() / "subscriptions" / f"{digest}.json"


def read_members(name: str, url: str) -> Stored:
    """Raises a ValueError that says why there are none."""
    try:
        stored = msgspec.json.decode(read_private(members_path(name, url)), type=Stored)
    except FileNotFoundError:
        raise ValueError("it has not been downloaded yet") from None
    except OSError as error:
        raise ValueError(f"its saved nodes cannot be read: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError):
        raise ValueError("its saved nodes are damaged") from None
    if stored.version != VERSION:
        raise ValueError("its nodes were saved by another version of Turnout")
    return stored


def save_members(name: str, url: str, download: bytes) -> None:
    """Raises ValueError for a download with no nodes, or OSError, and the old ones then stay."""
    contents = read_subscription(download, _read_yaml)
    try:
        before = read_members(name, url)
    except ValueError:
        before = Stored(VERSION, {})
    named = name_entries(contents.entries, before.entries())
    members = {slug: (entry.remark, entry.link) for slug, entry in named.items()}
    data = msgspec.json.encode(Stored(VERSION, members, contents.skipped))
    if data != msgspec.json.encode(before):
        write_private(members_path(name, url), data)


def with_members(config: Config) -> Config:
    """With each subscription's nodes as last saved. `config` itself if nothing has changed."""
    stale = {member for each in config.subscriptions.values() for member in each.members}
    nodes = {name: node for name, node in config.nodes.items() if name not in stale}
    groups, subscriptions = dict(config.groups), {}
    remarks: dict[str, str] = {}
    for name, subscription in config.subscriptions.items():
        try:
            stored = read_members(name, subscription.url)
        except ValueError as error:
            found, problem = {}, str(error)
        else:
            found = {f"{name}.{slug}": entry for slug, entry in stored.entries().items()}
            problem = stored.skipped
            if lost := len(stored.members) - len(found):
                problem = f"{lost} of its saved nodes cannot be used; run `turnout node update`"
        nodes |= {member: entry.node for member, entry in found.items()}
        remarks |= {member: entry.remark for member, entry in found.items()}
        groups[name] = Group(tuple(found), listed=tuple(found))
        subscriptions[name] = replace(subscription, members=tuple(found), problem=problem)
    new = replace(config, nodes=nodes, groups=groups, subscriptions=subscriptions, remarks=remarks)
    new = with_groups_spelled_out(new)
    return config if new == config else new


def _read_yaml(text: str) -> Any:
    try:
        return parse_tree(text.replace("!<str> ", "!!str "), Path("subscription")).plain()
    except ConfigError as error:
        first = error.problems[0]
        raise ValueError(f"it is not valid Clash YAML: line {first.line}: {first.cause}") from None
