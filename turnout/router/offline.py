"""`explain` while no daemon runs."""

import asyncio
from collections.abc import Sequence
from typing import Self

from turnout.apps.catalog import Catalog
from turnout.apps.owners.lookup import Owners
from turnout.config.compiled import build_classifier
from turnout.config.model import Config
from turnout.control.messages import ExplainQuery, Explanation
from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport
from turnout.core.protocols import Answer, Dialer, NameRoute, Refusal, Refused
from turnout.dns.resolver import NameResolver
from turnout.router.explain import explain
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot


class OfflineExplainer:
    """The daemon's judge and resolver, with no way out to the network."""

    def __init__(self, config: Config) -> None:
        snapshot = Snapshot(config, build_classifier(config))
        self._judge = Judge(snapshot, lambda _address: True, Owners(Catalog().apps))
        self._judge.resolver = NameResolver(self, self, config.dns)
        self._runner = asyncio.Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._judge.owners.close()
        self._runner.close()

    def explain(self, queries: Sequence[ExplainQuery]) -> list[Explanation]:
        async def each() -> list[Explanation]:
            await self._judge.owners.configure(self._judge.snapshot.rule_keys, track=False)
            return [await explain(self._judge, query, None) for query in queries]

        return self._runner.run(each())

    async def route_name(
        self, name: str, asker: Endpoint | None, transport: Transport
    ) -> NameRoute:
        return await self._judge.route_name(name, asker, transport)

    def dialer(self, route: str) -> Dialer:
        raise Refused(Refusal.NODE_DOWN, "Turnout is not running")

    async def observe(self, answer: Answer) -> None:
        self._judge.learn(answer)
