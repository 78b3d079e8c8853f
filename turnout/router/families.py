"""Keeps a name's traffic on the address family that a rule claims."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from turnout.core.facts import Fact, Facts
from turnout.core.verdict import DIRECT, Verdict
from turnout.router.snapshot import Snapshot


def by_family(addresses: Sequence[str]) -> tuple[list[str], list[str]]:
    """The IPv4 addresses, and the IPv6 ones."""
    return [a for a in addresses if ":" not in a], [a for a in addresses if ":" in a]


def may_yield(snapshot: Snapshot, facts: Facts, own: Sequence[str]) -> bool:
    """Whether the default takes these addresses, and a rule might claim others.

    `facts` are those of a flow whose address is unknown.
    """
    if not own or Fact.ADDRESS not in snapshot.classifier.uses or snapshot.pauses(facts):
        return False
    return Fact.ADDRESS in snapshot.decide(facts).needs and all(
        snapshot.decide(replace(facts, address=address)).certain.reason == "default"
        for address in own
    )


def yields(
    snapshot: Snapshot,
    facts: Facts,
    own: Sequence[str],
    other: Sequence[str],
    reachable: Callable[[str], bool],
) -> bool:
    """Whether a rule claims the `other` family's addresses, and leaves `own` to the default."""

    def claims(addresses: Sequence[str]) -> set[Verdict]:
        found = set()
        for address in addresses:
            there = replace(facts, address=address)
            for verdict in snapshot.decide(there).candidates:
                if verdict.reason == "rule" and (verdict.action != DIRECT or reachable(address)):
                    found.add(verdict)
        return found

    if not other or not may_yield(snapshot, facts, own):
        return False
    default = snapshot.route(snapshot.decide(replace(facts, address=own[0])).certain, facts)
    ours, theirs = (
        {verdict for verdict in claims(family) if snapshot.route(verdict, facts) != default}
        for family in (own, other)
    )
    # Rules that test more than the address may claim a part of each family's traffic.
    return theirs > ours
