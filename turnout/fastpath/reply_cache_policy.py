"""How long a repeated DNS query would take the same route and teach the router nothing."""

import time
from functools import partial

from turnout.core.facts import Fact
from turnout.core.protocols import Answer, Steady
from turnout.router.judge import Judge
from turnout.router.observed import GRACE
from turnout.router.snapshot import facts_of_name

_TTL_ROUNDING = 1  # a TTL counts down in whole seconds, so a later one can reach this much further


def steadiness(judge: Judge, name: str, source: str, answer: Answer | None) -> Steady | None:
    """For queries from `source`, once `answer` is observed, and until answers go stale.

    The kernel needs no look: observing an answer makes its entries outlast the sightings.
    """
    snapshot, observed, now = judge.snapshot, judge.observed, time.time()
    if snapshot.overrides or Fact.MAC in snapshot.classifier.uses:
        return None
    original, *rivals = judge.stands_for(name)
    if rivals or Fact.OWNER in snapshot.decide(facts_of_name(original, source)).needs:
        return None
    until = observed.aliases_change_at(name)
    if answer is None or not (answer.addresses or answer.aliases):
        return Steady(until - now)
    for address in answer.addresses:
        if not observed.holds(address, original, now + answer.ttl + _TTL_ROUNDING + GRACE):
            return None
        until = min(until, observed.names_change_at(address))
    return Steady(until - now, partial(observed.repeat, original, answer.addresses, answer.aliases))
