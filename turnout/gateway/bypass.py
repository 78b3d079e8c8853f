"""What the kernel may settle by address alone, as the classifier sees it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from socket import AF_INET, AF_INET6, inet_ntop

from turnout.core.address_map import spans_where
from turnout.core.classifier import Classifier
from turnout.core.facts import UNKNOWN, Facts
from turnout.core.prefixes import PrefixTable
from turnout.core.private import is_private_address
from turnout.core.verdict import BLOCK, DIRECT
from turnout.firewall.policy import Learned, Range
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot, facts_of_address

RENEWAL_MARGIN = 900  # an entry gets this much more than it needs, so that few answers renew it
_ALWAYS_ON_LINK = ("169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32", "fe80::/10", "ff00::/8")


def learned_changes(
    judge: Judge, addresses: Iterable[str], held: Mapping[str, Learned]
) -> dict[str, Learned | None]:
    """What must change in the kernel's tables for these addresses.

    An edit passes every learned address through this loop, so it builds as little as it can.
    The guard holds them too, so they must not depend on the time or the network.
    """
    snapshot = judge.snapshot.lasting
    names_at, now = judge.observed.deciding_names, judge.observed.now()
    is_direct, facts = _direct_test(snapshot), facts_of_address("")
    may_bypass = not snapshot.config.gateway.strict
    changes: dict[str, Learned | None] = {}
    for address in addresses:
        facts.address, expires, all_direct = address, 0.0, True
        for facts.name, until in names_at(address, now):
            all_direct = all_direct and is_direct(facts)
            if until > expires:
                expires = until
        old = held.get(address)
        if expires and (may_bypass if all_direct else _is_withheld(judge, address)):
            if old is None or old.bypass != all_direct or old.expires < expires:
                changes[address] = Learned(all_direct, expires + RENEWAL_MARGIN)
        elif old is not None:
            changes[address] = None
    return changes


def direct_ranges(snapshot: Snapshot) -> tuple[Range, ...]:
    """The addresses that go direct whatever the name, the app and the port."""

    def always_direct(address: str) -> bool:
        return _is_direct(snapshot, replace(facts_of_address(address), name=UNKNOWN))

    return _ranges_where(always_direct, snapshot.classifier)


def private_ranges(snapshot: Snapshot, on_link: Collection[str]) -> tuple[Range, ...]:
    """The private addresses that stay reachable with no daemon to judge each flow.

    One that any app or host may be tunnelling to is shut, unless it is on the local link: a rule
    about an app should not cost the whole machine its LAN.
    """
    snapshot = snapshot.without_overrides()  # they end with the daemon
    local = PrefixTable((network, True) for network in (*on_link, *_ALWAYS_ON_LINK))

    def stays_open(address: str) -> bool:
        if not is_private_address(address):
            return False
        facts = facts_of_address(address)
        if local.get(address):
            facts = replace(facts, source=None, mac=None, owner=None)
        decision = snapshot.decide(facts)
        return decision.certain.action == DIRECT and all(
            verdict.action in (DIRECT, BLOCK) for verdict in decision.candidates
        )

    return _ranges_where(stays_open, snapshot.classifier, (*on_link, *_ALWAYS_ON_LINK))


def _direct_test(snapshot: Snapshot) -> Callable[[Facts], bool]:
    """`_is_direct`, remembered for each outcome of the classifier where nothing else counts."""
    if not snapshot.rules_alone_decide:
        return partial(_is_direct, snapshot)
    outcome_of = snapshot.classifier.native.judge
    known: dict[Hashable, bool] = {}

    def is_direct(facts: Facts) -> bool:
        if (answer := known.get(outcome := outcome_of(facts))) is None:
            answer = known[outcome] = _is_direct(snapshot, facts)
        return answer

    return is_direct


def _is_withheld(judge: Judge, address: str) -> bool:
    """Whether it is a private address that a name rule takes."""
    return is_private_address(address) and any(
        _name_takes(judge.snapshot.lasting, facts_of_address(address, name))
        for name in judge.observed.names_at(address)
    )


def _name_takes(snapshot: Snapshot, facts: Facts) -> bool:
    """Whether the name keeps all flows from going direct, or sends some into a tunnel."""
    if snapshot.decide(facts).certain.action != DIRECT:
        return True
    # Also with no app or host, since a rule about those can hide a later one about the name.
    for named in (facts, replace(facts, source=None, mac=None, owner=None)):
        nameless = snapshot.decide(replace(named, name=None)).candidates
        for verdict in snapshot.decide(named).candidates:
            if verdict.action not in (DIRECT, BLOCK) and verdict not in nameless:
                return True
    return False


def _is_direct(snapshot: Snapshot, facts: Facts) -> bool:
    decision = snapshot.decide(facts)
    return not decision.needs and snapshot.route(decision.certain, facts) == DIRECT


def _ranges_where(
    holds: Callable[[str], bool], classifier: Classifier, networks: Collection[str] = ()
) -> tuple[Range, ...]:
    def of_family(family: int, size: int) -> list[Range]:
        spans = spans_where(lambda at: holds(inet_ntop(family, at)), size, classifier, networks)
        return [
            (inet_ntop(family, low.to_bytes(size)), inet_ntop(family, (high - 1).to_bytes(size)))
            for low, high in spans
        ]

    return (*of_family(AF_INET, 4), *of_family(AF_INET6, 16))
