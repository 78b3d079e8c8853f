"""A judge, a resolver and nodes for a command that runs while no daemon does."""

import contextlib
from collections.abc import AsyncIterator

from turnout.apps.catalog import Catalog
from turnout.apps.owners.lookup import Owners
from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport
from turnout.core.protocols import Answer, Dialer, NameRoute
from turnout.dns.resolver import NameResolver
from turnout.router.download_dialer import DownloadDialer
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot
from turnout.upstream.manager import Upstreams


class Standalone:
    """A resolver, and only those nodes that turn out to be needed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._config = snapshot.config
        self._started: set[str] = set()
        self.judge = Judge(snapshot, lambda _address: True, Owners(Catalog().apps))
        self.judge.resolver = self.resolver = NameResolver(self, self, snapshot.config.dns)
        self.upstreams = Upstreams(None, lambda name: self.resolver.bootstrap(name, fresh=True))

    async def start(self, route: str) -> None:
        group = self._config.groups.get(route)
        self._started.update(group.nodes if group else [route])
        nodes = {n: node for n, node in self._config.nodes.items() if n in self._started}
        await self.upstreams.apply(nodes)

    def dialer(self, route: str) -> Dialer:
        """A group stands for its first member that is up."""
        if group := self._config.groups.get(route):
            route = min(group.nodes, key=lambda n: bool(self.upstreams.problem(n)), default=route)
        return self.upstreams.dialer(route)

    async def route_name(
        self, name: str, asker: Endpoint | None, transport: Transport
    ) -> NameRoute:
        return await self.judge.route_name(name, asker, transport)

    async def observe(self, answer: Answer) -> None:
        self.judge.learn(answer)

    async def close(self) -> None:
        self.judge.owners.close()
        await self.resolver.close()
        await self.upstreams.close()


@contextlib.asynccontextmanager
async def standalone(snapshot: Snapshot) -> AsyncIterator[DownloadDialer]:
    parts = Standalone(snapshot)
    try:
        yield DownloadDialer(parts.judge, parts.dialer, parts.start)
    finally:
        await parts.close()
