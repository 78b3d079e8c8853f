"""Answers each name through the route that its traffic takes.

An answer comes from that route's cache, from a query already under way, or from upstream.
"""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Final

from turnout.config.model import DnsServer, DnsSettings
from turnout.core.addresses import Endpoint, as_address
from turnout.core.facts import Transport
from turnout.core.log_throttle import LogThrottle
from turnout.core.protocols import AnswerObserver, Families, NameRoute, Refusal, Refused, Routes
from turnout.core.quota import Quota
from turnout.core.stand_ins import is_reverse_name
from turnout.core.text import printable
from turnout.core.verdict import BLOCK, DIRECT, Verdict
from turnout.dns import wire
from turnout.dns.cache import Cache, Entry, now
from turnout.dns.local import (
    STAND_IN_TYPES,
    by_suffix,
    fixed_entry,
    special_reply,
    special_zone,
    stand_in_reply,
)
from turnout.dns.nearby import SecondOpinion
from turnout.dns.reply_cache import MAX_READY_SECONDS, Ready, Steadiness
from turnout.dns.selection import PORTAL_CACHE, Plan, Selector, Sets, Target
from turnout.dns.system import SystemConfig, SystemPaths
from turnout.dns.upstreams import Nameservers
from turnout.dns.wire import AAAA, NOERROR, NXDOMAIN, PTR, RCODE, REFUSED, SERVFAIL, A, Query

# For each list of servers on each route, so that one that hangs cannot starve the others.
MAX_IN_FLIGHT: Final = 768
MAX_JOINED: Final = 1536  # clients' queries that wait on one already in flight
MAX_REFRESHING: Final = 32  # answers that are being renewed ahead of their expiry

CANARY: Final = "use-application-dns.net"
MAX_REFERRALS: Final = 4  # follow-up queries when a server stops at a CNAME
# How long the other family is waited for, once one has settled the look-up.
WAIT_FOR_IPV6_SECONDS: Final = 0.05
WAIT_FOR_IPV4_SECONDS: Final = 0.5
WAIT_FOR_CLAIM_SECONDS: Final = 1.0  # how long an IPv4 answer waits to hear of IPv6 addresses

_log = logging.getLogger(__name__)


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
        self._refreshing: set[asyncio.Task[Entry]] = set()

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

    def refresh(self, query: Query, plan: Plan, ipv6: bool, asker: str) -> None:
        """Asks again, once, for a cached answer. If that fails, it lasts as long as it would."""
        cache, key = self._routes[plan.route].cache, (query.key, plan.targets, ipv6)
        if len(self._refreshing) < MAX_REFRESHING and cache.begin_refresh(key):
            with contextlib.suppress(Refused):
                self._refreshing.add(self.fetch(query, plan, ipv6, asker))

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
        self._refreshing.discard(flight)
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
        old = state.cache.get(key)
        if old and not (old.is_due() and {*old.answer.addresses} == {*entry.answer.addresses}):
            self._on_stale()
        state.cache.put(key, entry)
        return entry


def _check_room(quota: Quota, asker: str, plan: Plan) -> None:
    if not quota.has_room(asker):
        whose = f" from {asker}" if asker else ""
        raise Refused(Refusal.OVERLOADED, f"too many DNS queries{whose} wait on {plan.targets[0]}")


class NameResolver:
    def __init__(
        self,
        routes: Routes,
        observer: AnswerObserver,
        settings: DnsSettings,
        paths: SystemPaths | None = None,
        families: Families | None = None,
        steadiness: Steadiness | None = None,
        intended_server: Callable[[Endpoint, Transport], str | None] = lambda *_: None,
        sets: Sets | None = None,
        on_blocked: Callable[[str, Endpoint, Verdict], None] = lambda *_: None,
        on_stale: Callable[[], None] = lambda: None,
    ) -> None:
        """`intended_server` tells where a query was going before port 53 was captured.

        `sets` are those of `dns.names`. `on_blocked` hears of each query for a blocked name, and
        `on_stale` that what `cached` said may no longer hold.
        """
        self._routes = routes
        self._observer = observer
        self._system = SystemConfig(paths or SystemPaths())
        self._selector = Selector(routes, self._system, settings)
        self._selector.use_sets(sets or {})
        self._second_opinion = SecondOpinion()
        self._upstreams = Nameservers(routes, self.bootstrap)
        self.ready = Ready(steadiness, on_stale)
        self._lookups = Lookups(self._upstreams, settings.strip_ech, self.ready.clear)
        self._log_throttle = LogThrottle(_log)
        self.families = families
        self._intended_server = intended_server
        self._on_blocked = on_blocked

    def configure(
        self, settings: DnsSettings, changed_routes: Collection[str] = (), sets: Sets | None = None
    ) -> None:
        self._selector.use_sets(sets or {})
        old, self._selector.settings = self._selector.settings, settings
        self._lookups.strip_ech = settings.strip_ech
        everywhere = old.names != settings.names or old.strip_ech != settings.strip_ech
        everywhere |= old.sets != settings.sets

        def changed(route: str) -> bool:
            if everywhere or route in changed_routes:
                return True
            return (
                old.direct != settings.direct if route == DIRECT else old.tunnel != settings.tunnel
            )

        self._lookups.drop(changed)
        self._upstreams.drop(lambda target: changed(target.route))

    def set_own_endpoints(
        self, endpoints: Collection[Endpoint], is_ours: Callable[[str], bool]
    ) -> None:
        """`is_ours` tells the addresses that a wildcard endpoint covers."""
        self.ready.clear()
        self._selector.own_endpoints = tuple(endpoints)
        self._selector.is_ours = is_ours

    def set_displaced_servers(self, addresses: Collection[str]) -> None:
        """The system's own servers, where pointing it at us hides them."""
        self._system.displaced = tuple(addresses)
        self._refresh(at_once=True)

    def check_ready(self) -> None:
        """Before ready replies are sent: notices the changes that nobody announces."""
        self._refresh()
        self.ready.check_clock()

    def network_changed(self) -> None:
        self._system.refresh(at_once=True)
        self._lookups.drop(lambda route: route in (DIRECT, PORTAL_CACHE))
        self._upstreams.drop(lambda _: True)

    async def close(self) -> None:
        await self._lookups.close()
        await self._upstreams.close()

    async def answer(self, data: bytes, asker: Endpoint, transport: Transport) -> bytes | None:
        """The reply to a client's message, or None if it must get none."""
        query = wire.read_query(data)
        if query is None:
            return None
        if query.error:
            return wire.empty_reply(query, query.error)
        if self._upstreams.is_own_probe(query.name):
            return wire.empty_reply(query, REFUSED)
        if query.name == CANARY and self._selector.settings.canary:
            return wire.empty_reply(query, NXDOMAIN)
        try:
            if passed_on := self._pass_on(query, asker, transport):
                return await self._reply(query, await asyncio.shield(passed_on), asker, transport)
            generation = self.ready.replies.generation
            route = await self._routes.route_name(query.name, asker, transport)
            try:
                reply, entry, is_steady = await self._serve(query, route, asker, transport)
            finally:
                if route.on_reply:
                    route.on_reply()
            report = None
            if route.route == BLOCK and route.verdict:
                report = partial(self._on_blocked, query.name, asker, route.verdict)
                report()
            if is_steady and transport == "udp" and generation == self.ready.replies.generation:
                self.ready.keep(query.name, asker[0], data, reply, entry, report)
            return reply
        except Refused as refused:
            message = f"cannot resolve {query.name}: {refused}"
            self._log_throttle.report(str(refused), message, logging.ERROR)
        except Exception as error:  # an answer that the router has not taken in must not leave
            message = f"cannot answer for {query.name}: {type(error).__name__}: {error}"
            self._log_throttle.report(type(error).__name__, message, logging.ERROR)
        return wire.empty_reply(query, SERVFAIL)

    async def addresses(self, name: str, route: NameRoute, asker: str = "") -> Sequence[str]:
        if route.route == BLOCK:
            raise Refused(Refusal.BLOCKED, f"{printable(name)} is blocked")
        if known := self._known_addresses(name, self._selector.settings.ipv6):
            return known
        self._refresh()
        # Search domains are the LAN's, so a name that a rule gives to a node is not tried there.
        if route.route == DIRECT or not route.claimed:
            for full_name in self._expansions(name):
                its_route = await self._routes.route_name(full_name, None, "tcp")
                if its_route.route == BLOCK:
                    continue
                if found := await self._find(full_name, its_route, asker=asker):
                    return found
        if found := await self._find(name, route, asker=asker):
            return found
        raise _no_such_name(name)

    def cached(self, name: str, route: NameRoute) -> tuple[Sequence[str], float]:
        if known := self._known_addresses(name, self._selector.settings.ipv6):
            return known, math.inf
        try:
            (plan, ipv6), queries = self._plan(name, route), _address_queries(name)
        except (Refused, ValueError):
            return (), 0
        wanted = [self._lookups.cached(q, plan, ipv6) for q in queries if ipv6 or q.type != AAAA]
        entries = [entry for entry in wanted if entry and not entry.unfinished]
        if len(entries) < len(wanted) or self._expansions(name):
            return (), 0
        addresses = [address for entry in entries for address in entry.answer.addresses]
        return addresses, min(entry.due_at for entry in entries) - now()

    async def nearby(self, name: str, route: NameRoute, asker: str = "") -> Sequence[str]:
        try:
            if self._known_addresses(name) or not self._is_asked_in_tunnel(name, route):
                return ()
            queries = _address_queries(name)
        except (Refused, ValueError):
            return ()
        entries = await self._ask_directly(queries, route, asker)
        return [address for entry in entries for address in entry.answer.addresses]

    async def bootstrap(self, name: str, fresh: bool = False) -> Sequence[str]:
        """The addresses of a node or a DNS server, asked directly whatever the rules say."""
        name = name.lower().rstrip(".")
        if known := self._known_addresses(name):
            return known
        self._refresh()
        for full_name in (*self._expansions(name), name):
            if found := await self._find(full_name, None, fresh):
                return found
        raise _no_such_name(name)

    def servers_through(self, node: str) -> list[DnsServer]:
        self._refresh()
        return [target.server for target in self._selector.node_plan(node).targets]

    def may_leave_to_node(self, name: str, route: NameRoute) -> bool:
        if self._known_addresses(name) or self._special_zone(name, route):
            return False
        try:
            is_usual = self._selector.plan(name, route) == self._selector.node_plan(route.route)
            return is_usual and self._routes.dialer(route.route).takes_names
        except Refused:
            return False

    def describe(self, name: str, route: NameRoute) -> str:
        if route.route == BLOCK:
            return "none: the name is blocked"
        if (fixed := self._selector.settings.fixed_addresses(name)) is not None:
            return f"none: dns.hosts gives {', '.join(fixed) or 'only IPv6, which is off'}"
        if zone := self._special_zone(name, route):
            return f"none: Turnout answers for {zone} itself"
        self._refresh()
        try:
            plan = self._selector.plan(name, route)
        except Refused as refused:
            return f"none: {refused}"
        return f"{', then '.join(map(str, plan.targets))} ({plan.source})"

    def _refresh(self, at_once: bool = False) -> bool:
        changed = self._system.refresh(at_once)
        if changed:
            self._lookups.drop(lambda route: route == DIRECT)
        return changed

    def _special_zone(self, name: str, route: NameRoute | None) -> str | None:
        zone = special_zone(name, route is not None and route.claimed)
        settings = self._selector.settings
        if zone and (by_suffix(settings.names, name) or settings.fixed_addresses(name) is not None):
            return None
        return zone

    def _plan(self, name: str, route: NameRoute | None) -> tuple[Plan, bool]:
        """The servers for a name, which bootstraps if it has no route, and whether IPv6 works."""
        plan = self._selector.plan(name, route) if route else self._selector.bootstrap_plan(name)
        dialer = self._routes.dialer(DIRECT if plan.route == PORTAL_CACHE else plan.route)
        # A node may have only an IPv6 address, whatever clients are told.
        return plan, dialer.ipv6 and (self._selector.settings.ipv6 or route is None)

    def _look_up(
        self,
        queries: Sequence[Query],
        route: NameRoute | None,
        fresh: bool = False,
        asker: str = "",
    ) -> list[Entry | asyncio.Task[Entry]]:
        """For queries about one name. An AAAA query on a route without IPv6 is left out."""
        if (fixed := self._selector.settings.fixed_addresses(queries[0].name)) is not None:
            return [fixed_entry(query, fixed) for query in queries]
        plan, ipv6 = self._plan(queries[0].name, route)
        cached = [
            (query, None if fresh else self._lookups.cached(query, plan, ipv6))
            for query in queries
            if ipv6 or query.type != AAAA
        ]
        if not all(entry for _, entry in cached) and self._refresh(at_once=True):
            return self._look_up(queries, route, fresh, asker)  # the servers have changed
        for query, entry in cached:
            if entry and entry.is_due():
                self._lookups.refresh(query, plan, ipv6, asker)
        return [entry or self._lookups.fetch(query, plan, ipv6, asker) for query, entry in cached]

    async def _serve(
        self, query: Query, route: NameRoute, asker: Endpoint, transport: Transport
    ) -> tuple[bytes, Entry | None, bool]:
        """The reply, the cache's entry that it was made from, and whether it may be kept ready."""
        if route.route == BLOCK:
            return wire.empty_reply(query, NXDOMAIN), None, True
        if zone := self._special_zone(query.name, route):
            return special_reply(query, zone, self._selector.settings.ipv6), None, True
        if query.type == PTR and is_reverse_name(query.name):
            return wire.empty_reply(query, NXDOMAIN), None, True
        self._refresh()
        if route.stand_ins and self._may_put_off(query, route) and (lent := route.stand_ins()):
            served = [each for each in lent if self._selector.settings.ipv6 or ":" not in each]
            return stand_in_reply(query, served), None, False
        for found in self._look_up([query], route, asker=asker[0]):
            if route.goes_direct and not isinstance(found, Entry):
                self._ask_other_family(query, route, asker[0])
            entry = found if isinstance(found, Entry) else await asyncio.shield(found)
            is_withheld, is_steady = await self._weigh_families(query, entry, route, asker[0])
            if is_withheld:
                return wire.empty_reply(query, NOERROR), None, is_steady
            if route.goes_direct and query.type in (A, AAAA):
                entry, stays = await self._nearest(query, entry, route, route.goes_direct, asker[0])
                is_steady &= stays
            reply = await self._reply(query, entry, asker, transport, may_cache=not route.relayed)
            return reply, entry, is_steady
        return wire.empty_reply(query, NOERROR), None, True

    def _ask_other_family(self, query: Query, route: NameRoute, asker: str) -> None:
        """Address rules may need both families, and in turn those take two round trips."""
        if query.type in (A, AAAA):
            sibling = wire.sibling_query(query, AAAA if query.type == A else A)
            with contextlib.suppress(Refused):
                self._look_up([sibling], route, asker=asker)

    def _may_put_off(self, query: Query, route: NameRoute) -> bool:
        """Whether a stand-in will do. A resolver that checks signatures would reject it."""
        if query.type not in STAND_IN_TYPES or query.dnssec_ok or "\\" in query.name:
            return False
        if route.is_for_node:
            return self.may_leave_to_node(query.name, route)
        return self._is_asked_in_tunnel(query.name, route)

    async def _nearest(
        self,
        query: Query,
        entry: Entry,
        route: NameRoute,
        goes_direct: Callable[[Sequence[str]], bool],
        asker: str,
    ) -> tuple[Entry, bool]:
        """The entry to serve, and whether that choice holds while a reply is kept ready.

        It is the direct resolver's, if the name goes direct at those addresses and at `entry`'s.
        """
        name, own, kind = query.name, entry.answer.addresses, AAAA if query.type == A else A
        if not goes_direct(own) or not self._is_asked_in_tunnel(name, route):
            return entry, True
        weighed, others = [entry], list[str]()
        try:
            for found in self._look_up([wire.sibling_query(query, kind)], route, asker=asker):
                other = found if isinstance(found, Entry) else await _other_family(found, kind)
                if other is None:
                    return entry, False  # it may be tunnelled at the addresses that are missing
                weighed.append(other)
                others += other.answer.addresses
        except Refused:
            return entry, False
        if self.families and self.families.withholds(name, asker, others, own):
            others = []
        # No wait may come between this test and the query, since the rules can change.
        if goes_direct([*own, *others]):
            if not (nearby := await self._ask_directly([query], route, asker)):
                return entry, False
            weighed += nearby
            if goes_direct(nearby[0].answer.addresses):
                entry = nearby[0]
        return entry, all(each.ttl_left() > MAX_READY_SECONDS for each in weighed)

    def _is_asked_in_tunnel(self, name: str, route: NameRoute) -> bool:
        if self._selector.settings.fixed_addresses(name) is not None:
            return False
        return self._selector.plan(name, route).route != DIRECT

    async def _ask_directly(
        self, queries: Sequence[Query], route: NameRoute, asker: str
    ) -> list[Entry]:
        """The answers that come in time. A failure is only logged."""
        try:
            lookups = self._look_up(queries, replace(route, route=DIRECT), asker=asker)
        except Refused as refused:
            self._second_opinion.report(refused)
            return []
        return await self._second_opinion.wait(lookups)

    async def _weigh_families(
        self, query: Query, entry: Entry, route: NameRoute, asker: str
    ) -> tuple[bool, bool]:
        """Whether an answer is withheld, and whether that holds while a reply is kept ready."""
        name, is_steady = entry.answer.name, True
        if self.families is None or route.portal:
            return False, True
        for kind in (A, AAAA):  # of the other family; an HTTPS record has hints of both
            own = [each for each in entry.answer.addresses if (":" in each) == (kind == A)]
            if not own or not self.families.may_withhold(name, asker, own):
                continue
            for found in self._look_up([wire.sibling_query(query, kind)], route, asker=asker):
                other = found if isinstance(found, Entry) else await _other_family(found, kind)
                is_steady &= other is not None and other.ttl_left() > MAX_READY_SECONDS
                if other and self.families.withholds(name, asker, own, other.answer.addresses):
                    return True, is_steady and entry.ttl_left() > MAX_READY_SECONDS
        return False, is_steady

    def _pass_on(
        self, query: Query, asker: Endpoint, transport: Transport
    ) -> asyncio.Task[Entry] | None:
        """A forwarder on this machine, asked by us, needs its own server's answer and not ours."""
        if not self._upstreams.is_asking_here(query.name):
            return None
        if (server := self._intended_server(asker, transport)) is None:
            return None
        target = Target(DnsServer("udp", server), DIRECT)
        return self._lookups.fetch(query, Plan("a forwarder", (target,), "a forwarder"), True)

    async def _reply(
        self,
        query: Query,
        entry: Entry,
        asker: Endpoint,
        transport: Transport,
        may_cache: bool = True,
    ) -> bytes:
        answer = entry.answer_now(asker[0])
        if answer.addresses or answer.aliases or answer.cover_names:
            await self._observer.observe(answer)
        ttl, limit = answer.ttl if may_cache else 0, query.size_limit(transport)
        return wire.stored_reply(query, entry.wire, entry.ttl_offsets, ttl, limit)

    def _known_addresses(self, name: str, ipv6: bool = True) -> list[str]:
        if address := as_address(name):
            return [address]
        if (fixed := self._selector.settings.fixed_addresses(name)) is not None:
            return fixed
        known = self._system.host_addresses(name)
        if not known and (name == "localhost" or name.endswith(".localhost")):
            known = ["127.0.0.1", "::1"]
        return _ipv4_first([address for address in known if ipv6 or ":" not in address])

    def _expansions(self, name: str) -> list[str]:
        return [] if "." in name else [f"{name}.{domain}" for domain in self._system.view.search]

    async def _find(
        self, name: str, route: NameRoute | None, fresh: bool = False, asker: str = ""
    ) -> list[str]:
        """Empty only if the servers say that there is no address; a failure is raised."""
        for _ in range(1 + MAX_REFERRALS):
            if self._special_zone(name, route):
                break
            try:
                queries = _address_queries(name)
            except ValueError:
                break
            entries = await _both_families(self._look_up(queries, route, fresh, asker))
            if addresses := [address for entry in entries for address in entry.answer.addresses]:
                return _ipv4_first(addresses)
            unfinished = [entry for entry in entries if entry.unfinished]
            if not unfinished:
                break
            name = unfinished[0].answer.aliases[-1]
        return []


@functools.lru_cache(maxsize=256)
def _address_queries(name: str) -> tuple[Query, Query]:
    return wire.own_query(name, A), wire.own_query(name, AAAA)


async def _both_families(lookups: list[Entry | asyncio.Task[Entry]]) -> list[Entry]:
    """The entries of an A and an AAAA look-up, without the one that is needlessly late."""
    entries = [found for found in lookups if isinstance(found, Entry)]
    pending = {found for found in lookups if not isinstance(found, Entry)}
    failure: Refused | None = None
    while pending:
        time_limit = None
        if any(map(_settles, entries)):
            time_limit = WAIT_FOR_IPV4_SECONDS if lookups[0] in pending else WAIT_FOR_IPV6_SECONDS
        done, pending = await asyncio.wait(
            pending, timeout=time_limit, return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            break
        for task in done:
            try:
                entries.append(task.result())
            except Refused as refused:
                failure = refused
    if failure and not any(map(_settles, entries)):
        raise Refused(failure.refusal, str(failure))
    return entries


async def _other_family(lookup: asyncio.Task[Entry], kind: int) -> Entry | None:
    """Waits for a look-up. Only one for AAAA may fail, since some servers never answer those."""
    if kind == A:
        return await asyncio.shield(lookup)
    done, _ = await asyncio.wait([lookup], timeout=WAIT_FOR_CLAIM_SECONDS)
    try:
        return lookup.result() if done else None
    except Refused:
        return None


def _settles(entry: Entry) -> bool:
    """Some servers answer NXDOMAIN for AAAA alone, so only an A query's is believed."""
    if entry.answer.addresses:
        return True
    return entry.type == A and wire.flags_of(entry.wire) & RCODE == NXDOMAIN


def _ipv4_first(addresses: list[str]) -> list[str]:
    if len(addresses) < 2:
        return addresses[:]
    return sorted(dict.fromkeys(addresses), key=lambda address: ":" in address)


def _no_such_name(name: str) -> Refused:
    return Refused(Refusal.NO_SUCH_NAME, f"{printable(name)} has no address")
