"""Finds an answer: in the route's cache, in a query already under way, or upstream."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from turnout.core.protocols import Refusal, Refused
from turnout.dns.cache import Cache, Entry
from turnout.dns.quota import Quota
from turnout.dns.selection import Plan, Target
from turnout.dns.upstreams import Nameservers
from turnout.dns.wire import Query

# For each list of servers on each route, so that one that hangs cannot starve the others.
MAX_IN_FLIGHT: Final = 768
MAX_JOINED: Final = 1536  # clients' queries that wait on one already in flight


@dataclass(slots=True)
class _RouteState:
    cache: Cache = field(default_factory=Cache)
    flights: dict[Hashable, asyncio.Task[Entry]] = field(default_factory=dict)
    quotas: dict[tuple[Target, ...], tuple[Quota, Quota]] = field(default_factory=dict)


class Lookups:
    def __init__(
        self, upstreams: Nameservers, strip_ech: bool, on_stale: Callable[[], None]
    ) -> None:
        """`on_stale` is called before a live answer is dropped or replaced."""
        self.strip_ech = strip_ech
        self._on_stale = on_stale
        self._upstreams = upstreams
        self._routes: dict[str, _RouteState] = {}
        self._tasks: set[asyncio.Task[Entry]] = set()

    def cached(self, query: Query, plan: Plan, ipv6: bool) -> Entry | None:
        state = self._routes.get(plan.route)
        return state.cache.get((query.key, plan.targets, ipv6)) if state else None

    def fetch(self, query: Query, plan: Plan, ipv6: bool, asker: str = "") -> asyncio.Task[Entry]:
        """The task is shared by all who ask the same, so none of them may cancel it.

        The daemon's own look-ups have no `asker`.
        """
        state = self._routes.get(plan.route) or self._routes.setdefault(plan.route, _RouteState())
        key = (query.key, plan.targets, ipv6)
        if plan.targets not in state.quotas:
            state.quotas[plan.targets] = Quota(MAX_IN_FLIGHT), Quota(MAX_JOINED)
        in_flight, joined = state.quotas[plan.targets]
        if flight := state.flights.get(key):
            if asker:
                _check_room(joined, asker, plan)
                joined.hold(asker, flight)
            return flight
        _check_room(in_flight, asker, plan)
        flight = state.flights[key] = asyncio.create_task(self._fly(state, key, query, plan, ipv6))
        in_flight.hold(asker, flight)
        self._tasks.add(flight)
        flight.add_done_callback(self._landed)
        return flight

    def drop(self, matches: Callable[[str], bool]) -> None:
        """Queries under way still reach their askers, but not the new cache."""
        self._on_stale()
        self._routes = {route: state for route, state in self._routes.items() if not matches(route)}

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _landed(self, flight: asyncio.Task[Entry]) -> None:
        self._tasks.discard(flight)
        if not flight.cancelled():
            flight.exception()  # its askers may all have left

    async def _fly(
        self, state: _RouteState, key: Hashable, query: Query, plan: Plan, ipv6: bool
    ) -> Entry:
        from turnout.dns.digest import digest  # dnspython is slow to import

        try:
            read = partial(digest, query, ipv6=ipv6, strip_ech=self.strip_ech)
            entry = await self._upstreams.ask(plan.targets, query, read)
        finally:
            del state.flights[key]
        if state.cache.get(key):
            self._on_stale()
        state.cache.put(key, entry)
        return entry


def _check_room(quota: Quota, asker: str, plan: Plan) -> None:
    if not quota.has_room(asker):
        whose = f" from {asker}" if asker else ""
        raise Refused(Refusal.OVERLOADED, f"too many DNS queries{whose} wait on {plan.targets[0]}")
