"""Everything that decides a route, as one value that a reload replaces whole."""

from dataclasses import dataclass, replace

from turnout.config.model import Config
from turnout.core.classifier import Classifier
from turnout.core.facts import UNKNOWN, Fact, Facts, Unknown
from turnout.core.verdict import TUNNEL, Decision, Verdict
from turnout.router.flow import NO_FACTS


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot:
    config: Config
    classifier: Classifier

    def route(self, verdict: Verdict, facts: Facts) -> str:
        if verdict.action == TUNNEL:
            return self.config.selected or TUNNEL
        return verdict.action

    def decide(self, facts: Facts, possible_names: tuple[str | None, ...] = ()) -> Decision:
        """The classifier's decision; for an unknown name, over each name that it may be."""
        if facts.name is not UNKNOWN or not possible_names:
            return self.classifier.decide(facts)
        decisions = [self.classifier.decide(replace(facts, name=name)) for name in possible_names]
        needs = NO_FACTS
        for decision in decisions:
            needs |= decision.needs
        candidates = tuple(dict.fromkeys(v for d in decisions for v in d.candidates))
        if len({verdict.action for verdict in candidates}) == 1:
            return decisions[-1]
        if len(set(decisions)) > 1:
            needs |= Fact.NAME
        return Decision(candidates, needs)


def facts_of_address(address: str, name: str | None = None) -> Facts:
    """What holds for every flow to an address, whoever starts it."""
    return Facts(name, address, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN)


def facts_of_name(name: str, source: str | Unknown = UNKNOWN) -> Facts:
    """What a DNS query tells of the flows that will follow it."""
    return Facts(name, UNKNOWN, UNKNOWN, UNKNOWN, source, UNKNOWN, UNKNOWN, by_name=True)
