"""What the dialers of all nodes share: refusing, with the reason, while the node is down."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from turnout.core.facts import Transport
from turnout.core.protocols import DatagramHandler, DatagramLink, Refusal, Refused, Stream
from turnout.nodes.model import Node
from turnout.upstream.describe import describe_route
from turnout.upstream.health import Health

NodeKind = TypeVar("NodeKind", bound=Node, covariant=True)


class NodeDialer(ABC, Generic[NodeKind]):
    takes_names = True
    ipv6 = True
    dns_servers: Sequence[str] = ()

    def __init__(self, name: str, node: NodeKind, health: Health, mark: int | None) -> None:
        self.name, self.node, self.health, self._mark = name, node, health, mark

    def describe(self) -> str:
        return describe_route(self.name, self.node)

    def problem(self) -> str | None:
        return self.health.problem

    def check(self, host: str, transport: Transport) -> None:
        if problem := self.problem():
            self.suspect()
            raise self._down(problem)

    def suspect(self) -> None:
        self.health.suspect()

    async def confirm(self) -> None:
        """Brings `problem` up to date for a flow that is about to be refused."""
        await self.health.confirm()

    def stop(self) -> list[asyncio.Task[None]]:
        """Returns the cancelled tasks, to be awaited."""
        return self.health.stop()

    @abstractmethod
    async def connect(self, hosts: Sequence[str], port: int) -> Stream: ...

    @abstractmethod
    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink: ...

    async def _require_up(self) -> None:
        await self.health.confirm()
        if self.health.problem:
            raise self._down(self.health.problem)

    def _down(self, reason: str) -> Refused:
        return Refused(Refusal.NODE_DOWN, f"node {self.name} is down: {reason}")

    def _unreachable(self, refused: Refused) -> Refused:
        """Failing to reach the node says nothing about the flow's destination."""
        return refused if refused.refusal is Refusal.OVERLOADED else self._down(str(refused))


class UnusableDialer(NodeDialer[Node]):
    """Stands for a node that no installed engine can carry."""

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        raise self._down(str(self.problem()))

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        raise self._down(str(self.problem()))
