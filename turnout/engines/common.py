"""What the engines' config writers share, and which version of an engine a config needs.

An engine's `VersionTable` lists every setting that Turnout may write. A setting that it does not
list is an error, so a new one cannot reach an engine before its first version is known.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal, NamedTuple

from turnout.core.addresses import as_address
from turnout.core.text import printable
from turnout.nodes.model import ChildNode, FramedNode, Node, SocksProxy
from turnout.nodes.wireguard import WireGuard

Json = dict[str, Any]
Platform = Literal["linux", "macos", "windows", "android", "ios"]

LOOPBACK: Final = "127.0.0.1"
IDLE_SECONDS: Final = 7 * 24 * 3600  # keep-alives and the daemon, not this timer, end dead flows
HOP_SECONDS: Final = 30  # Hysteria's own default


@dataclass(frozen=True, slots=True)
class Detour:
    """A SOCKS port on loopback through which a child reaches a node's server."""

    port: int
    user: str = field(repr=False)
    password: str = field(repr=False)
    generation: int = 0  # a new one takes a new child

    @property
    def proxy(self) -> SocksProxy:
        return SocksProxy(host=LOOPBACK, port=self.port, username=self.user, password=self.password)


@dataclass(frozen=True, slots=True)
class ChildUser:
    """A SOCKS login on the child, and the node that it leads to."""

    name: str = field(repr=False)
    password: str = field(repr=False)
    node: ChildNode
    address: str
    link: str = ""  # the one to bind to, where sockets have no marks
    detour: Detour | None = None


def sample_config(
    write: Callable[[Sequence[ChildUser], int, int | None], Json], node: Node
) -> Json:
    """A child's config with every setting that carrying the node can bring."""
    assert isinstance(node, ChildNode)
    return write([ChildUser("user", "password", node, LOOPBACK, "link")], 1, 1)


def server_name(node: FramedNode) -> str:
    if node.security and node.security.server_name:
        return node.security.server_name
    header = "" if node.framing.kind == "kcp" else node.framing.host.partition(",")[0].strip()
    return as_address(header) or header.partition(":")[0] or node.host


def host_header(node: FramedNode) -> str:
    name = server_name(node)
    return node.framing.host or (f"[{name}]" if ":" in name else name)


def own_prefixes(node: WireGuard) -> list[str]:
    return [f"{each}/{128 if ':' in each else 32}" for each in node.addresses]


def duration(seconds: float) -> str:
    """As the engines read one, which is never with an exponent."""
    return f"{seconds:f}".rstrip("0").rstrip(".") + "s"


class Version(NamedTuple):
    major: int
    minor: int
    patch: int
    is_release: bool = True  # a pre-release sorts before its release

    @classmethod
    def parse(cls, text: str) -> "Version | None":
        found = re.match(r"v?(\d{1,4})\.(\d{1,4})\.(\d{1,4})(-alpha|-beta|-rc)?", text)
        return cls(int(found[1]), int(found[2]), int(found[3]), not found[4]) if found else None

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}{'' if self.is_release else '-pre'}"


class Need(NamedTuple):
    version: Version  # the first that honours the settings
    feature: str  # as a message names it; empty for the settings of the oldest supported version


class UnknownSetting(ValueError):
    """The text is the setting's key."""


class VersionTable:
    """The first version that honours each setting.

    A row is a version, a feature and its settings. These are written as `SECTION: KEY KEY;`. The
    section of an object is the key that holds it, or `top`; that of `settings` is the protocol or
    type beside it. `KEY=VALUE` stands for one value, `KEY=several` for a list of more than one, and
    `KEY=*` for an object whose keys are the user's own. Case is ignored, as the engines do.
    """

    def __init__(self, rows: Iterable[tuple[str, str, str]]) -> None:
        self._needs: dict[tuple[str, str], Need] = {}
        for text, feature, settings in rows:
            major, minor, patch = map(int, text.split("."))
            need = Need(Version(major, minor, patch), feature)
            for group in settings.casefold().split(";"):
                sections, _, keys = group.partition(":")
                self._needs |= {(s, key): need for s in sections.split() for key in keys.split()}

    def needs(self, config: Json, section: str = "top") -> set[Need]:
        """Raises `UnknownSetting` for one that the table does not list."""
        return set(self._walk(section.casefold(), config))

    def _walk(self, start: str, config: Json) -> Iterator[Need]:
        pending: list[tuple[str, Any]] = [(start, config)]  # a link's JSON may be nested deeply
        while pending:
            section, item = pending.pop()
            if isinstance(item, list):
                pending += ((section, each) for each in item if isinstance(each, dict | list))
                continue
            for key, value in item.items():
                if value is None or value == "":
                    continue
                name = key.casefold()
                if opaque := self._needs.get((section, f"{name}=*")):
                    yield opaque
                    continue
                need = self._needs.get((section, f"{name}={_spelled(value)}"))
                if (need := need or self._needs.get((section, name))) is None:
                    raise UnknownSetting(printable(key[:40]))
                yield need
                if isinstance(value, dict | list):
                    pending.append((_section_of(name, item), value))


def minimum(needs: Collection[Need]) -> Version:
    return max(need.version for need in needs)


def too_old(found: Version, needs: Collection[Need]) -> str | None:
    """The end of a sentence about an engine of version `found`, if that is not enough."""
    if found >= minimum(needs):
        return None
    lacking = sorted({need.feature for need in needs if need.feature and need.version > found})
    purpose = f" for {', '.join(lacking)}" if lacking else ""
    return f"is too old{purpose}: install {minimum(needs)} or later"


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return "several" if len(value) > 1 else ""
    return value.casefold() if isinstance(value, str) else ""


def _section_of(key: str, holder: Mapping[str, Any]) -> str:
    kind = holder.get("protocol", holder.get("type"))
    return str(kind).casefold() if key == "settings" else key
