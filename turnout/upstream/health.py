"""Looks up a node's server, and probes whether it answers over TCP or UDP."""

import asyncio
import errno
import hashlib
import logging
import math
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Final

from turnout.config.own_ports import OWN_PORT
from turnout.core.addresses import as_address, family_of, show_endpoint
from turnout.core.protocols import Refusal, Refused
from turnout.core.quic import VERSION_1, InitialKeys
from turnout.core.tasks import NextChange, readable, supervise
from turnout.core.text import printable
from turnout.nodes.link_masks import BARE
from turnout.nodes.model import (
    EngineNode,
    FramedNode,
    Framing,
    HttpProxy,
    Hysteria1,
    Hysteria2,
    Node,
    SocksProxy,
    masks_of,
    uses_udp,
)
from turnout.upstream.sockets import (
    ATTEMPT_DELAY,
    MAX_ATTEMPTS,
    connect_tcp,
    open_socket,
    refusal_for,
    socket_address,
)
from turnout.upstream.uplinks import uplinks

_QUIC_PAYLOAD_BYTES: Final = 1162  # makes a datagram of 1,200, the least that is answered
_PING_AND_EMPTY_HELLO: Final = bytes.fromhex("01 060004 01000000")
_KCP_HEADER_BYTES: Final = {"srtp": 4, "utp": 4, "wechat-video": 13, "dtls": 13, "wireguard": 4}
# Data is acknowledged at once, unlike a ping. As number 1 of 0, it is never passed on.
_KCP_DATA: Final = bytes.fromhex("01 00 00000000 00000001 00000000 0001 00")

RESEND_INTERVAL: Final = 0.7

IsOwnPort = Callable[[str, int], bool]  # of an address and a port
Bootstrap = Callable[[str], Awaitable[Sequence[str]]]

FIRST_PROBE_WAIT: Final = 1.5  # after this, a new node that has not answered counts as down
PROBE_TIMEOUT: Final = 4.0
PROBE_INTERVAL: Final = 1.0
BACK_OFF_AFTER: Final = 20.0  # of being down with no flow asking; then each wait doubles
MAX_PROBE_INTERVAL: Final = 300.0
QUICK_PROBE_TIMEOUT: Final = 0.5
RESOLVE_TIMEOUT: Final = 5.0
RESOLVE_INTERVAL: Final = 5.0  # while a node that has addresses is down

log = logging.getLogger(__name__)


def greeting(node: Node) -> list[bytes]:
    """Datagrams that a UDP-based server answers without a login.

    They are well-formed, since servers ignore noise and some stop listening after it.

    Empty when masks hide the protocol in a way that only the engine knows.
    """
    if masks_of(node) == BARE:
        return [os.urandom(2) + _KCP_DATA]
    if '"udp"' in masks_of(node):
        return []
    if isinstance(node, FramedNode) and node.framing.kind == "kcp":
        return _kcp_segment(node.framing)
    packets = [_quic_initial()]
    if isinstance(node, Hysteria1) and node.obfs_password:
        return [_xplus(packets[0], node.obfs_password)]
    if isinstance(node, Hysteria2) and node.obfs:
        if node.obfs == "gecko":
            packets = _gecko_halves(packets[0])
        return [_salamander(packet, node.obfs_password) for packet in packets]
    return packets


def _quic_initial() -> bytes:
    """A first packet whose handshake cannot succeed, so that the server closes it at once."""
    server_id = os.urandom(8)
    length = (0x4000 | 4 + _QUIC_PAYLOAD_BYTES + 16).to_bytes(2)
    header = b"\xc3" + (1).to_bytes(4) + b"\x08" + server_id + b"\0\0"  # no source id, no token
    payload = _PING_AND_EMPTY_HELLO.ljust(_QUIC_PAYLOAD_BYTES, b"\0")
    return InitialKeys(VERSION_1, server_id).seal_first(header + length, payload)


def _salamander(packet: bytes, password: str) -> bytes:
    salt = os.urandom(8)
    key = hashlib.blake2b(password.encode() + salt, digest_size=32).digest()
    return salt + bytes(byte ^ key[index % 32] for index, byte in enumerate(packet))


def _xplus(packet: bytes, password: str) -> bytes:
    salt = os.urandom(16)
    key = hashlib.sha256(password.encode() + salt).digest()
    return salt + bytes(byte ^ key[index % 32] for index, byte in enumerate(packet))


def _gecko_halves(packet: bytes) -> list[bytes]:
    start, half = b"\x80" + os.urandom(1), len(packet) // 2
    return [start + b"\x02\0\0" + packet[:half], start + b"\x12\0\0" + packet[half:]]


def _kcp_segment(framing: Framing) -> list[bytes]:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    segment = os.urandom(2) + _KCP_DATA
    if framing.path:
        nonce, key = os.urandom(12), hashlib.sha256(framing.path.encode()).digest()[:16]
        packet = nonce + AESGCM(key).encrypt(nonce, segment, None)
    else:
        packet = _kcp_scrambled(len(segment).to_bytes(2) + segment)
    if framing.mode == "dns":  # a query for the host; Xray's default one has 13 characters
        return [bytes(18 + (len(framing.host) or 13)) + packet]
    return [bytes(_KCP_HEADER_BYTES.get(framing.mode, 0)) + packet]


def _kcp_scrambled(body: bytes) -> bytes:
    checksum = 0x811C9DC5  # FNV-1a
    for byte in body:
        checksum = (checksum ^ byte) * 0x01000193 & 0xFFFFFFFF
    packet = bytearray(checksum.to_bytes(4) + body)
    for index in range(4, len(packet)):
        packet[index] ^= packet[index - 4]
    return bytes(packet)


async def first_to_answer(
    hosts: Sequence[str], port: int, greeting: Sequence[bytes], mark: int | None, timeout: float
) -> str:
    """With no greeting, the first address that has a route."""

    async def ask(place: int, host: str) -> str:
        await asyncio.sleep(place * ATTEMPT_DELAY)  # the address in use gets a head start
        with open_socket(family_of(host), socket.SOCK_DGRAM, mark) as sock:
            try:
                uplinks.aim(sock, host)
                sock.connect(socket_address(host, port))
                while greeting and not await _answered(sock, greeting):
                    pass
            except OSError as error:
                raise refusal_for(error.errno, f"{show_endpoint(host, port)} (UDP)") from None
        return host

    attempts = [asyncio.create_task(ask(*each)) for each in enumerate(hosts[:MAX_ATTEMPTS])]
    failure = Refused(Refusal.NO_SUCH_NAME, "there is no address to connect to")
    try:
        pending = set(attempts)
        async with asyncio.timeout(timeout):
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for attempt in done:
                    try:
                        return attempt.result()
                    except Refused as refused:
                        failure = refused
        raise failure
    except TimeoutError:
        raise refusal_for(errno.ETIMEDOUT, f"{show_endpoint(hosts[0], port)} (UDP)") from None
    finally:
        for attempt in attempts:
            attempt.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)


async def _answered(sock: socket.socket, greeting: Sequence[bytes]) -> bool:
    with suppress(TimeoutError, BlockingIOError):
        for packet in greeting:
            sock.send(packet)
        async with asyncio.timeout(RESEND_INTERVAL):
            await readable(sock.fileno())
        sock.recv(2048)
        return True
    return False


async def look_up(host: str, bootstrap: Bootstrap) -> list[str]:
    """Never empty: raises `Refused` instead."""
    reason = "it has no address"
    try:
        async with asyncio.timeout(RESOLVE_TIMEOUT):
            if found := list(filter(None, map(as_address, await bootstrap(host)))):
                return found
    except TimeoutError:
        reason = "timed out"
    except Exception as error:  # whatever went wrong, the watcher must live to retry
        reason = printable(str(error))
    raise Refused(Refusal.NO_SUCH_NAME, f"cannot resolve {host}: {reason}")


class Health(ABC):
    """A node's state, which a task keeps up to date."""

    def __init__(self, name: str, host: str) -> None:
        self._name = printable(name)
        self._doubt = asyncio.Event()
        self.addresses: list[str] = []  # of a node with one server; the working one first
        self.problem: str | None = None
        self.next_change = NextChange()  # of those two
        self.vigilant = True  # while down, it is probed even when no flow asks for it
        self.located = asyncio.Event()  # it has an address, or is down
        self.judged = asyncio.Event()  # it is known to be up or down
        self._patience = asyncio.get_running_loop().call_later(
            FIRST_PROBE_WAIT, self._record, f"no answer from {host} yet"
        )
        self._watcher = supervise(f"watch node {self._name}", self._watch)

    def suspect(self) -> None:
        self._doubt.set()

    def network_changed(self) -> None:
        if not self._watcher.done() and not self._watcher.cancelling():
            self._watcher.cancel()
            self._watcher = supervise(f"watch node {self._name}", self._watch)

    async def confirm(self) -> None:
        """Brings `problem` up to date for a flow that is about to be refused."""
        await self.judged.wait()

    def stop(self) -> list[asyncio.Task[None]]:
        """Returns the cancelled tasks, to be awaited."""
        self._patience.cancel()
        self.problem = "it was changed or removed"
        self.next_change.announce()
        self.located.set()
        self.judged.set()
        self._watcher.cancel()
        return [self._watcher]

    @abstractmethod
    async def _watch(self) -> None: ...

    def _record(self, problem: str | None) -> None:
        if problem and not self.problem:
            log.warning("node %s is down: %s", self._name, problem)
            self.next_change.announce()
        elif self.problem and not problem:
            log.info("node %s is up", self._name)
        self.problem = problem
        self._patience.cancel()
        self.located.set()
        self.judged.set()


class Unusable(Health):
    """Down for a reason that no probe can change."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, "")
        self._record(problem)

    async def _watch(self) -> None:
        """There is nothing to watch."""


class ServerHealth(Health):
    """Probes at the start, when in doubt and while down. A healthy node gets no other traffic."""

    def __init__(
        self,
        name: str,
        node: EngineNode | SocksProxy | HttpProxy,
        mark: int | None,
        bootstrap: Bootstrap,
        on_moved: Callable[[], None],
        last_address: str | None = None,
        is_own_port: IsOwnPort = lambda _address, _port: False,
    ) -> None:
        super().__init__(name, node.host)
        self._is_own_port = is_own_port
        self._node, self._mark = node, mark
        self._bootstrap, self._on_moved = bootstrap, on_moved
        self._named = as_address(node.host) is None
        self._resolved_at = -math.inf
        self._quick_probe: asyncio.Task[None] | None = None
        if not self._named:
            last_address = node.host
        if last_address:
            self.addresses = [last_address]
            self.located.set()

    def leads_back(self) -> bool:
        """Whether the node's server is Turnout itself."""
        return any(self._is_own_port(address, self._node.port) for address in self.addresses)

    async def confirm(self) -> None:
        if not self.judged.is_set():
            await self.judged.wait()
        elif self.problem and not self._watcher.cancelling():
            if self._quick_probe is None or self._quick_probe.done():
                self._quick_probe = asyncio.create_task(self._probe_quickly())
            await asyncio.wait([self._quick_probe])

    def stop(self) -> list[asyncio.Task[None]]:
        if self._quick_probe is None:
            return super().stop()
        self._quick_probe.cancel()
        return [*super().stop(), self._quick_probe]

    async def _watch(self) -> None:
        resolve, wanted_at = True, time.monotonic()
        while True:
            if self._doubt.is_set():
                wanted_at = time.monotonic()
            self._doubt.clear()
            try:
                if resolve:
                    await self._resolve()
                await self._probe(PROBE_TIMEOUT)
            except Refused as refused:
                if refused.refusal is not Refusal.OVERLOADED:  # our trouble, not the node's
                    self._record(str(refused))
            await asyncio.sleep(PROBE_INTERVAL)
            if self.judged.is_set() and (self.problem is None or not self.vigilant):
                await self._doubt.wait()
            elif (unwanted := time.monotonic() - wanted_at - BACK_OFF_AFTER) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(unwanted, MAX_PROBE_INTERVAL)):
                        await self._doubt.wait()
            stale = time.monotonic() - self._resolved_at > RESOLVE_INTERVAL
            resolve = not self.addresses or (stale and self.problem is not None)

    async def _probe_quickly(self) -> None:
        with suppress(Refused, TimeoutError):
            async with asyncio.timeout(QUICK_PROBE_TIMEOUT):
                if not self.addresses:
                    await self._resolve()
                await self._probe(QUICK_PROBE_TIMEOUT)

    async def _resolve(self) -> None:
        """Keeps the old addresses when the look-up fails, since they may well still work."""
        if not self._named:
            return
        try:
            found = await look_up(self._node.host, self._bootstrap)
        except Refused:
            if not self.addresses:
                raise
        else:
            # Staying with the address in use spares the engine a restart.
            self._use(sorted(found, key=lambda address: address not in self.addresses[:1]))
        finally:
            self._resolved_at = time.monotonic()

    async def _probe(self, timeout: float) -> None:
        hosts, port = self.addresses, self._node.port
        if self.leads_back():
            raise Refused(Refusal.NODE_DOWN, OWN_PORT)
        if uses_udp(self._node):
            reached = await first_to_answer(hosts, port, greeting(self._node), self._mark, timeout)
        else:
            sock, reached = await connect_tcp(hosts, port, self._mark, timeout)
            sock.close()
        self._use(sorted(self.addresses, key=lambda address: address != reached))
        self._record(None)

    def _use(self, addresses: list[str]) -> None:
        moved = addresses[:1] != self.addresses[:1]
        self.addresses = addresses
        self.located.set()
        if moved:
            self.next_change.announce()
            self._on_moved()
