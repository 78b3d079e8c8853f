"""The TUN, the listeners at its addresses, and the sorting of what is read from it."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable, Collection, Sequence

from turnout.core import marks
from turnout.core.addresses import Endpoint, family_of, pack
from turnout.core.errors import Failure
from turnout.core.tasks import supervise
from turnout.ext.translation import Translation
from turnout.fastpath.accept_loop import AcceptLoop
from turnout.fastpath.bridge import FastPath
from turnout.fastpath.interface import Access, Handover, Ingress
from turnout.relay.sockets import reset
from turnout.router.router import Router
from turnout.tun import routes_linux
from turnout.tun.addressing import Network, TunAddress, choose_addresses
from turnout.tun.conntrack_accounting_linux import ConntrackAccounting
from turnout.tun.crafting import is_syn
from turnout.tun.device_linux import NAME, is_attached, open_device
from turnout.tun.hand_off_linux import HandOff
from turnout.tun.hello_check_linux import HelloCheck
from turnout.tun.intakes import Intakes, listen, warn_cannot_accept
from turnout.tun.path_linux import LinuxPath
from turnout.tun.pump_linux import Pump
from turnout.tun.tcp import TcpIntake

log = logging.getLogger(__name__)

INTERVAL = 30.0
INTERVAL_WHILE_FAILING = 1.0
TIMEOUT = 0.7
ATTEMPTS = 2  # a stalled daemon is not an obstacle
# Addresses that no host has (RFC 7600, RFC 6666). The probe is bound to the TUN and ends there.
_NOWHERE = {socket.AF_INET: "192.0.0.8", socket.AF_INET6: "100::1"}
_DISCARD_PORT = 9
OBSTACLE = (
    f"another firewall drops what comes from {NAME}, so captured TCP cannot connect. A strict "
    f'reverse-path (fib) filter does that. Put `iifname "{NAME}" accept` first in its prerouting '
    "and input chains, or set gateway.offload to true"
)


class SelfTest:
    """Finds out whether another firewall drops what the portable path writes to the TUN.

    An accept in our table cannot overrule a drop in theirs, and the loss is silent.
    """

    def __init__(self, intake: TcpIntake, own: Sequence[str], applies: Callable[[], bool]) -> None:
        self.failing = False
        self._intake, self._own, self._applies = intake, own, applies
        self._due = asyncio.Event()
        self._task = supervise("test the gateway", self._repeat)

    def run_soon(self) -> None:
        """Call it once the steering is in place."""
        self._due.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    async def _repeat(self) -> None:
        await self._due.wait()
        while True:
            self._due.clear()
            failing = self._applies() and not all([await self._passes(own) for own in self._own])
            if failing and not self.failing:
                log.error("%s", OBSTACLE)
            self.failing = failing
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_WHILE_FAILING if failing else INTERVAL):
                    await self._due.wait()

    async def _passes(self, own: str) -> bool:
        for _ in range(ATTEMPTS):
            try:
                await self._connect(own)
            except TimeoutError:
                continue
            except OSError:  # no route or no descriptor, which says nothing of a firewall
                return True
            return True
        return False

    async def _connect(self, own: str) -> None:
        family = family_of(own)
        target = _NOWHERE[family], _DISCARD_PORT
        with socket.socket(family) as probe:
            probe.setblocking(False)
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, marks.ASK)
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, NAME.encode())
            probe.bind((own, 0))
            with self._intake.probed((own, probe.getsockname()[1], *target)) as accepted:
                async with asyncio.timeout(TIMEOUT):
                    await asyncio.get_running_loop().sock_connect(probe, target)
                    reset(await accepted)


class Gateway:
    addresses: tuple[TunAddress, ...]
    path: LinuxPath

    def __init__(
        self,
        router: Router,
        fast_path: FastPath | None,
        accounting: ConntrackAccounting,
        on_lost: Callable[[], None],
    ) -> None:
        self._fast_path = fast_path
        self._router, self._accounting, self._on_lost = router, accounting, on_lost
        self._loop = asyncio.get_running_loop()
        self._resources = contextlib.AsyncExitStack()
        self.relay_ports: list[int] = []
        self.sniff_ports: list[int] = []

    @property
    def lost(self) -> str | None:
        """Why the device must be made again. A read need not fail when the link is deleted."""
        if not is_attached(self._descriptor):
            return "was deleted from outside"
        if len(self.addresses) == 1 and routes_linux.ipv6_available():
            return "lacks IPv6, which has been enabled"
        return None

    @property
    def obstacle(self) -> str | None:
        return OBSTACLE if self._is_portable() and self.self_test.failing else None

    async def open(self, routes: Collection[Network]) -> None:
        """Nothing is routed into the device yet. After a failure, call `close`."""
        self._descriptor = open_device()
        self._resources.callback(os.close, self._descriptor)
        self.addresses = choose_addresses(routes, routes_linux.ipv6_available())
        await asyncio.to_thread(routes_linux.ensure, self.addresses, steer=False)
        listeners = [self._listen(each.own) for each in self.addresses]
        self.relay_ports = [listener.getsockname()[1] for listener in listeners]
        sniffing = [self._listen(each.own) for each in self.addresses]
        self.sniff_ports = [listener.getsockname()[1] for listener in sniffing]
        own = [each.own for each in self.addresses]
        ipv6 = (pack(own[1]), self.relay_ports[1]) if len(own) > 1 else (bytes(16), 0)
        self._translation = Translation(pack(own[0]), self.relay_ports[0], *ipv6)
        try:
            self._pump = Pump(self._descriptor, self._translation)
        except OSError as error:
            raise Failure(f"cannot watch the TUN: {error.strerror}") from None
        self._resources.callback(self._pump.close)
        try:
            self.path = LinuxPath(self._router, self._translation, own, self._accounting)
        except OSError as error:
            raise Failure(f"cannot open a raw or conntrack socket: {error.strerror}") from None
        self._resources.callback(self.path.close)
        hellos = HelloCheck(self._router, self.path)
        self._resources.push_async_callback(hellos.close)
        leases = self._fast_path.leases if self._fast_path else None
        self._intakes = Intakes(self._router, self.path, self.addresses, leases)
        self._resources.push_async_callback(self._intakes.close)
        hand_off = HandOff(self._router, self.path, self._intakes)
        self._resources.push_async_callback(hand_off.close)
        self._tcp = self._intakes.tcp
        for listener in listeners:
            accepting = AcceptLoop(listener, self._tcp.accept, warn_cannot_accept)
            self._resources.callback(accepting.stop)
        if fast_path := self._fast_path:
            fast_path.open(Ingress.REDIRECTED, Access.ANYBODY, self._take_over)
            self._resources.callback(fast_path.close, Ingress.REDIRECTED)
        for listener in sniffing:
            accepting = AcceptLoop(
                listener, self._tcp.accept_for_sniffing, warn_cannot_accept, fast_path
            )
            self._resources.callback(accepting.stop)
        self._loop.add_reader(self._descriptor, self._read)
        self._loop.add_reader(self._pump.outlets, self._read, True)
        self._resources.callback(self._stop_reading)
        self.self_test = SelfTest(self._tcp, own, self._is_portable)
        self._resources.push_async_callback(self.self_test.close)
        self._sweep()
        self._resources.callback(lambda: self._sweeper.cancel())
        keeping = supervise("keep half-closed connections", self.path.flows.keep_relayed)
        self._resources.callback(keeping.cancel)
        counting = supervise("count the kernel's connections", self.path.quota.watch)
        self._resources.callback(counting.cancel)

    def set_offload(self, offload: bool) -> None:
        """Without it whole flows cross the TUN, so the pump gets a thread, which it then keeps."""
        if not offload and not self._pump.has_thread:
            self._stop_reading()
            try:
                self._pump.start()
            except (OSError, RuntimeError) as error:
                self._pump.close()
                raise Failure(f"cannot start the thread that reads the TUN: {error}") from None
            self._loop.add_reader(self._pump.descriptor, self._read)
        self.path.offload = offload

    def take_from_port_53(self, connection: socket.socket, peer: Endpoint, unread: bytes) -> None:
        """Carries a captured connection that has turned out not to be DNS."""
        self._tcp.accept_for_sniffing(connection, peer, unread)

    async def close(self) -> None:
        await self._resources.aclose()

    def _is_portable(self) -> bool:
        return self._router.snapshot.config.gateway.enabled and not self.path.offload

    def _listen(self, address: str) -> socket.socket:
        return self._resources.enter_context(listen(address))

    def _take_over(self, handover: Handover, _refused: Exception | None) -> None:
        self._tcp.accept_for_sniffing(handover.socket, handover.peer, handover.unread)

    def _stop_reading(self) -> None:
        for descriptor in (self._pump.descriptor, self._pump.outlets):
            if descriptor >= 0:
                self._loop.remove_reader(descriptor)

    def _read(self, from_outlets: bool = False) -> None:
        try:
            packets = self._pump.drain(from_outlets)
        except OSError:
            self._stop_reading()
            self._on_lost()
            return
        for packet in packets:
            if packet.destination_port == 53 and is_syn(packet):
                self.path.send(packet, marks.DNS)
            else:
                self._intakes.sort(packet)

    def _sweep(self) -> None:
        self._sweeper: asyncio.TimerHandle = self._loop.call_later(1, self._sweep)
        self._translation.sweep()
        # Its direct flows' replies come out of the TUN too, whereas the loop's go by loopback.
        self.path.udp_fast_path = None if self.obstacle else self._pump.fast_path
        if self.lost:
            self._on_lost()
