"""The one loop that fetches facts until a flow's route is settled."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from ipaddress import ip_address

from turnout.apps.owners.lookup import Owner, Owners
from turnout.core.addresses import as_address
from turnout.core.app_protocols import Candidates
from turnout.core.facts import UNKNOWN, AppProtocol, Fact, Facts, Unknown
from turnout.core.log_throttle import LogThrottle
from turnout.core.private import is_private_address
from turnout.core.protocols import Answer, NameRoute, Refusal, Refused, Resolver
from turnout.core.stand_ins import slot_of
from turnout.core.tasks import paced
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Verdict, kind_of, protection
from turnout.router.changes import Changes, Checkpoint
from turnout.router.families import by_family, yields
from turnout.router.flow import NO_FACTS, NOT_JUDGED, WEB_PORTS, Flow
from turnout.router.forwarders import Forwarders
from turnout.router.local import is_ours, is_ours_if_known
from turnout.router.neighbours import Neighbours
from turnout.router.observed import ALIAS_GRACE, COVER_GRACE, GRACE, MAX_TTL, ObservedNames
from turnout.router.snapshot import Snapshot, facts_of_address, facts_of_name
from turnout.router.stand_in_pool import StandInPool

log = logging.getLogger(__name__)

MAX_CONTESTED_SHOWN = 256

# As plain numbers, since each operation on a flag takes longer than a whole decision.
_MAC, _OWNER, _NAME, _ADDRESS = map(int, (Fact.MAC, Fact.OWNER, Fact.NAME, Fact.ADDRESS))
_PROTOCOL = int(Fact.PROTOCOL)
_FETCHABLE = _ADDRESS | _MAC | _OWNER

Sniff = Callable[[], Awaitable[str | None]]
Identify = Callable[[], Awaitable[Candidates]]


class Progress(Enum):
    SETTLED = auto()
    NEEDS_SNIFFING = auto()  # and nothing has been fetched, so the flow can be begun again later
    MUST_WAIT = auto()


def no_resolver() -> Resolver:
    """For a judge whose flows all come by address."""
    raise Refused(Refusal.UNSUPPORTED, "no name can be looked up here")


class Judge:
    def __init__(
        self,
        snapshot: Snapshot,
        reachable: Callable[[str], bool],
        owners: Owners,
        resolver: Callable[[], Resolver] = no_resolver,
        in_use: Callable[[str, str | None], str] = lambda route, _host: route,
        changes: Changes | None = None,
    ) -> None:
        """`in_use` gives the node that a group has picked for a host, and any other route as it is.

        `resolver` is a getter, since the resolver in turn asks this judge for its routes.
        """
        self.owners, self._resolver, self.in_use = owners, resolver, in_use
        self.changes = changes or Changes()
        self.snapshot = snapshot
        # The same object for as long as it is equal, or each open flow would compare them all.
        self._rule_keys = snapshot.rule_keys
        self.observed = ObservedNames(snapshot, self.changes.answers_went_stale)
        self.neighbours = Neighbours()
        self.stand_ins: StandInPool | None = None  # only a daemon has them
        self.forwarders = Forwarders()
        self.reachable = reachable
        self._contested: dict[str, None] = {}
        self._log_throttle = LogThrottle(log)

    @property
    def resolver(self) -> Resolver:
        return self._resolver()

    def use(self, snapshot: Snapshot) -> None:
        """The one place where the rules in force are replaced."""
        before, self.snapshot = self.snapshot, snapshot
        if snapshot.rule_keys != self._rule_keys:
            self._rule_keys = snapshot.rule_keys
        self.observed.use(snapshot)
        self.changes.rules_applied(are_new=snapshot is not before)

    def under(self, snapshot: Snapshot) -> "Judge":
        """A judge for other rules, which shares this one's resolver and groups."""
        return Judge(snapshot, lambda _address: True, self.owners, self._resolver, self.in_use)

    def begin(self, flow: Flow) -> None:
        """Fills in the facts that cost nothing, unless others have been fetched already."""
        if flow.tried:
            return
        facts = flow.facts
        facts.source, facts.mac, facts.owner = flow.client[0], UNKNOWN, UNKNOWN
        if flow.protocol is None:
            facts.port, facts.transport = flow.port, flow.transport
            facts.source_port, facts.protocol = flow.client[1] or None, flow.app_protocol
        if as_address(flow.host) is None:
            facts.name, facts.address, facts.by_name = flow.host, UNKNOWN, True
            fixed = self.snapshot.config.dns.fixed_addresses(flow.host)
            if fixed and is_private_address(fixed[0]):  # no rule would ask, but `private` needs it
                flow.addresses, facts.address = tuple(fixed), fixed[0]
            return
        if (slot := slot_of(flow.host)) is not None:
            if self.stand_ins and not is_guest(flow.client[0]):
                flow.stands_for = self.stand_ins.name_at(slot)
            flow.has_stand_in, facts.name, facts.address = True, flow.stands_for, UNKNOWN
            return
        facts.address = flow.host
        self.recall_names(flow)

    def recall_names(self, flow: Flow) -> None:
        names = self.observed.names_at(flow.host)
        if names and self.snapshot.config.gateway.strict:
            # An address can make a flow's route more protective, but never vouch for it.
            flow.facts.name, flow.possible_names = UNKNOWN, (*names, None)
            flow.doubts_names = True
        elif len(names) == 1:
            flow.facts.name = names[0]
        else:
            flow.facts.name, flow.possible_names = UNKNOWN, names

    async def settle(
        self, flow: Flow, sniff: Sniff | None = None, identify: Identify | None = None
    ) -> None:
        """Fetches the cheapest fact that could change the verdict, until none is left.

        `sniff` reads the name in the flow's first bytes, and `identify` their protocol.
        """
        while needs := self.evaluate(flow, sniff is not None):
            if needs & _MAC:
                flow.tried |= _MAC
                by_proxy = flow.ingress in ("socks", "http")
                flow.facts.mac = await self.neighbours.mac_of(flow.client[0], by_proxy)
            elif needs & _OWNER:
                await self._find_owner(flow)
            elif needs & _NAME and sniff is not None:
                self.take_name(flow, await sniff())
            elif needs & _PROTOCOL:
                self.take_protocol(flow, await identify() if identify else ())
            elif flow.has_stand_in:
                await self._resolve_stand_in(flow)
            else:
                await self._resolve(flow)
        if sniff is not None and not flow.is_checked_later and self.needs_hello(flow):
            sniffs = flow.transport == "udp" or self.snapshot.config.gateway.sniffs(flow.port)
            if sniffs or flow.facts.protocol == "tls":
                self.take_name(flow, await sniff())
                await self.settle(flow, sniff, identify)

    async def settle_if_changed(self, flow: Flow, checkpoint: Checkpoint) -> bool:
        """After a wait: settles the flow again if the rules changed, and says whether they did."""
        if not checkpoint.advance():
            return False
        await self.settle(flow)  # its last step evaluates the flow under the rules in force
        checkpoint.advance()
        return True

    def may_stay(self, flow: Flow, route: str) -> bool:
        """Whether a flow that was dialled by `route`, and judged again, may keep its upstream."""
        return flow.route == route and self.snapshot.allows(route, flow.node)

    def needs_hello(self, flow: Flow) -> bool:
        """Whether the flow goes direct on what its address suggests, and its own name may not."""
        facts = flow.facts
        if flow.route != DIRECT or flow.tried & _NAME or facts.by_name or flow.protocol:
            return False
        needs = self.snapshot.decide(_with_name(facts, UNKNOWN)).needs
        return bool(int(needs) & _NAME) and not self.snapshot.pauses(facts)

    def may_be_claimed(self, flow: Flow, before: Snapshot) -> bool:
        """Whether the flow's name is in doubt, and may go direct under `before` but not now."""
        facts, now = flow.facts, self.snapshot
        was_read = bool(flow.tried & _NAME)
        is_certain = facts.by_name or (was_read and facts.name is not UNKNOWN)
        if is_certain or now.classifier is before.classifier or now.pauses(facts):
            return False
        names: tuple[str | Unknown | None, ...] = ()
        if flow.name:  # its names stood for all at the address only under the old rules
            names = (*flow.possible_names, *self.observed.names_at(flow.host))
        elif not (was_read or flow.protocol) and now.config.gateway.sniffs(flow.port):
            names = () if is_private_address(flow.host) else (UNKNOWN,)
        return any(
            before.decide(named).safest.action == DIRECT != now.decide(named).safest.action
            for named in (replace(facts, name=name) for name in names)
        )

    async def find_owners(self, flows: Sequence[Flow]) -> None:
        """Ahead of settling many flows: one scan of the processes in place of one for each."""
        keys, sockets = self._rule_keys, {}
        async for flow in paced(flows):
            if flow.protocol is None and self.evaluate(flow) & _OWNER and is_ours(flow.client[0]):
                remote = flow.listener or (flow.host, flow.port)
                if socket := self.owners.socket_of(flow.transport, flow.client, remote):
                    sockets[flow] = socket
        owners = await self.owners.owners_of(set(sockets.values()))
        for flow, socket in sockets.items():
            flow.sender, flow.owner, flow.owner_keys = socket, owners[socket], keys
            flow.facts.owner, flow.tried = self.keys_of(flow.owner), flow.tried | _OWNER

    def settle_at_once(self, flow: Flow) -> Progress:
        """`settle` for a captured flow, as far as that goes without waiting."""
        while needs := self.evaluate(flow, can_sniff=True):
            if not needs & (_MAC | _OWNER):
                fresh = needs & (_NAME | _PROTOCOL) and not flow.tried
                return Progress.NEEDS_SNIFFING if fresh else Progress.MUST_WAIT
            if needs & _MAC or not self._find_owner_at_once(flow):
                return Progress.MUST_WAIT
        return Progress.SETTLED

    def evaluate(self, flow: Flow, can_sniff: bool = False) -> int:
        """Gives the flow its safest verdict so far. Returns the bits of facts worth fetching."""
        snapshot, facts = self.snapshot, flow.facts
        tested = flow.owner_keys
        if tested is not None and tested is not self._rule_keys and tested != self._rule_keys:
            facts.owner, flow.owner_keys, flow.tried = UNKNOWN, None, flow.tried & ~_OWNER
        if flow.has_stand_in and not flow.tried & _ADDRESS:
            return self._evaluate_unresolved(flow)
        if facts.name is UNKNOWN:
            if can_sniff and not flow.tried & _NAME and snapshot.config.gateway.sniffs(flow.port):
                names = () if flow.doubts_names else flow.possible_names
                needs = int(snapshot.decide(facts, names).needs) & ~flow.tried
                if needs & _NAME and not snapshot.pauses(facts):
                    return needs
            if not flow.possible_names:
                facts = _with_name(facts, None)
        decision = snapshot.decide(facts, flow.possible_names)
        flow.verdict, flow.unsettled = decision.safest, decision.needs
        flow.route, flow.in_pause = snapshot.route(flow.verdict, facts), snapshot.paused
        return int(decision.needs) & ~flow.tried & (_FETCHABLE | _PROTOCOL * can_sniff)

    def _evaluate_unresolved(self, flow: Flow) -> int:
        """Settles a flow to a stand-in without a look-up, if every address has the same tunnel.

        As for a proxy client's name, nobody checks whether the address would be private.
        """
        snapshot, facts = self.snapshot, flow.facts
        flow.verdict, flow.route = NOT_JUDGED, BLOCK
        is_stream = flow.transport == "tcp" and flow.protocol is None
        if not (snapshot.config.dns.stand_ins and flow.stands_for and is_stream):
            return _ADDRESS
        decision = snapshot.decide(facts)
        if needs := int(decision.needs) & ~flow.tried & (_MAC | _OWNER):
            return needs
        verdict = snapshot.decide(replace(facts, address=None)).safest
        route = snapshot.route(verdict, facts)
        rivals = (each for each in decision.candidates if each.reason != "private")
        if kind_of(route) != TUNNEL or any(snapshot.route(r, facts) != route for r in rivals):
            return _ADDRESS
        if flow.port not in WEB_PORTS:
            nameless = replace(facts, name=None, address=None)
            if snapshot.decide(nameless).safest != verdict:
                return _ADDRESS  # the server may send the client to its real address, as FTP does
        flow.verdict, flow.route = verdict, route
        flow.unsettled, flow.in_pause = NO_FACTS, snapshot.paused
        return 0

    def node_for(self, flow: Flow) -> str:
        """What would carry the flow if it were dialled now."""
        return self.in_use(flow.route, flow.name or flow.host)

    def choose_member(self, flow: Flow) -> str:
        """Ties a group's flow to the member in use, and returns what carries the flow."""
        node = self.node_for(flow)
        flow.member = None if node == flow.route else node
        return node

    def went_nameless(self, flow: Flow) -> bool:
        """Whether a name could have changed the flow's route, and none was found."""
        return (
            flow.facts.name is UNKNOWN
            and flow.name is None
            and bool(int(self.snapshot.decide(flow.facts).needs) & _NAME)
        )

    async def hosts(self, flow: Flow, takes_names: bool) -> Sequence[str]:
        """What to dial. Of a name's addresses, only those that the rules treat alike."""
        if flow.has_stand_in:
            if flow.tried & _ADDRESS:
                return self._real_hosts(flow)
            return await self._unresolved_hosts(flow, takes_names)
        if not flow.facts.by_name:
            return (flow.host,)
        if flow.addresses:
            return [a for a in flow.addresses if self._route_at(flow.facts, a) == flow.route]
        is_fixed = self.snapshot.config.dns.fixed_addresses(flow.host) is not None
        if takes_names and not is_fixed and not self._is_route_a_guess(flow):
            return (flow.host,)
        if flow.lookup_failure is not None:
            raise flow.lookup_failure
        route = replace(self.name_route(flow.facts), route=flow.node)
        return await self.resolver.addresses(flow.host, route, flow.client[0])

    async def _unresolved_hosts(self, flow: Flow, takes_names: bool) -> Sequence[str]:
        """For a flow to a stand-in that was settled by its name: that, if the node may have it."""
        if kind_of(flow.route) != TUNNEL:
            raise Refused(Refusal.BLOCKED, "the rules have changed")
        route = replace(self.name_route(flow.facts), route=flow.node)
        if takes_names and self.resolver.may_leave_to_node(flow.target, route):
            return (flow.target,)
        found = await self.resolver.addresses(flow.target, route, flow.client[0])
        if failure := self._check_real(flow, found):
            raise failure
        return found

    def _check_real(self, flow: Flow, addresses: Sequence[str]) -> Refused | None:
        if all(slot_of(address) is None for address in addresses):
            return None
        self.forwarders.note_stand_in_returned()
        why = f"the DNS server gave a stand-in address for {flow.stands_for}"
        return Refused(Refusal.HOST_UNREACHABLE, why)

    def _real_hosts(self, flow: Flow) -> Sequence[str]:
        """For a flow to a stand-in, which is judged as if it had gone to the real address."""
        hosts = []
        for address in dict.fromkeys((flow.address, *flow.addresses) if flow.address else ()):
            there = replace(flow.facts, address=address)
            if self.snapshot.route(self.snapshot.decide(there).safest, there) == flow.route:
                hosts.append(address)
        if not hosts:
            raise flow.lookup_failure or Refused(Refusal.BLOCKED, "the rules have changed")
        return hosts

    def _is_route_a_guess(self, flow: Flow) -> bool:
        """Whether a failed look-up alone keeps the flow from its name's own rule or tunnel."""
        if flow.lookup_failure is None or flow.facts.address is not UNKNOWN:
            return False
        own = self.snapshot.decide(replace(flow.facts, address=None)).safest
        route = self.snapshot.route(own, flow.facts)
        return route != flow.route and (own.reason == "rule" or kind_of(route) == TUNNEL)

    def name_route(self, facts: Facts) -> NameRoute:
        """The route that a name alone would take: rules whose truth is unknown are skipped.

        But a name is not asked directly if some app's traffic could take it into a tunnel, or
        the asker's could, were its MAC found, or a list could, were it loaded, or the network
        could, were it identified.
        """
        snapshot, alone = self.snapshot, asked_for(facts, UNKNOWN)
        verdict = snapshot.decide(alone).certain
        claimed = verdict.reason not in ("private", "default")
        if verdict.action == DIRECT and verdict.reason in ("rule", "default"):
            verdict = next(self._possible_tunnels(verdict, alone), verdict)
        if verdict.action == DIRECT and verdict.reason not in ("exec", "portal"):
            possible = next(iter(snapshot.derived.unloaded_tunnels.before(verdict, alone)), None)
            verdict, claimed = possible or verdict, claimed or possible is not None
        # A group's names are asked, and their answers kept, as its member's.
        name = facts.name if isinstance(facts.name, str) else None
        route = self.in_use(snapshot.route(verdict, alone), name)
        return NameRoute(route, claimed, verdict.reason == "portal", verdict=verdict)

    def _possible_tunnels(self, verdict: Verdict, facts: Facts) -> Iterator[Verdict]:
        if facts.owner is UNKNOWN:
            pinned = (pin.verdict for pin in self.snapshot.pins)
            yield from (each for each in pinned if kind_of(each.action) == TUNNEL)
        derived = self.snapshot.derived
        if facts.owner is not None and derived.rule_keys:
            yield from derived.app_tunnels.before(verdict, facts)
        if derived.mac_tunnels and facts.mac is UNKNOWN and facts.source is not UNKNOWN:
            yield from derived.mac_tunnels.before(verdict, facts)

    def goes_direct(self, flows: Sequence[Facts], addresses: Sequence[str]) -> bool:
        """Whether these are public addresses, at which no unknown fact could tunnel the flows."""
        snapshot = self.snapshot
        for facts in flows:
            for address in addresses:
                there = replace(facts, address=address)
                candidates = snapshot.decide(there).candidates
                routes = [snapshot.route(verdict, there) for verdict in candidates]
                if routes[-1] != DIRECT or not {DIRECT, BLOCK}.issuperset(routes):
                    return False
        return bool(addresses) and all(map(_is_public, addresses))

    def claimed_family(self, flow: Flow) -> Sequence[str]:
        """The addresses of a resolved flow, less a family that gives way to the other."""
        ipv4, ipv6 = by_family(flow.addresses)
        if ipv4 and ipv6:
            facts = asked_for(flow.facts, UNKNOWN)
            for own, other in ((ipv4, ipv6), (ipv6, ipv4)):
                if yields(self.snapshot, facts, own, other, self.reachable):
                    return other
        return flow.addresses

    def learn(self, answer: Answer) -> list[str]:
        """Files an answer under the name asked, and returns the addresses that it touched.

        Raises `Refused`, with nothing filed, if its asker has taught too much.
        """
        expires = self.observed.now() + min(answer.ttl, MAX_TTL)
        touched = list(answer.addresses)
        names = self.stands_for(answer.name) if answer.is_from_dns else (answer.name,)
        asker = answer.asker
        for name in names:
            self.observed.check_room(answer, name)
        for name in names:
            for alias in answer.aliases:
                self.observed.add_alias(alias, name, expires + ALIAS_GRACE, asker)
            for address in answer.addresses:
                touched += self.observed.add(address, name, expires + GRACE, asker)
        for address in answer.addresses:
            self._check_agreement(address)
        for cover in answer.cover_names:
            self.observed.add_cover_name(cover, answer.name, expires + COVER_GRACE, asker)
        return touched

    def contested(self) -> list[str]:
        for address in list(self._contested):
            self._check_agreement(address)
        return list(self._contested)

    def contested_for(self, name: str) -> list[str]:
        return [each for each in self._contested if name in self.observed.names_at(each)]

    def _check_agreement(self, address: str) -> None:
        names = self.observed.names_at(address)
        facts = replace(facts_of_address(address), name=UNKNOWN)
        if len(names) < 2 or Fact.NAME not in self.snapshot.decide(facts, names).needs:
            self._contested.pop(address, None)
        elif address not in self._contested:
            self._contested[address] = None
            if len(self._contested) > MAX_CONTESTED_SHOWN:
                del self._contested[next(iter(self._contested))]
            self._log_throttle.report(
                address,
                f"names with different routes share {address} ({', '.join(names[-4:])}): "
                "each flow to it is sniffed, or else takes the most protective route",
                logging.INFO,
            )

    def stands_for(self, name: str) -> tuple[str, ...]:
        """A CNAME's target that no rule claims is asked on behalf of the names that led to it."""
        originals = self.observed.aliased_from(name)
        if originals and not self.name_route(facts_of_name(name)).claimed:
            return originals
        return (name,)

    async def _find_owner(self, flow: Flow) -> None:
        flow.tried |= _OWNER
        if not flow.is_local and is_guest(flow.client[0]):
            flow.facts.owner = None
            return
        flow.owner_keys = self._rule_keys
        if flow.protocol is None:
            remote = flow.listener or (flow.host, flow.port)
            flow.owner = await self.owners.search(flow.transport, flow.client, remote)
        elif flow.protocol == "icmp":
            flow.owner = await self.owners.search_ping(*flow.client)
        flow.facts.owner = UNKNOWN if flow.owner is None else self.keys_of(flow.owner)

    def _find_owner_at_once(self, flow: Flow) -> bool:
        if flow.is_local or not is_guest(flow.client[0]):
            owner = self.owners.find(flow.transport, flow.client, (flow.host, flow.port))
            if owner is None:
                return False
            flow.owner, flow.owner_keys = owner, self._rule_keys
        flow.facts.owner = None if flow.owner is None else self.keys_of(flow.owner)
        flow.tried |= _OWNER
        return True

    def keys_of(self, owner: Owner) -> frozenset[str] | Unknown:
        return UNKNOWN if owner.pid is None and self.owners.seeks_processes else owner.keys

    def give_up_on_owner(self, flow: Flow) -> None:
        """For a packet whose socket has closed: its port may be another program's by now."""
        flow.tried |= _OWNER

    def take_name(self, flow: Flow, name: str | None) -> None:
        flow.tried |= _NAME
        if name is None or (flow.name and self.observed.is_cover_name(name)):
            return
        flow.facts.name, flow.possible_names = name, ()

    def take_protocol(self, flow: Flow, candidates: Candidates) -> None:
        """Of several, takes the one with the most protective route. With none it stays unknown."""

        def rank(protocol: AppProtocol | None) -> int:
            facts = replace(flow.facts, protocol=protocol)
            if not flow.possible_names and facts.name is UNKNOWN:
                facts.name = None
            return protection(self.snapshot.decide(facts, flow.possible_names).safest.action)

        flow.tried |= _PROTOCOL
        if candidates:
            flow.facts.protocol = max(candidates, key=rank) if candidates[1:] else candidates[0]

    async def _resolve_stand_in(self, flow: Flow) -> None:
        """Makes the look-up that was put off, by the route of the flow's owner."""
        flow.is_checked_later = False
        if flow.stands_for is None:
            why = f"{flow.host} is a stand-in address of no known name: look the name up again"
            flow.tried, flow.facts.address = flow.tried | _ADDRESS | _NAME | _PROTOCOL, None
            flow.lookup_failure = Refused(Refusal.HOST_UNREACHABLE, why)
            return
        # The owner must have been put to the tests of the rules that choose the resolver.
        is_hopeless = flow.tried & _OWNER and flow.owner_keys is None
        while not is_hopeless and (self.snapshot.rule_keys or self.snapshot.pins):
            keys = self._rule_keys
            await self._find_owner(flow)
            if keys is self._rule_keys:
                break
        await self._resolve(flow)
        if failure := self._check_real(flow, flow.addresses):
            flow.addresses, flow.lookup_failure = (), failure
        if flow.lookup_failure is not None:
            flow.facts.address = None
            flow.tried |= _NAME | _PROTOCOL  # nothing that it sends could save it

    async def _resolve(self, flow: Flow) -> None:
        flow.tried |= _ADDRESS
        route = self.name_route(flow.facts)
        if route.route == BLOCK:
            flow.facts.address = None
            return
        try:
            found = await self.resolver.addresses(flow.target, route, flow.client[0])
        except Refused as failure:
            flow.lookup_failure = failure
            if failure.refusal is Refusal.NO_SUCH_NAME:
                flow.facts.address = None
            return
        flow.addresses = tuple(found)
        await self._prefer_nearby(flow, route)
        addresses = self.claimed_family(flow)
        usable = (
            address
            for address in addresses
            if len(addresses) == 1
            or self._route_at(flow.facts, address) != DIRECT
            or self.reachable(address)
        )
        flow.facts.address = next(usable, addresses[0])

    async def _prefer_nearby(self, flow: Flow, route: NameRoute) -> None:
        """Takes the direct resolver's addresses, for a name that goes direct only by address."""
        claimed, flows = self.claimed_family(flow), [flow.facts]
        if route.route == DIRECT or not self.goes_direct(flows, claimed):
            return
        nearby = await self.resolver.nearby(flow.target, route, flow.client[0])
        addresses: list[str] = []
        for own, near in zip(by_family(flow.addresses), by_family(nearby), strict=True):
            addresses += (
                near if own and own[0] in claimed and self.goes_direct(flows, near) else own
            )
        flow.addresses = tuple(addresses)

    def _route_at(self, facts: Facts, address: str) -> str:
        there = asked_for(facts, address)
        return self.snapshot.route(self.snapshot.decide(there).safest, there)


def _is_public(text: str) -> bool:
    """False for the addresses with which filters and censors answer, such as 0.0.0.0."""
    address = ip_address(text)
    return not (is_private_address(text) or address.is_reserved or address.is_unspecified)


def is_guest(source: str) -> bool:
    """Only if that is certain, since no app rule applies to a guest."""
    return is_ours_if_known(source) is False


# For these two, `replace` would take ten times as long.


def asked_for(facts: Facts, address: str | Unknown) -> Facts:
    """As for a flow that gave its name, and would go to `address`."""
    rest = facts.port, facts.transport, facts.source, facts.mac, facts.owner
    return Facts(facts.name, address, *rest, True, facts.source_port, facts.protocol)


def _with_name(facts: Facts, name: Unknown | None) -> Facts:
    known = facts.address, facts.port, facts.transport, facts.source, facts.mac, facts.owner
    return Facts(name, *known, facts.by_name, facts.source_port, facts.protocol)
