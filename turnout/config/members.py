"""The nodes that subscriptions gave, kept in the state folder so that they load offline."""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec import structs

from turnout.config.errors import ConfigError
from turnout.config.groups import with_groups_spelled_out
from turnout.config.model import Config, Group, Subscription
from turnout.config.own_ports import OwnPorts
from turnout.config.tree import parse_tree
from turnout.config.urls import parse_url
from turnout.core.private import is_private_host
from turnout.core.regexes import compile_regex
from turnout.nodes.account import Account, read_account
from turnout.nodes.links import LinkError, parse_link
from turnout.nodes.notices import Origin, fit_to_show
from turnout.nodes.subscription import (
    MAX_NODES,
    Contents,
    Entry,
    name_entries,
    read_subscription,
    split_notices,
)
from turnout.storage.paths import state_dir
from turnout.storage.private import read_private, write_private

VERSION: Final = 1

_ALL_EXCLUDED = "its `match` or `exclude` leaves none of its nodes"


class Stored(msgspec.Struct, frozen=True):
    version: int
    members: dict[str, tuple[str, str]]  # by slug: the remark and the link
    skipped: str = ""
    changed: float = 0.0  # when the members last did
    agent: str = ""  # the User-Agent that they were served to
    account: Account = Account()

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


def stored_or_empty(name: str, url: str) -> Stored:
    try:
        return read_members(name, url)
    except ValueError:
        return Stored(VERSION, {})


def save_members(
    name: str,
    url: str,
    download: bytes,
    headers: Mapping[str, str] | None = None,
    agent: str = "",
    *,
    is_excluded: Callable[[str], bool] = lambda _remark: False,
    own_ports: OwnPorts | None = None,
) -> Stored:
    """Raises ValueError for a download with no nodes, or OSError, and the old ones then stay.

    What the reply says about the account is kept even so, since it tells why.
    """
    before = stored_or_empty(name, url)
    contents, headers = Contents([], ""), headers or {}
    stored = before
    try:
        contents = read_subscription(download, _read_yaml, _origin(url), is_excluded)
        if own_ports:
            contents = _without_own_ports(contents, own_ports)
        contents.require_nodes()
        if all(is_excluded(entry.remark) for entry in contents.entries):
            raise ValueError(_ALL_EXCLUDED)
        named = name_entries(contents.entries, before.entries())
        members = {slug: (entry.remark, entry.link) for slug, entry in named.items()}
        is_same = list(members.items()) == list(before.members.items())
        changed = before.changed if is_same else time.time()
        stored = Stored(VERSION, members, contents.skipped, changed, agent)
    finally:
        account = read_account({**contents.headers, **headers})
        account = structs.replace(account, notices=fit_to_show(account.notices + contents.notices))
        if stored is not before or account != Account():
            updated = before.account.updated if stored is before else time.time()
            stored = structs.replace(stored, account=structs.replace(account, updated=updated))
            write_private(members_path(name, url), msgspec.json.encode(stored))
    return stored


def read_links(data: bytes, is_excluded: Callable[[str], bool] = lambda _remark: False) -> Contents:
    """Reads a local file of links. Raises a ValueError unless it has a node."""
    contents = read_subscription(data, _read_yaml, "file", is_excluded)
    contents.require_nodes()
    return contents


def read_accounts(config: Config) -> dict[str, Account]:
    return {
        name: Account(notices=each.file.notices)
        if each.file
        else stored_or_empty(name, each.url).account
        for name, each in config.subscriptions.items()
    }


def with_members(config: Config) -> Config:
    """With each subscription's nodes as last saved. `config` itself if nothing has changed."""
    stale = {member for each in config.subscriptions.values() for member in each.members}
    nodes = {name: node for name, node in config.nodes.items() if name not in stale}
    groups, subscriptions = dict(config.groups), {}
    remarks: dict[str, str] = {}
    for name, subscription in config.subscriptions.items():
        entries, problem = usable_entries(name, subscription, OwnPorts(config.proxy, config.dns))
        found = {f"{name}.{slug}": entry for slug, entry in entries.items()}
        nodes |= {member: entry.node for member, entry in found.items()}
        remarks |= {member: entry.remark for member, entry in found.items()}
        groups[name] = Group(tuple(found), listed=tuple(found))
        subscriptions[name] = replace(subscription, members=tuple(found), problem=problem)
    new = replace(config, nodes=nodes, groups=groups, subscriptions=subscriptions, remarks=remarks)
    new = with_groups_spelled_out(new)
    return config if new == config else new


def usable_entries(
    name: str, subscription: Subscription, own: OwnPorts
) -> tuple[dict[str, Entry], str]:
    """A subscription's members by slug, and what is wrong with it."""
    try:
        entries, problem = _all_entries(name, subscription)
    except ValueError as error:
        return {}, str(error)
    is_excluded = exclusion(subscription.match, subscription.exclude)
    wanted = {slug: entry for slug, entry in entries.items() if not is_excluded(entry.remark)}
    problems = [problem]
    if entries and not wanted:
        problems.append(_ALL_EXCLUDED)
    usable = {slug: entry for slug, entry in wanted.items() if not own.holds_node(entry.node)}
    if looping := [slug for slug in wanted if slug not in usable]:
        problems.append(f"left out as Turnout's own port: {', '.join(looping[:5])}")
    if len(usable) > MAX_NODES:
        problems.append(f"only its first {MAX_NODES} nodes are used")
    return dict(islice(usable.items(), MAX_NODES)), "; ".join(filter(None, problems))


def _all_entries(name: str, subscription: Subscription) -> tuple[dict[str, Entry], str]:
    if subscription.file:
        return name_entries(subscription.file.entries, {}), subscription.file.skipped
    stored = read_members(name, subscription.url)
    entries, problem = stored.entries(), stored.skipped
    if lost := len(stored.members) - len(entries):
        problem = f"{lost} of its saved nodes cannot be used; run `turnout node update`"
    entries, _ = split_notices(entries, _origin(subscription.url))  # older versions saved them
    return entries, problem if entries or lost else "it has given no node yet"


def _without_own_ports(contents: Contents, own: OwnPorts) -> Contents:
    """A provider cannot mean Turnout's own port as a node, so such an entry is a notice."""
    said = [entry.remark for entry in contents.entries if own.holds_node(entry.node)]
    entries = [entry for entry in contents.entries if not own.holds_node(entry.node)]
    return replace(contents, entries=entries, notices=fit_to_show([*contents.notices, *said]))


def exclusion(match: str | None, exclude: str | None) -> Callable[[str], bool]:
    """Tells by its remark whether an entry is left out."""
    wanted, unwanted = (compile_regex(each) if each else None for each in (match, exclude))
    return lambda remark: bool(
        (wanted and not wanted.search(remark)) or (unwanted and unwanted.search(remark))
    )


def _origin(url: str) -> Origin:
    return "private" if is_private_host(parse_url(url).host) else "public"


def _read_yaml(text: str) -> Any:
    try:
        return parse_tree(text.replace("!<str> ", "!!str "), Path("subscription")).plain()
    except ConfigError as error:
        first = error.problems[0]
        raise ValueError(f"it is not valid Clash YAML: line {first.line}: {first.cause}") from None
