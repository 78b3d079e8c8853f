"""A judge, a resolver and nodes for a command that runs while no daemon does."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Self

from turnout.apps.catalog import Catalog
from turnout.apps.owners.lookup import Owners
from turnout.config.chains import vias_in_force, with_fronts
from turnout.config.model import Config
from turnout.config.networks import networks_used
from turnout.control.messages import ExplainQuery, Explanation
from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport
from turnout.core.networks import UNIDENTIFIED
from turnout.core.protocols import Answer, Dialer, NameRoute, Refusal, Refused
from turnout.dns.resolver import NameResolver
from turnout.router.attachment import identify
from turnout.router.judge import Judge
from turnout.router.query_judge import QueryJudge
from turnout.router.snapshot import Snapshot, load_snapshot


class Offline:
    """The daemon's judge and resolver, with no way out to the network."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.resolver = NameResolver(self, self, snapshot.config.dns, sets=snapshot.dns_sets)
        owners = Owners(Catalog().apps)
        self.judge = Judge(snapshot, lambda _address: True, owners, lambda: self.resolver)
        self._query_judge = QueryJudge(self.judge)

    def dialer(self, route: str) -> Dialer:
        raise Refused(Refusal.NODE_DOWN, "Turnout is not running")

    async def route_name(
        self, name: str, asker: Endpoint | None, transport: Transport
    ) -> NameRoute:
        return await self._query_judge.route_name(name, asker, transport)

    async def observe(self, answer: Answer) -> None:
        self.judge.learn(answer)


class OfflineExplainer:
    """Answers `explain` for callers that have no event loop."""

    def __init__(self, config: Config) -> None:
        attachment = identify() if networks_used(config) else UNIDENTIFIED
        self._judge = Offline(load_snapshot(config, attachment=attachment)).judge
        self._runner = asyncio.Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._judge.owners.close()
        self._runner.close()

    def explain(self, queries: Sequence[ExplainQuery]) -> list[Explanation]:
        from turnout.router.explain import explain

        async def each() -> list[Explanation]:
            await self._judge.owners.configure(self._judge.snapshot.rule_keys, track=False)
            return [await explain(self._judge, query, None) for query in queries]

        return self._runner.run(each())


class Standalone(Offline):
    """Adds a way out, through only those nodes that turn out to be needed."""

    def __init__(self, snapshot: Snapshot) -> None:
        from turnout.upstream.manager import Upstreams  # slow to import, and `explain` needs none

        super().__init__(snapshot)
        self._config = snapshot.config
        self._started: set[str] = set()
        self.upstreams = Upstreams(None, lambda name: self.resolver.bootstrap(name, fresh=True))

    async def start(self, route: str) -> None:
        await self.start_all([route])

    async def start_all(self, routes: Collection[str]) -> None:
        """Also starts what they are reached through."""
        from turnout.upstream.chain.front import fronts_of

        self._started.update(with_fronts(self._config, routes))
        nodes = {n: node for n, node in self._config.nodes.items() if n in self._started}
        fronts = fronts_of(vias_in_force(self._config), self, self.resolver)
        await self.upstreams.apply(nodes, nodes.keys() & routes, fronts)

    def dialer(self, route: str) -> Dialer:
        """A group stands for its first member that is up."""
        if group := self._config.groups.get(route):
            route = min(
                group.usable_nodes, key=lambda n: bool(self.upstreams.problem(n)), default=route
            )
        return self.upstreams.dialer(route)

    def front_problem(self, name: str) -> str | None:
        return self.upstreams.problem(name)

    def suspect(self, node: str) -> None:
        """No group is checked here."""

    async def recheck(self, route: str, host: str | None, node: str) -> None:
        """No group is checked here."""

    async def revive(self, route: str) -> None:
        """No group is checked here."""

    async def close(self) -> None:
        self.judge.owners.close()
        await self.resolver.close()
        await self.upstreams.close()
