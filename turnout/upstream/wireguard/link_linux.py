"""Keeps each WireGuard node's link in place and its device running."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from typing import Final

from turnout.core import marks
from turnout.core.addresses import family_of
from turnout.core.errors import Failure
from turnout.core.protocols import Exit, Refused
from turnout.core.tasks import supervise
from turnout.nodes.wireguard import DEFAULT_MTU, MIN_IPV6_MTU, WireGuard
from turnout.upstream.programs import SLOW_START, Backoff
from turnout.upstream.sockets import open_socket
from turnout.upstream.wireguard import routes_linux
from turnout.upstream.wireguard.device import Device
from turnout.upstream.wireguard.go import GoDevice, find_wireguard_go
from turnout.upstream.wireguard.module_linux import KernelDevice, has_module
from turnout.upstream.wireguard.routes_linux import Slot

OVERHEAD: Final = 80  # outer IPv6, UDP and WireGuard headers

_PATH_MTU = {socket.AF_INET: (socket.IPPROTO_IP, 14), socket.AF_INET6: (socket.IPPROTO_IPV6, 24)}

log = logging.getLogger(__name__)


class Links:
    """Hands out links. `mark` goes on their encrypted packets."""

    def __init__(self, mark: int) -> None:
        self._mark = mark
        self._untried = list(marks.EXITS)
        self._swept = False
        self._in_kernel = False
        self._program: str | None = None

    async def sweep(self) -> None:
        """Clears away a dead daemon's links and routes, once."""
        if not self._swept:
            await asyncio.to_thread(routes_linux.remove_leftovers)
            self._swept = True

    async def prepare(self, needed: bool) -> bool:
        """Says whether needed links can be made."""
        if needed or routes_linux.has_links():
            await self.sweep()
        if needed and not (self._in_kernel or self._program):
            self._in_kernel = await asyncio.to_thread(has_module)
            if not self._in_kernel and routes_linux.has_tun():
                self._program = find_wireguard_go()
        return self._in_kernel or self._program is not None

    def open(self, name: str, node: WireGuard) -> "Link":
        slot, program = self.claim(name), self._program
        device = GoDevice(program, slot.link, slot.control) if program else None
        return Link(name, node, slot, device or KernelDevice(slot.link), self._mark)

    def claim(self, name: str) -> Slot:
        # Marks go round, so that a changed node does not inherit the flows of its old self.
        for _ in marks.EXITS:
            self._untried.append(mark := self._untried.pop(0))
            if slot := Slot.claim(mark):
                return slot
        raise Failure(f"node {name}: all {len(marks.EXITS)} WireGuard links are in use")


class Link:
    def __init__(self, name: str, node: WireGuard, slot: Slot, device: Device, mark: int) -> None:
        self._name, self._node, self._slot, self._mark = name, node, slot, mark
        self._addresses = [a for a in node.addresses if family_of(a) in routes_linux.families()]
        self._lock = asyncio.Lock()
        self._remade = asyncio.Event()
        self.device = device
        self.index = 0  # the link's, when the device last started
        self.exit = Exit(slot.link, slot.mark, node.mtu or DEFAULT_MTU)
        self.ipv6 = any(":" in address for address in self._addresses)
        self.problem: str | None = None
        self.running = asyncio.Event()
        self.tried = asyncio.Event()  # the first start has succeeded, failed or proved slow
        self.on_started: Callable[[], None] = lambda: None
        self._keeper = supervise(f"keep the link of node {name}", self._keep)

    def path_mtu(self, address: str, port: int) -> int | None:
        """Of the route to an endpoint, or None without one. Nothing is sent."""
        try:
            with open_socket(family_of(address), socket.SOCK_DGRAM, self._mark) as probe:
                probe.connect((address, port))
                return probe.getsockopt(*_PATH_MTU[probe.family])
        except (OSError, Refused):
            return None

    async def fit(self, path_mtu: int) -> None:
        mtu = self._node.mtu or max(MIN_IPV6_MTU, min(DEFAULT_MTU, path_mtu - OVERHEAD))
        if mtu != self.exit.mtu:
            self.exit = Exit(self.exit.link, self.exit.mark, mtu)
            await self.repair()

    async def repair(self) -> list[str]:
        if self.problem:
            return []  # the next start sees to it all, and may hold the lock for long
        async with self._lock:
            if not self.running.is_set():
                return []
            try:
                return [f"node {self._name}'s {part}" for part in await self._ensure()]
            finally:
                if self._slot.index() != self.index:
                    self._remade.set()

    async def suspend(self) -> None:
        """Stops the device. The link stays and drops packets, so its flows can go on later."""
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        self.running.clear()
        await self.device.stop()

    def resume(self) -> None:
        self.tried.clear()
        self._keeper = supervise(f"keep the link of node {self._name}", self._keep)

    async def close(self) -> None:
        await self.suspend()
        try:
            await asyncio.to_thread(self._slot.release)
        except Failure as error:
            log.error("node %s: %s; `turnout down` removes what is left", self._name, error)

    async def _ensure(self) -> list[str]:
        in_kernel = isinstance(self.device, KernelDevice)
        return await asyncio.to_thread(self._slot.ensure, in_kernel, self._addresses, self.exit.mtu)

    async def _keep(self) -> None:
        backoff = Backoff()
        while True:
            began = time.monotonic()
            try:
                await self._start()
                problem = await self._ended()
            except Exception as error:  # whatever went wrong, the link must be tried again
                problem = str(error) or repr(error)
            if problem != self.problem:
                log.error("node %s is down: %s; trying again", self._name, problem)
            self.problem = problem
            self.running.clear()
            self.tried.set()
            await self.device.stop()
            await asyncio.sleep(backoff.next_delay(time.monotonic() - began))

    async def _start(self) -> None:
        async with self._lock:
            self._remade.clear()
            await self._ensure()
            self.index = self._slot.index()
            slow = asyncio.get_running_loop().call_later(SLOW_START, self._note_slow_start)
            try:
                await self.device.start(self._node, self._mark)
            finally:
                slow.cancel()
            await self._ensure()  # wireguard-go sets an MTU of its own
            for peer in self._node.peers:
                await self.device.reset_peer(peer, None)
        if self.problem:
            log.info("node %s has its link now", self._name)
        self.problem = None
        self.running.set()
        self.tried.set()
        self.on_started()

    def _note_slow_start(self) -> None:
        self.problem = "its link is still starting"
        log.warning("node %s: %s after %.0f s", self._name, self.problem, SLOW_START)
        self.tried.set()

    async def _ended(self) -> str:
        ended = asyncio.create_task(self.device.ended())
        remade = asyncio.create_task(self._remade.wait())
        try:
            await asyncio.wait([ended, remade], return_when=asyncio.FIRST_COMPLETED)
            return ended.result() if ended.done() else "its link was deleted from outside"
        finally:
            ended.cancel()
            remade.cancel()
