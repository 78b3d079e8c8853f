"""Collects what a foreign configuration holds in Turnout's terms, and remarks on the rest."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from turnout.config import edits
from turnout.config.model import Pick
from turnout.config.node_edits import node_of
from turnout.config.profiles import BUILT_IN_ACTIONS
from turnout.config.settings import domain, parse_server
from turnout.convert.importing.logic import Expression
from turnout.core.verdict import DIRECT
from turnout.lists.formats import read_list
from turnout.nodes.model import Node

MAX_NAME_LENGTH = 48
MAX_LIST_BYTES = 32 * 2**20

OWN_SETTINGS = "Turnout keeps its own listeners, log and settings"

DNS_BY_NAME_ONLY = "a DNS server can be chosen by a name's suffix or its route, not like this"
NO_FAKE_ADDRESSES = "Turnout routes by name without fake addresses"
NO_HOSTS = "Turnout has no table of fixed answers; the system's hosts file can hold them"
DNS_TUNING = "Turnout's resolver sees to this itself"


class Remark(NamedTuple):
    place: str
    reason: str


class ForeignRule(NamedTuple):
    place: str
    condition: Expression
    action: str


@dataclass(frozen=True, slots=True)
class Existing:
    """What the configuration has already."""

    profiles: Mapping[str, edits.ProfileContents]
    active: str
    selected: str | None
    routes: Mapping[str, object]  # each node, or only its description; each group's members


@dataclass(slots=True)
class Findings:
    existing: Existing
    folder: Path  # where the foreign file's own paths start
    nodes: dict[str, edits.AddNode] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    groups: dict[str, edits.AddGroup] = field(default_factory=dict)
    lists: dict[str, edits.AddList] = field(default_factory=dict, repr=False)
    subscriptions: dict[str, edits.AddSubscription] = field(default_factory=dict)
    rules: list[ForeignRule] = field(default_factory=list)
    default: str = DIRECT
    selected: str | None = None
    private_direct: bool = False  # the tool leaves the LAN alone, as Turnout does
    dns: dict[str, list[str]] = field(default_factory=dict, repr=False)  # `direct` and `tunnel`
    dns_names: dict[str, list[str]] = field(default_factory=dict, repr=False)
    unsupported: list[Remark] = field(default_factory=list)
    not_needed: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)

    def refuse(self, place: str, reason: str) -> None:
        self.unsupported.append(Remark(place, reason))

    def ignore(self, place: str, reason: str) -> None:
        self.not_needed.append(Remark(place, reason))

    def note(self, place: str, reason: str) -> None:
        self.notes.append(Remark(place, reason))

    @contextmanager
    def part(self, place: str) -> Iterator[None]:
        """A ValueError inside marks the part as unsupported, and reading goes on."""
        try:
            yield
        except ValueError as error:
            self.refuse(place, str(error))

    def add_node(self, tag: str, link: str = "", wg_quick: str | None = None) -> str:
        node: Node = node_of(edits.AddNode(_plain(tag, "node"), link, wg_quick))
        name = self._free_name(tag, "node", lambda old: old in (node, node.describe()))
        self.nodes[name] = edits.AddNode(name, link, wg_quick)
        self.descriptions[name] = node.describe()
        return name

    def add_group(self, tag: str, members: list[str], pick: Pick) -> str:
        name = self._free_name(tag, "group", lambda old: old == (tuple(members), pick))
        self.groups[name] = edits.AddGroup(name, members, pick)
        return name

    def add_list(
        self,
        tag: str,
        url: str | None = None,
        contents: bytes | None = None,
        format: str | None = None,
    ) -> str:
        name = _named_after(tag, contents or (url or "").encode())
        self.lists[name] = edits.AddList(name, url=url, contents=contents, format=format)
        return name

    def add_url(self, tag: str, url: str, format: str | None = None) -> str:
        return self.add_list(tag, url=_checked(url), format=format)

    def add_copy(self, tag: str, data: bytes, place: str, format: str | None = None) -> str:
        if (skipped := read_list(data, format)[1].skipped).count:
            self.refuse(place, f"{skipped.count} of the entries of its file cannot be used")
        return self.add_list(tag, contents=data, format=format)

    def add_subscription(self, tag: str, url: str) -> str:
        name = _named_after(tag, _checked(url).encode())
        self.subscriptions[name] = edits.AddSubscription(name, url)
        return name

    def read_beside(self, written: str) -> bytes:
        path = self.folder / written
        try:
            if not path.is_file():
                raise ValueError(f"there is no file {path}")
            with path.open("rb") as file:
                data = file.read(MAX_LIST_BYTES + 1)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        if len(data) > MAX_LIST_BYTES:
            raise ValueError(f"{path} has more than {MAX_LIST_BYTES // 2**20} MiB")
        return data

    def _free_name(self, tag: str, kind: str, is_same: Callable[[object], bool]) -> str:
        old = self.existing.routes
        return next(
            name
            for name in numbered(_plain(tag, kind))
            if name not in self.nodes
            and name not in self.groups
            and (name not in old or is_same(old[name]))
        )


def numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def _named_after(tag: str, source: bytes) -> str:
    """So that importing it again finds it, and nothing else."""
    return f"{_plain(tag, 'from')}-{hashlib.sha256(source).hexdigest()[:8]}"


def _checked(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("needs an http:// or https:// URL")
    return url


def _plain(tag: str, kind: str) -> str:
    name = re.sub(r"[^\w.-]+", "-", tag).strip(".-")[:MAX_NAME_LENGTH] or kind
    return f"{name}-{kind}" if name.lower() in BUILT_IN_ACTIONS else name


def dns_server(written: str) -> str:
    if written.lower() in ("localhost", "local", "system://") or written.startswith("dhcp://"):
        return "system"
    try:
        parse_server(written)
    except ValueError as error:
        raise ValueError(f"a DNS server {error}") from None
    return written


def use_dns_server(found: Findings, written: str, tunnelled: bool) -> None:
    spelled = dns_server(written)
    route = "tunnel" if tunnelled and spelled != "system" else "direct"
    if spelled not in (servers := found.dns.setdefault(route, [])):
        servers.append(spelled)


def use_dns_servers_for(found: Findings, suffixes: Iterable[str], servers: Iterable[str]) -> None:
    spelled = list(map(dns_server, servers))
    for suffix in suffixes:
        found.dns_names.setdefault(domain(suffix), spelled)
