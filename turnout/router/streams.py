"""Takes one TCP flow from its first packet or request to the relay."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

from turnout.core.addresses import Endpoint
from turnout.core.protocols import Refusal, Refused, Stream
from turnout.core.sniffing import INCOMPLETE, MAX_HELLO, sniff_stream
from turnout.core.verdict import DIRECT
from turnout.relay.sockets import reset
from turnout.router.flow import Flow
from turnout.router.router import Router

# Completes the client's handshake. It is given the upstream if that is connected already.
Accept = Callable[[Stream | None], Awaitable[Stream]]
# Offers a judged flow to a cheaper carrier, and says whether that took it.
Divert = Callable[[Flow], bool]

CLIENT_SPEAKS_FIRST = (80, 443)
SHORT_SILENCE = 0.02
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

    await Connection(router, flow, accept).run()


class Connection:
    """The client's handshake is completed only after dialling, unless a name must be sniffed."""

    __slots__ = ("_accept", "_client", "_early", "_early_route", "_early_rules", "_flow", "_router")

    def __init__(self, router: Router, flow: Flow, accept: Accept) -> None:
        self._router, self._flow, self._accept = router, flow, accept
        self._client: Stream | None = None
        self._early: asyncio.Task[Stream] | None = None
        self._early_route = ""
        self._early_rules = router.judge.changes.checkpoint()

    async def run(self, divert: Divert | None = None) -> None:
        """Raises only while the client's handshake is incomplete."""
        router, flow = self._router, self._flow
        upstream = None
        try:
            await router.admit(flow, self._sniff)
            if self._client is None and divert is not None and divert(flow):
                return
            upstream = await self._dial()
            checkpoint = router.judge.changes.checkpoint()
            if self._client is None:
                self._client = await self._accept(upstream)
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
        client = self._client
        link = router.relay.join(
            client.socket,
            upstream.socket,
            client.unread,
            upstream.unread,
            lambda: router.finish(flow),
        )
        router.track(flow, link)
        if checkpoint.rules_changed:
            route = flow.route
            router.judge.evaluate(flow)
            if not router.judge.may_stay(flow, route):
                link.close()

    async def _dial(self) -> Stream:
        if self._early is not None and self._early_holds():
            await asyncio.wait([self._early])
            await self._router.judge.settle(self._flow)
            picked = self._router.judge.in_use(self._flow.route)
            if self._early_holds() and picked == self._flow.node:
                early, self._early = self._early, None
                return early.result()
        self._drop_early()
        return await self._router.dial(self._flow)

    def _early_holds(self) -> bool:
        """Whether the early dial took the flow's route, under the settings that hold now."""
        return self._early_route == self._flow.route and not self._early_rules.rules_changed

    async def _sniff(self) -> str | None:
        self._client = client = await self._accept(None)
        data = client.unread
        hello = HELLO_TIMEOUT if self._flow.port in CLIENT_SPEAKS_FIRST else ODD_PORT_TIMEOUT
        with contextlib.suppress(OSError):  # TimeoutError is one
            async with asyncio.timeout(hello if data else SILENCE_TIMEOUT) as time_limit:
                while (name := sniff_stream(data) if data else INCOMPLETE) is INCOMPLETE:
                    try:
                        more = client.socket.recv(MAX_HELLO)
                    except BlockingIOError:
                        if not await self._client_speaks(client.socket, has_begun=bool(data)):
                            return None
                        continue
                    if not more:
                        return None
                    if not data:
                        time_limit.reschedule(asyncio.get_running_loop().time() + hello)
                    data += more
                    self._client = Stream(client.socket, data)
                return name
        return None

    async def _client_speaks(self, client: socket.socket, has_begun: bool) -> bool:
        """Waits for the client. If it stays silent, dials as if for no name and hears both."""
        with _readable(client) as spoke:
            if has_begun or self._early is not None:
                return await spoke
            while True:
                self._early_rules.advance()
                nameless = replace(self._flow, facts=replace(self._flow.facts))
                self._router.judge.evaluate(nameless)
                # Even a bare connection would show a tunnelled site's address to the local network.
                risky = nameless.route == DIRECT and nameless.port in CLIENT_SPEAKS_FIRST
                await asyncio.wait([spoke], timeout=LONG_SILENCE if risky else SHORT_SILENCE)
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
            self._flow.member = nameless.member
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
