"""Ends the connections that were made from an address which the machine has since lost.

No packet can reach such a socket, not even a reset, so the kernel is asked to fail it.
"""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Collection

from turnout.apps.owners.sockets_linux import abort
from turnout.core import marks
from turnout.core.addresses import Endpoint
from turnout.core.verdict import DIRECT
from turnout.firewall.conntrack_linux import Conntrack, Ends
from turnout.router.local import has_route, is_heard_here, source_towards
from turnout.router.router import Router
from turnout.tun.survey_linux import open_sockets
from turnout.upstream.manager import Upstreams

log = logging.getLogger(__name__)

_Pair = tuple[Endpoint, Endpoint]  # a socket's own end, and the far one


class Roaming:
    """Ends what was connected to a node from an address that the machine has lost.

    Otherwise a call or a game that such a connection carries would hang for minutes.
    """

    def __init__(self, router: Router, upstreams: Upstreams) -> None:
        self._router, self._upstreams = router, upstreams
        self._sources: dict[str, str | None] = {}  # by node

    def note_new_nodes(self) -> None:
        self._sources = {
            name: self._sources.get(name) or source_towards(server, marks.SELF)
            for name, server in self._upstreams.servers().items()
        }

    def follow(self) -> None:
        """After a change of the network. An address that comes back has cost nothing."""
        sources, stranded = {}, set()
        for name, server in self._upstreams.servers().items():
            old = self._sources.get(name)
            sources[name] = source_towards(server, marks.SELF) or old
            if old is not None and old != sources[name] and not is_heard_here(old):
                stranded.add(name)
        self._sources = sources
        if stranded:
            log.info("the machine's address changed; connecting anew to the nodes")
            self._upstreams.reconnect(stranded)
            self._router.end_flows_by(stranded)


class StrandedClients:
    """Aborts the tunnelled connections of programs whose own address is gone."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._waiting: set[_Pair] = set()  # remembered, since their flows may end meanwhile

    async def follow(self) -> None:
        """Aborts those that could connect anew. Until then their address may still come back."""
        try:
            stranded = await asyncio.to_thread(_without_address)
            self._waiting &= stranded
            if not stranded:
                return
            self._waiting |= stranded.intersection(
                (flow.client, (flow.host, flow.port))
                for flow in self._router.table
                if flow.transport == "tcp" and flow.route != DIRECT
            )
            self._waiting |= await asyncio.to_thread(_in_kernel_tunnels, stranded - self._waiting)
            await asyncio.to_thread(_abort_replaceable, self._waiting)
        except OSError as error:
            log.warning(
                "cannot end the connections from an address that the machine has lost, so they "
                "may hang (%s); it takes a kernel with CONFIG_INET_DIAG_DESTROY",
                error,
            )


def _without_address() -> set[_Pair]:
    is_here = functools.cache(is_heard_here)
    connected = (each for each in open_sockets("tcp") if not each.listening and not each.in_kernel)
    return {(each.local, each.remote) for each in connected if not is_here(each.local[0])}


def _in_kernel_tunnels(pairs: Collection[_Pair]) -> set[_Pair]:
    with contextlib.closing(Conntrack()) as conntrack:
        return {
            (local, remote)
            for local, remote in pairs
            if (tracked := conntrack.get(Ends(socket.IPPROTO_TCP, *local, *remote)))
            and tracked.mark in marks.EXITS
        }


def _abort_replaceable(pairs: Collection[_Pair]) -> None:
    for local, remote in pairs:
        if has_route(remote[0], marks.SELF):
            abort(local, remote)
