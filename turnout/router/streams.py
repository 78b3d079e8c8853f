"""Takes one TCP flow from its first packet or request to the relay."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from turnout.core.addresses import Endpoint
from turnout.core.app_protocols import Candidates, stream_protocols
from turnout.core.facts import Fact
from turnout.core.protocols import Carrier, Refusal, Refused, Stream
from turnout.core.sniffing import INCOMPLETE, MAX_HELLO, Incomplete, begins_tls, sniff_stream
from turnout.core.verdict import DIRECT
from turnout.relay.sockets import reset, tune
from turnout.router.flow import Flow
from turnout.router.router import Router

# Completes the client's handshake. It is given the upstream if that is connected already.
Accept = Callable[[Stream | None], Awaitable[Stream]]
# Offers a judged flow to a cheaper carrier, and says whether that took it.
Divert = Callable[[Flow], bool]

CLIENT_SPEAKS_FIRST = (80, 443)
SERVER_SPEAKS_FIRST = (21, 23, 25, 110, 143, 587, 3306, 5900)
SHORT_SILENCE = 0.02
PROTOCOL_SILENCE = 0.5
LONG_SILENCE = 2.0
HELLO_TIMEOUT = 15.0  # from the first byte
ODD_PORT_TIMEOUT = 1.0  # there, what looks like the start of a hello may be a whole message
# While neither side speaks, waiting delays nothing. Browsers open connections ahead of need.
SILENCE_TIMEOUT = 300.0


async def carry(
    router: Router, flow: Flow, client: Stream, accepted: Callable[[Endpoint | None], bytes]
) -> None:
    """Carries a proxy client's connection. After `Refused` the socket is the caller's."""

    async def accept(upstream: Stream | None) -> Stream:
        with contextlib.suppress(OSError):  # the relay finds out that a side has gone
            bound = upstream.socket.getsockname()[:2] if upstream else None
            client.socket.send(accepted(bound))
        return client

    has_hello = bool(client.unread) and sniff_stream(client.unread) is not None
    await Connection(router, flow, accept).run(has_hello=has_hello)


def check_hello(router: Router, flow: Flow, client: Stream, upstream: Stream) -> None:
    """Takes over an open direct flow on a port that is not sniffed, and relays it if it may.

    It has been dialled first, so a refusal was real, and the server may speak first. If its hello,
    however late, has a name with another route, the flow ends unused and another begins.
    """
    flow.carrier = silence = _Silence()
    router.start_task(_with_client(router, flow, client).relay_if_hello_agrees(upstream, silence))


def _with_client(router: Router, flow: Flow, client: Stream) -> "Connection":
    async def accept(_upstream: Stream | None) -> Stream:
        return client

    return Connection(router, flow, accept, client)


class _Silence:
    """Carries a flow of which nothing has been passed on yet."""

    sent = received = 0

    def __init__(self) -> None:
        self.ended: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    def close(self) -> None:
        if not self.ended.done():
            self.ended.set_result(True)


class Connection:
    """The client's handshake is completed only after dialling, unless its bytes are needed."""

    __slots__ = (
        "_accept",
        "_client",
        "_early",
        "_early_hosts",
        "_early_route",
        "_early_rules",
        "_flow",
        "_has_hung_up",
        "_has_waited",
        "_router",
    )

    def __init__(
        self, router: Router, flow: Flow, accept: Accept, client: Stream | None = None
    ) -> None:
        """`client` is given if its handshake is complete already."""
        self._router, self._flow, self._accept, self._client = router, flow, accept, client
        self._early: asyncio.Task[Stream] | None = None
        self._early_route = ""
        self._early_hosts: Sequence[str] = ()
        self._has_waited = self._has_hung_up = False
        self._early_rules = router.judge.changes.checkpoint()

    async def run(self, divert: Divert | None = None, has_hello: bool = False) -> None:
        """Raises only while the client's handshake is incomplete."""
        router, flow = self._router, self._flow
        upstream = None
        try:
            await router.admit(flow, self._sniff, self._identify, has_hello)
            if self._client is None and divert is not None and divert(flow):
                return
            upstream = await self._dial()
            checkpoint, route = router.judge.changes.checkpoint(), flow.route
            if self._client is None:
                self._client = await self._accept(upstream)
                if checkpoint.rules_changed:
                    router.judge.evaluate(flow)
                if not upstream.unread and route == DIRECT and router.judge.needs_hello(flow):
                    router.track(flow, _Silence())
                    check_hello(router, flow, self._client, upstream)
                    return
        except BaseException as error:
            if upstream is not None:
                upstream.socket.close()
            if self._client is not None:
                reset(self._client.socket)
            if isinstance(error, Refused):
                router.table.refuse(flow, error)
                if self._client is not None:
                    return
            raise
        finally:
            self._drop_early()
        router.track(flow, link := self._join(upstream))
        if checkpoint.rules_changed and not router.judge.may_stay(flow, route):
            link.close()

    def _join(self, upstream: Stream) -> Carrier:
        client, finish = self._client, partial(self._router.finish, self._flow)
        assert client is not None
        sockets, early = (client.socket, upstream.socket), (client.unread, upstream.unread)
        self._router.expect_related(self._flow)
        return self._router.relay.join(*sockets, *early, finish)

    async def _dial(self) -> Stream:
        if self._early is not None and self._early_holds():
            await asyncio.wait([self._early])
            is_named = self._flow.facts.by_name or self._flow.has_stand_in
            if is_named and not self._early.exception():
                reached = self._early_route, self._early.result(), self._early_hosts
                await self._router.locate(self._flow, *reached)
            await self._router.judge.settle(self._flow)
            picked = self._router.judge.node_for(self._flow)
            if self._early_holds() and picked == self._flow.node:
                early, self._early = self._early, None
                return early.result()
        self._drop_early()
        return await self._router.dial(self._flow)

    def _early_holds(self) -> bool:
        """Whether the early dial took the flow's route, under the settings that hold now."""
        return self._early_route == self._flow.route and not self._early_rules.rules_changed

    async def relay_if_hello_agrees(self, upstream: Stream, silence: _Silence) -> None:
        router, flow, client = self._router, self._flow, self._client
        assert client is not None
        with contextlib.ExitStack() as unless_joined:
            for sock in (client.socket, upstream.socket):
                tune(sock)
                unless_joined.callback(reset, sock)
            unless_joined.callback(router.finish, flow)
            with _readable(client.socket) as spoke, _readable(upstream.socket) as greeted:
                if not client.unread:
                    events = [spoke, greeted, silence.ended]
                    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
            try:
                agrees = silence.ended.done() or await self._hello_agrees(client)
            except Refused as refused:
                router.table.refuse(flow, refused)
                return
            if silence.ended.done():
                return
            unless_joined.pop_all()
        if agrees:
            flow.carrier = self._join(upstream)
            return
        router.finish(flow)
        upstream.socket.close()
        named = Flow(flow.ingress, "tcp", flow.client, flow.host, flow.port, flow.listener)
        named.direct_way = flow.direct_way
        await _with_client(router, named, self._client or client).run(has_hello=True)

    async def _hello_agrees(self, client: Stream) -> bool:
        judge, flow, has_spoken = self._router.judge, self._flow, bool(client.unread)
        with contextlib.suppress(OSError):  # it is silent, or the relay will find that it has gone
            has_spoken = has_spoken or bool(client.socket.recv(1, socket.MSG_PEEK))
        if not has_spoken or (name := await self._sniff()) is None:
            return True
        self._router.table.nameless -= judge.went_nameless(flow)
        named = replace(flow, facts=replace(flow.facts))
        judge.take_name(named, name)
        await judge.settle(named, self._sniff, self._identify)
        if named.route == DIRECT:
            flow.facts, flow.possible_names = named.facts, named.possible_names
            flow.tried, flow.verdict = named.tried, named.verdict
            flow.owner, flow.owner_keys = named.owner, named.owner_keys
        return named.route == DIRECT

    async def _sniff(self) -> str | None:
        return await self._read(sniff_stream)

    async def _identify(self) -> Candidates:
        await self._read(lambda data: INCOMPLETE if stream_protocols(data)[1:] else None)
        assert self._client is not None
        if data := self._client.unread:
            return stream_protocols(data)
        early = self._early
        if self._has_hung_up:
            return (None,)
        if early is None or not early.done():
            return ()
        if early.exception():  # which ends the flow, unless it is dialled again
            return () if self._early_rules.rules_changed else (None,)
        greeting = early.result().unread
        with contextlib.suppress(OSError):
            greeting = greeting or early.result().socket.recv(MAX_HELLO, socket.MSG_PEEK)
        if not greeting:
            return ()
        return ("ssh",) if greeting.startswith(b"SSH-") else (None,)

    async def _read(self, sniff: Callable[[bytes], str | Incomplete | None]) -> str | None:
        """Holds back the client's bytes until `sniff` has its answer, or no more are to come."""
        if self._client is None:
            self._client = await self._accept(None)
            self._flow.is_checked_later = False  # the kernel will not carry it
        client, data = self._client.socket, self._client.unread
        loop, is_web = asyncio.get_running_loop(), self._flow.port in CLIENT_SPEAKS_FIRST
        began = loop.time()

        def deadline() -> float:
            if not data:
                return began + SILENCE_TIMEOUT
            return began + (HELLO_TIMEOUT if is_web or begins_tls(data) else ODD_PORT_TIMEOUT)

        with contextlib.suppress(OSError):  # TimeoutError is one
            async with asyncio.timeout_at(deadline()) as time_limit:
                while (name := sniff(data) if data else INCOMPLETE) is INCOMPLETE:
                    try:
                        more = client.recv(MAX_HELLO)
                    except BlockingIOError:
                        if self._has_waited or not await self._client_speaks(client, bool(data)):
                            break
                        continue
                    if not more:
                        self._has_hung_up = True
                        break
                    began = began if data else loop.time()
                    data += more
                    time_limit.reschedule(deadline())
                    self._client = Stream(client, data)
                else:
                    return name
        if time_limit.expired() and begins_tls(data):  # the rest of it could name any site
            raise Refused(Refusal.TIMED_OUT, "its TLS hello did not end")
        self._has_waited = True
        return None

    async def _client_speaks(self, client: socket.socket, has_begun: bool) -> bool:
        """Waits for the client. If it stays silent, dials as if for no name and hears both."""
        judge = self._router.judge
        with _readable(client) as spoke:
            if has_begun or self._early is not None:
                return await spoke
            while True:
                self._early_rules.advance()
                nameless = replace(self._flow, facts=replace(self._flow.facts))
                judge.evaluate(nameless)
                needs_protocol = Fact.PROTOCOL in nameless.unsettled
                nameless.facts.protocol = None
                is_open = bool(judge.evaluate(nameless))
                # Even a bare connection would show a tunnelled site's address to the local network.
                risky = is_open or nameless.route == DIRECT
                patience = _patience(nameless.port, needs_protocol) if risky else SHORT_SILENCE
                await asyncio.wait([spoke], timeout=patience)
                if is_open and not spoke.done():
                    await judge.settle(nameless)
                if spoke.done():
                    return True
                if not self._early_rules.rules_changed:
                    break
            self._early_route = nameless.route
            self._early = early = asyncio.create_task(self._dial_early(nameless))
            both: list[asyncio.Future[Any]] = [spoke, early]
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            if spoke.done():
                return True
            if early.exception():
                await asyncio.wait([spoke], timeout=LONG_SILENCE)
            elif not early.result().unread:
                with _readable(early.result().socket) as greeted:
                    await asyncio.wait([spoke, greeted], return_when=asyncio.FIRST_COMPLETED)
            return spoke.done()

    async def _dial_early(self, nameless: Flow) -> Stream:
        failed: set[str] = set()
        while True:
            dialer, hosts = await self._router.select_dialer(nameless)
            if self._early_rules.rules_changed:  # `_dial` drops this attempt and makes another
                raise Refused(Refusal.BLOCKED, "the rules have changed")
            self._flow.member, self._early_hosts = nameless.member, hosts
            try:
                return await dialer.connect(hosts, nameless.port)
            except Refused as refused:
                may_retry = await self._router.has_other_member(nameless, refused, failed)
                if not may_retry or self._early_rules.rules_changed:
                    raise

    def _drop_early(self) -> None:
        early, self._early = self._early, None
        if early is not None and not early.cancel() and not early.exception():
            early.result().socket.close()


def _patience(port: int, needs_protocol: bool) -> float:
    """How long a silent client is waited for, before a connection that may be direct."""
    if port in CLIENT_SPEAKS_FIRST:
        return LONG_SILENCE
    return PROTOCOL_SILENCE if needs_protocol and port not in SERVER_SPEAKS_FIRST else SHORT_SILENCE


@contextlib.contextmanager
def _readable(watched: socket.socket) -> Iterator[asyncio.Future[bool]]:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = loop.create_future()

    def notice() -> None:
        loop.remove_reader(descriptor)
        if not ready.done():
            ready.set_result(True)

    descriptor = watched.fileno()
    loop.add_reader(descriptor, notice)
    try:
        yield ready
    finally:
        loop.remove_reader(descriptor)
