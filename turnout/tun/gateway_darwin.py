"""The utun, the listeners at its addresses, and the reading of its packets."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Collection

from turnout.core.addresses import pack
from turnout.dns.resolver import NameResolver
from turnout.ext.packets import parse
from turnout.ext.translation import Translation
from turnout.router.router import Router
from turnout.tun import routes_darwin
from turnout.tun.addressing import Network, TunAddress, choose_addresses
from turnout.tun.intakes import ACCEPT_PAUSE, Intakes, accept_some, listen
from turnout.tun.path_darwin import HEADER_SIZE, DarwinPath
from turnout.tun.port_53 import Port53
from turnout.tun.system_darwin import Mac

log = logging.getLogger(__name__)

_READS_PER_TURN = 128
_MAX_FRAME = HEADER_SIZE + 65_535


class Gateway:
    name: str
    addresses: tuple[TunAddress, ...]

    def __init__(self, router: Router, resolver: NameResolver, on_lost: Callable[[], None]) -> None:
        self._router, self._resolver, self._on_lost = router, resolver, on_lost
        self._loop = asyncio.get_running_loop()
        self._resources = contextlib.AsyncExitStack()
        self.relay_ports: list[int] = []
        self.lost = False

    async def open(self, mac: Mac, routes: Collection[Network]) -> None:
        """Nothing is routed into the device yet. After a failure, call `close`."""
        self._device, self.name = mac.open_utun()
        self._resources.enter_context(self._device)
        self._device.setblocking(False)
        ipv4, ipv6 = self.addresses = choose_addresses(routes, ipv6=True)
        await asyncio.to_thread(routes_darwin.configure, mac.run, self.name, self.addresses)
        listeners = [self._resources.enter_context(listen(each.own)) for each in self.addresses]
        ports = self.relay_ports = [listener.getsockname()[1] for listener in listeners]
        self._translation = Translation(pack(ipv4.own), ports[0], pack(ipv6.own), ports[1])
        self._path = DarwinPath(self._device, self._translation, self._router.table.shortages)
        self._intakes = Intakes(self._router, self._path, self.addresses)
        self._resources.push_async_callback(self._intakes.close)
        self._port_53 = Port53(self._resolver, self._path, self._intakes.tcp)
        self._resources.push_async_callback(self._port_53.close)
        for listener in listeners:
            self._watch(listener)
            self._resources.callback(self._loop.remove_reader, listener.fileno())
        self._loop.add_reader(self._device.fileno(), self._read)
        self._resources.callback(self._loop.remove_reader, self._device.fileno())
        self._sweep()
        self._resources.callback(lambda: self._sweeper.cancel())

    async def close(self) -> None:
        await self._resources.aclose()

    def _watch(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        if error := accept_some(listener, self._intakes.tcp.accept):
            log.warning("cannot accept captured connections for now: %s", error.strerror)
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(ACCEPT_PAUSE, self._watch, listener)

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                frame = self._device.recv(_MAX_FRAME)
            except BlockingIOError:
                return
            except OSError:
                frame = b""
            if not frame:
                self.lost = True
                self._loop.remove_reader(self._device.fileno())
                self._on_lost()
                return
            data = frame[HEADER_SIZE:]
            if not self._path.forward(data) and (packet := parse(data)):
                self._intakes.sort(packet, self._port_53.receive)

    def _sweep(self) -> None:
        self._sweeper: asyncio.TimerHandle = self._loop.call_later(1, self._sweep)
        self._translation.sweep()
