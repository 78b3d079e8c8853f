"""Collects what a foreign configuration holds in Turnout's terms, and remarks on the rest."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from turnout.config import edits
from turnout.config.groups import MAX_SUBSCRIPTION_NAME
from turnout.config.node_edits import node_of
from turnout.config.profiles import BUILT_IN_ACTIONS
from turnout.config.urls import parse_url
from turnout.convert.importing.logic import Expression
from turnout.core.verdict import DIRECT
from turnout.lists.formats import read_list
from turnout.nodes.model import Node

MAX_NAME_LENGTH = 48
MAX_LIST_BYTES = 32 * 2**20

OWN_SETTINGS = "Turnout keeps its own listeners, log and settings"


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
    # What tells each from another: see `Findings.add_node`, `add_group` and `add_subscription`.
    routes: Mapping[str, object]
    lists: Collection[str] = ()
    is_locked_down: bool = False


@dataclass(slots=True)
class Findings:
    existing: Existing
    folder: Path | None  # where the foreign file's own paths start; None for a download
    nodes: dict[str, edits.AddNode] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    groups: dict[str, edits.AddGroup] = field(default_factory=dict)
    lists: dict[str, edits.AddList] = field(default_factory=dict, repr=False)
    subscriptions: dict[str, edits.AddSubscription] = field(default_factory=dict)
    rules: list[ForeignRule] = field(default_factory=list)
    default: str = DIRECT
    has_rules: bool = True  # False: only nodes, so the profiles stay as they are
    is_default_lost: bool = False  # it blocks only because something could not be carried over
    kill_switch: bool = False
    geodata: dict[str, str] = field(default_factory=dict, repr=False)  # the tool's own URLs
    private_direct: bool = False  # the tool leaves the LAN alone, as Turnout does
    dns: dict[str, list[str]] = field(default_factory=dict, repr=False)  # `direct` and `tunnel`
    dns_names: dict[str, list[str]] = field(default_factory=dict, repr=False)
    dns_hosts: dict[str, list[str]] = field(default_factory=dict)
    dns_ipv6: bool | None = None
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

    @contextmanager
    def aside(self, place: str) -> Iterator[None]:
        """Like `part`, for what decides no route: a ValueError is only a note."""
        try:
            yield
        except ValueError as error:
            self.note(place, f"left out: {error}")

    def add_node(self, tag: str, node: edits.AddNode) -> str:
        parsed: Node = node_of(replace(node, name=slug(tag, "node")))
        likenesses = (parsed, node.via), parsed.describe()
        name = self._free_name(slug(tag, "node"), lambda old: old in likenesses)
        self.nodes[name] = replace(node, name=name)
        self.descriptions[name] = parsed.describe() + (f", through {node.via}" if node.via else "")
        return name

    def add_group(self, tag: str, group: edits.AddGroup) -> str:
        likeness = tuple(group.nodes), group.pick, group.match, group.exclude
        name = self._free_name(slug(tag, "group"), lambda old: old == likeness)
        title = "".join(each for each in tag if each.isprintable())[:MAX_NAME_LENGTH].strip()
        self.groups[name] = replace(group, name=name, title=title if title != name else None)
        return name

    def add_list(self, tag: str, entry: edits.AddList) -> str:
        """The name ends in a digest, so that importing it again finds it, and nothing else."""
        if entry.url is not None:
            check_url(entry.url)
        digest = hashlib.sha256(entry.contents or (entry.url or "").encode()).hexdigest()
        name = f"{slug(tag, 'from')}-{digest[:8]}"
        self.lists[name] = replace(entry, name=name)
        return name

    def add_copy(self, tag: str, data: bytes, place: str, format: str | None = None) -> str:
        if (skipped := read_list(data, format)[1].skipped).count:
            self.refuse(place, f"{skipped.count} of the entries of its file cannot be used")
        return self.add_list(tag, edits.AddList("", contents=data, format=format))

    def add_subscription(self, tag: str, entry: edits.AddSubscription, source: object) -> str:
        """`source` is its URL, or what `read_links` makes of its contents."""
        if entry.contents is None:
            check_url(entry.url)
        stem = slug(tag.replace(".", "-"), "provider")[: MAX_SUBSCRIPTION_NAME - 3]
        name = self._free_name(stem, lambda old: old == source)
        self.subscriptions[name] = replace(entry, name=name)
        return name

    def read_beside(self, written: str) -> bytes:
        if self.folder is None:
            raise ValueError("a downloaded configuration cannot name a file of this machine")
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

    def _free_name(self, stem: str, is_same: Callable[[object], bool]) -> str:
        old = self.existing.routes
        return next(
            name
            for name in numbered(stem)
            if not any(name in new for new in (self.nodes, self.groups, self.subscriptions))
            and (name not in old or is_same(old[name]))
        )


def numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def slug(tag: str, kind: str) -> str:
    name = re.sub(r"[^\w.-]+", "-", tag).strip("._-")[:MAX_NAME_LENGTH] or kind
    return f"{name}-{kind}" if name.lower() in BUILT_IN_ACTIONS else name


def check_url(url: str) -> None:
    try:
        parse_url(url.strip())
    except ValueError as error:
        raise ValueError(f"its URL {error}") from None
