"""Checked traffic on every lane: a way in, a route, a family and a protocol."""

import asyncio
import contextlib
import itertools
import random
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import dns.exception
import dns.message
import dns.rcode

from soak import cells, plan
from tests.lab.clients import SocksClient, addresses_in, family_of
from tests.lab.plan import DIRECT_RESOLVER, ROUTER, Seen

EXCHANGES_A_SECOND = 20
ATTEMPT_SECONDS = 3.0
RETRY_SECONDS = 0.4
STREAM_PAUSE = 0.2
MIXED_NAMES = 48
_FAILURES = (OSError, EOFError)


class Lane(NamedTuple):
    name: str
    route: str
    exchange: Callable[[], Awaitable[None]]


def open_socket(machine, address, kind):
    with machine.entered():
        made = socket.socket(family_of(address), kind)
    made.setblocking(False)
    return made


class Load:
    def __init__(self, stage, resolvers):
        self._resolvers, self._numbers = resolvers, itertools.count()
        self._findings, lab = stage.findings, stage.lab
        self._host, self._lockdown = lab.host, stage.lockdown
        self._machines = {"host": lab.host, "lan": lab.lan}
        self._every_lane = list(self._lanes())
        self.lanes = [lane for lane in self._every_lane if self._is_open(lane.route)]

    async def run(self):
        """Lanes that lockdown has shut are tried too."""
        async with asyncio.TaskGroup() as tasks:
            for machine, route in itertools.product(self._machines.values(), plan.ROUTES):
                tasks.create_task(self._keep_streaming(machine, route))
            while True:
                await asyncio.sleep(1 / EXCHANGES_A_SECOND)
                tasks.create_task(self.attempt(random.choice(self._every_lane)))

    async def attempt(self, lane):
        try:
            async with asyncio.timeout(ATTEMPT_SECONDS):
                await lane.exchange()
        except _FAILURES:
            return False
        self._findings.counts["exchanges"] += 1
        if not self._is_open(lane.route):
            self._findings.add("leak", f"{lane.name} worked in lockdown")
        return True

    async def until_it_works(self, lane):
        """Attempts overlap, so that one lost packet does not hide when the lane came back."""
        attempts = set()
        try:
            while True:
                attempts.add(asyncio.create_task(self.attempt(lane)))
                again = time.monotonic() + RETRY_SECONDS
                while attempts and (left := again - time.monotonic()) > 0:
                    done, attempts = await asyncio.wait(
                        attempts, timeout=left, return_when=asyncio.FIRST_COMPLETED
                    )
                    if any(each.result() for each in done):
                        return
                await asyncio.sleep(again - time.monotonic())
        finally:
            for each in attempts:
                each.cancel()

    def _is_open(self, route):
        return route != "direct" or not self._lockdown

    def _lanes(self):
        for route in plan.ROUTES:
            yield Lane(f"socks {route} tcp", route, partial(self._by_socks, route))
            for (place, machine), family in itertools.product(self._machines.items(), (0, 1)):
                kept = machine.socket(family_of(plan.LISTED[route][family]), socket.SOCK_DGRAM)
                ways = {
                    "dns": partial(self._look_up_any, machine, route, family),
                    "tcp": partial(self._by_name, machine, route, family),
                    "udp": partial(self._by_new_socket, machine, route, family),
                    "old udp": partial(self._by_old_socket, _Kept(kept), route, family),
                }
                if family == (place == "lan"):
                    ways["sniffed"] = partial(self._by_sniffing, machine, route, family)
                for way, exchange in ways.items():
                    yield Lane(f"{place} {route} v{'46'[family]} {way}", route, exchange)

    @contextlib.asynccontextmanager
    async def _connection(self, machine, address, port):
        with open_socket(machine, address, socket.SOCK_STREAM) as made:
            await asyncio.get_running_loop().sock_connect(made, (address, port))
            reader, writer = await asyncio.open_connection(sock=made.dup())
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def _ask(self, machine, address, port, payload):
        with open_socket(machine, address, socket.SOCK_DGRAM) as made:
            made.connect((address, port))
            made.send(payload)
            return await asyncio.get_running_loop().sock_recv(made, 4096)

    async def look_up(self, machine, name, family):
        query = dns.message.make_query(name, ("A", "AAAA")[family])
        server = ROUTER.v6 if family else random.choice((ROUTER.v4, *[DIRECT_RESOLVER] * 3))
        with open_socket(machine, server, socket.SOCK_DGRAM) as made:
            if random.random() < 0.5:
                # The connection entry of the daemon's own last query is still there.
                with contextlib.suppress(OSError):
                    made.bind(("", self._resolvers[0].last_port))
            made.connect((server, 53))
            made.send(query.to_wire())
            reply = None
            # A late reply to the port's last owner is no answer, as any stub resolver knows.
            while reply is None or not query.is_response(reply):
                with contextlib.suppress(dns.exception.DNSException):
                    wire = await asyncio.get_running_loop().sock_recv(made, 4096)
                    reply = dns.message.from_wire(wire)
        if reply.rcode() != dns.rcode.NOERROR or not reply.answer:
            raise ConnectionError(f"no address for {name}")
        if not any(name in resolver.asked for resolver in self._resolvers):
            self._findings.add("wrong route", f"{name} was answered, but by neither resolver")
        self._findings.counts["names checked"] += 1
        return addresses_in(reply)

    async def look_up_mixed(self, seconds):
        """Names of every route at once, while there is no fault. Each needs an answer."""

        async def ask(machine, route):
            name = self._new_name("mixed", route)
            try:
                await asyncio.wait_for(self._resolve(machine, name, 0), seconds)
            except _FAILURES as error:
                self._findings.add("no answer", f"{name}: {error!r}")

        ways = itertools.product((self._host, self._host, self._machines["lan"]), plan.ROUTES)
        async with asyncio.TaskGroup() as tasks:
            for machine, route in itertools.islice(itertools.cycle(ways), MIXED_NAMES):
                if self._is_open(route):
                    tasks.create_task(ask(machine, route))
                    await asyncio.sleep(0.003)

    def _new_name(self, kind, route):
        """Used once, so that no cache answers it and a resolver must see this look-up."""
        first = "www." if kind == "site" else ""
        return f"{first}n{next(self._numbers)}.{kind}.{plan.zone(route)}"

    async def _resolve(self, machine, name, family):
        found, truth = await self.look_up(machine, name, family), plan.addresses_of(name)[family]
        if found != [truth]:
            self._findings.add("corruption", f"{name} is at {truth}, but the answer was {found}")
        return truth

    async def _look_up_any(self, machine, route, family):
        await self._resolve(machine, self._new_name("any", route), family)

    async def _by_name(self, machine, route, family):
        address = await self._resolve(machine, self._new_name("site", route), family)
        async with self._connection(machine, address, plan.CELL_PORT) as ends:
            await self._converse(*ends, route)

    async def _by_sniffing(self, machine, route, family):
        address = plan.SNIFFED[route][family]
        async with self._connection(machine, address, plan.SNIFFED_PORT) as ends:
            await self._converse(*ends, route)

    async def _by_socks(self, route):
        name = self._new_name("site", route).encode()
        async with self._connection(self._host, "127.0.0.1", SocksClient.default_port) as ends:
            reader, writer = ends
            writer.write(b"\5\1\0")
            await reader.readexactly(2)
            writer.write(b"\5\1\0\3" + bytes([len(name)]) + name + plan.CELL_PORT.to_bytes(2))
            _, refusal, _, kind = await reader.readexactly(4)
            if refusal:
                raise ConnectionRefusedError
            await reader.readexactly(6 if kind == 1 else 18)
            await self._converse(reader, writer, route)

    async def _by_new_socket(self, machine, route, family):
        cell = cells.make(route)
        reply = await self._ask(machine, plan.BY_PORT[route][family], plan.CELL_PORT, cell)
        line, _, echo = reply.partition(b"\n")
        self._check_route(line, route)
        self._check_echo(echo, cell)

    async def _by_old_socket(self, kept, route, family):
        """One socket for the whole leg, as a game or a call would have."""
        cell = cells.make(route)
        line, echo = await kept.ask(cell, (plan.LISTED[route][family], plan.CELL_PORT))
        self._check_route(line, route)
        self._check_echo(echo, cell)

    async def _keep_streaming(self, machine, route):
        """Long connections, so that every fault finds bytes in flight."""
        for address in itertools.cycle(plan.BY_PORT[route] + plan.LISTED[route]):
            with contextlib.suppress(*_FAILURES):
                async with (
                    asyncio.timeout(ATTEMPT_SECONDS) as limit,
                    self.open_stream(machine, address, route) as exchange,
                ):
                    while True:
                        limit.reschedule(asyncio.get_running_loop().time() + ATTEMPT_SECONDS)
                        await asyncio.sleep(STREAM_PAUSE)
                        await exchange()
            await asyncio.sleep(RETRY_SECONDS)

    @contextlib.asynccontextmanager
    async def open_stream(self, machine, address, route):
        """Yields a function that makes one more exchange on a working connection."""
        async with self._connection(machine, address, plan.CELL_PORT) as ends:
            await self._converse(*ends, route)
            yield partial(self._swap_cells, *ends, route)

    async def _converse(self, reader, writer, route):
        writer.write(f"GET / HTTP/1.1\r\nHost: www.{plan.zone(route)}\r\n\r\n".encode())
        self._check_route(await reader.readuntil(b"\n"), route)
        await self._swap_cells(reader, writer, route)

    async def _swap_cells(self, reader, writer, route):
        sent = [cells.make(route) for _ in range(random.randint(1, 12))]
        writer.write(b"".join(sent))
        for cell in sent:
            self._check_echo(await reader.readexactly(cells.SIZE), cell)

    def _check_route(self, line, route):
        try:
            seen = Seen.parse(line)
        except ValueError:
            self._findings.add("corruption", f"a reply began {line[:60]!r}")
            return
        if (taken := plan.route_from(seen.source)) != route:
            self._findings.add("wrong route", f"{seen.destination} by {taken}, not by {route}")

    def _check_echo(self, echo, cell):
        self._findings.counts["bytes checked"] += 2 * len(cell)
        if echo != cell:
            self._findings.add("corruption", f"a cell came back changed: {echo[:24]!r}")


class _Kept:
    """A UDP socket that overlapping attempts share. A cell's first bytes tell whose reply it is."""

    _KEY = 40

    def __init__(self, kept):
        self._socket, self._waiting = kept, {}
        kept.setblocking(False)
        asyncio.get_running_loop().add_reader(kept, self._receive)

    async def ask(self, cell, target):
        self._waiting[cell[: self._KEY]] = reply = asyncio.get_running_loop().create_future()
        try:
            self._socket.sendto(cell, target)
            return await reply
        finally:
            del self._waiting[cell[: self._KEY]]

    def _receive(self):
        with contextlib.suppress(OSError):
            line, _, echo = self._socket.recv(4096).partition(b"\n")
            if (reply := self._waiting.get(echo[: self._KEY])) and not reply.done():
                reply.set_result((line, echo))
