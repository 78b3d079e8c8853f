"""What an exporter is given, how it declines, and the forms in which a rule names a program.

These are plain values: nothing here reads a file.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from turnout.config.model import DnsSettings, Pick, ProxySettings
from turnout.core.rules import Rule, default_action
from turnout.core.sets import RuleSet
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Mode
from turnout.engines.common import Platform
from turnout.nodes.model import Node

_PACKAGE = re.compile(r"[A-Za-z]\w*(\.[A-Za-z]\w*)+", re.ASCII)


Engine = Literal["xray", "sing-box", "wireguard"]


class Objection(NamedTuple):
    rule_number: int | None  # from 1; None when no one rule is the cause
    reason: str
    advice: str


@dataclass(frozen=True, slots=True)
class ExportGroup:
    members: tuple[str, ...]  # nodes and groups, the preferred first; if manual, `direct` too
    pick: Pick = "fastest"
    every: float | None = None  # seconds between health checks
    url: str | None = field(default=None, repr=False)  # what they ask for, if the file says
    tolerance: float | None = None  # seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class Export:
    """One profile for one engine on one platform.

    By the time an exporter sees it, every set that a rule names is in `sets`, and each owner test
    (`app:X` or `process:X` alike) means one process: X is a program's name, a path or a folder, or
    on Android a package. An application's id has become one rule for each of its programs.
    """

    engine: Engine
    platform: Platform = "linux"
    tun: bool = False  # False: proxy mode
    mode: Mode = "exclusive"
    rules: tuple[Rule, ...] = ()
    sets: Mapping[str, RuleSet] = field(default_factory=dict)  # by reference, such as `list:ads`
    nodes: Mapping[str, Node] = field(default_factory=dict)
    groups: Mapping[str, ExportGroup] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # what stands for the other groups
    vias: Mapping[str, str] = field(default_factory=dict)  # the nodes' fronts
    selected: str | None = None  # a node or a group; None when there is no node
    proxy: ProxySettings = field(default_factory=ProxySettings)
    dns: DnsSettings
    sniff: frozenset[int] | Literal["all"] = frozenset({80, 443})

    def target(self, action: str) -> str | None:
        """`direct`, `block`, a node or a group. None for `tunnel` when there is no node."""
        route = self.selected if action == TUNNEL else action
        return route and self.aliases.get(route, route)

    def below(self, routes: Iterable[str], fronts: bool = False) -> list[str]:
        """The routes and all that their groups hold, in order of preference."""
        found: dict[str, None] = {}
        pending = list(routes)[::-1]
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = None
                if name in self.groups:
                    pending += self.groups[name].members[::-1]
                elif fronts and name in self.vias:
                    pending.append(self.vias[name])
        return list(found)

    def carriers(self) -> dict[str | None, int | None]:
        """Each node or group that gets traffic, and the first rule to send it (None: the mode)."""
        actions: list[tuple[int | None, str]] = [
            (number, rule.action_in(self.mode)) for number, rule in enumerate(self.rules, 1)
        ]
        found: dict[str | None, int | None] = {}
        for number, action in (*actions, (None, default_action(self.mode))):
            if self.target(action) not in (DIRECT, BLOCK):
                found.setdefault(self.target(action), number)
        return found


def is_package(value: str) -> bool:
    return bool(_PACKAGE.fullmatch(value)) and not value.lower().endswith(".exe")


def is_path(program: str) -> bool:
    return "/" in program or "\\" in program


def with_exe(program: str) -> str:
    """A Windows program's name or path. A folder stays as it is."""
    return program if program.lower().endswith((".exe", ".com", "/", "\\")) else f"{program}.exe"
