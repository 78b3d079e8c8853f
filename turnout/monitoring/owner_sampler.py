"""Finds the applications that no rule needed, for as long as somebody looks."""

import asyncio
import time
from collections.abc import Callable, Iterable

from turnout.apps.owners import Owner, Owners
from turnout.apps.process_model import Socket
from turnout.core.pacing import paced
from turnout.router.flow import Flow
from turnout.router.local import is_ours
from turnout.router.router import Router

ATTENTION_SECONDS = 10.0
GLANCES_A_SECOND = 200  # each holds up a new flow, so a flood's are left for `find`
SAMPLES_A_SECOND = 20


class Onlooker:
    def __init__(self, router: Router, on_found: Callable[[Flow], None]) -> None:
        self._router, self._on_found = router, on_found
        self._owners: Owners = router.judge.owners
        self._until = 0.0
        self._glances = self._samples = self._total = 0
        self._turn = asyncio.Lock()

    @property
    def is_attending(self) -> bool:
        return self._router.table.on_number is not None

    async def attend(self) -> None:
        """From now on, and for a while, new flows are looked at before they can end."""
        await self._owners.learn_apps()
        self._until = time.monotonic() + ATTENTION_SECONDS
        if not self.is_attending:
            self._router.table.on_number = self._glance
            self._total = self._router.table.counts().total
            self._slow_down(True)

    def tick(self) -> None:
        """Once a second."""
        self._samples = 0
        if not self.is_attending:
            return
        before, self._total, self._glances = self._total, self._router.table.counts().total, 0
        is_over, is_flood = time.monotonic() > self._until, self._total - before > GLANCES_A_SECOND
        if is_over:
            self._router.table.on_number = None
        self._slow_down(not (is_over or is_flood))

    def sample(self, flow: Flow) -> None:
        """A quick look at a few flows, even when nobody attends."""
        if self._samples < SAMPLES_A_SECOND:
            self._samples += 1
            self._look_quickly(flow)

    async def find(self, flows: Iterable[Flow]) -> None:
        """Each flow is looked for once. One scan of the processes, on a thread, serves them all."""
        async with self._turn:
            sockets: dict[Flow, Socket] = {}
            unknown = [flow for flow in flows if not flow.was_sought and not flow.program]
            async for flow in paced(unknown):
                if socket := self._socket_of(flow):
                    sockets[flow] = socket
            holders = await self._owners.holders_of(set(sockets.values())) if sockets else {}
            for flow in unknown:
                flow.was_sought = True
                if flow in sockets:
                    self._found(flow, holders.get(sockets[flow]))

    def _glance(self, flow: Flow) -> None:
        self._glances += 1
        if self._glances == GLANCES_A_SECOND:
            self._slow_down(False)
        elif self._glances < GLANCES_A_SECOND and not flow.program:
            self._look_quickly(flow)

    def _look_quickly(self, flow: Flow) -> None:
        if socket := self._socket_of(flow):
            flow.seen_owner = self._owners.likely_holder_of(socket)

    def _found(self, flow: Flow, owner: Owner | None) -> None:
        if owner is not None and not flow.program:
            flow.seen_owner = owner
            self._on_found(flow)

    def _socket_of(self, flow: Flow) -> Socket | None:
        if flow.protocol is not None or not is_ours(flow.client[0]):
            return None
        remote = flow.listener or (flow.host, flow.port)
        return self._owners.socket_of(flow.transport, flow.client, remote)

    def _slow_down(self, slow: bool) -> None:
        """A flow that the relay takes by itself may be over before Python hears of it."""
        if express := self._router.express:
            asyncio.get_running_loop().call_soon(express.stand_aside, slow)
