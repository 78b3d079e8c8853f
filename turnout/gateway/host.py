"""The daemon's side of the gateway and the kill switch, whatever the system."""

import os
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from turnout.config.model import Config
from turnout.control.messages import KernelStatus
from turnout.core import marks
from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport
from turnout.core.networks import KnownLink
from turnout.dns.resolver import NameResolver
from turnout.fastpath.bridge import FastPath
from turnout.gateway.dns_port import DnsPort
from turnout.router.flow import Flow
from turnout.router.router import Router
from turnout.upstream.manager import Upstreams


@dataclass(frozen=True, slots=True)
class HostParts:
    """What a host is built from."""

    state: Path
    router: Router
    resolver: NameResolver
    upstreams: Upstreams
    dns_port: DnsPort
    on_repaired: Callable[[str], None] = lambda what: None
    fast_path: FastPath | None = None

    def network_changed(self) -> None:
        self.resolver.network_changed()
        self.upstreams.network_changed()


class Host(Protocol):
    @property
    def dns_endpoints(self) -> list[Endpoint]:
        """What the system's resolver is told to ask, and so lists among its servers."""

    @property
    def warnings(self) -> list[str]: ...

    async def apply(self) -> None:
        """Makes the system match the router's snapshot, or raises `Failure`."""

    async def learn(self, addresses: Sequence[str]) -> None:
        """Returns once the firewall holds what these addresses call for."""

    async def fence(self, links: tuple[KnownLink, ...]) -> None:
        """Keeps direct traffic to these links and their neighbours. With none, it is free."""

    def intended_server(self, asker: Endpoint, transport: Transport) -> str | None:
        """The server that a captured DNS query from this machine to another was meant for."""

    async def judge_again(self, changed_nodes: Collection[str]) -> int: ...

    async def flows(self) -> list[Flow]:
        """Those that the kernel carries. Their counts are brought up to date."""

    async def busiest_flows(self) -> list[Flow]:
        """Like `flows`, at a bounded cost. Only their counts are brought up to date."""

    async def close_flows(self, ids: Collection[int]) -> list[Flow]:
        """Returns those that were open."""

    async def status(self) -> KernelStatus | None: ...

    async def close(self, keep_guard: bool | None) -> None:
        """With `keep_guard` None, the guard stays only if an earlier daemon left it."""


def needs_host(config: Config) -> bool:
    return config.gateway.enabled or config.kill_switch != "off"


def own_mark() -> int | None:
    """Sockets are marked whenever they can be, so that the gateway can be switched on later."""
    if sys.platform == "darwin" and os.geteuid() == 0:
        from turnout.firewall.pf_rules import OWN_GROUP

        os.setgid(OWN_GROUP)  # pf has no marks, and knows our sockets and our children's by this
    if sys.platform != "linux":
        return None
    from turnout.firewall.privileges_linux import missing_capabilities

    return None if missing_capabilities() else marks.SELF


def has_leftovers(state: Path) -> bool:
    is_mac_root = sys.platform == "darwin" and os.geteuid() == 0
    return (is_mac_root or own_mark() is not None) and (state / "undo.json").exists()
