"""Rules that a DNS query cannot test, and that may send the name's traffic into a tunnel."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from turnout.core.classifier import Classifier
from turnout.core.facts import Facts
from turnout.core.rules import Rule
from turnout.core.verdict import TUNNEL, Verdict, kind_of


class PossibleTunnels:
    """The wanted rules alone, since an earlier rule with the same action would hide them."""

    def __init__(self, classifier: Classifier, is_wanted: Callable[[Rule], object]) -> None:
        chosen = [
            (number, replace(rule, action=rule.action_in(classifier.mode)))
            for number, rule in enumerate(classifier.rules, 1)
            if is_wanted(rule) and kind_of(rule.action_in(classifier.mode)) == TUNNEL
        ]
        self._numbers = [number for number, _ in chosen]
        rules = [rule for _, rule in chosen]
        self._classifier = Classifier(rules, "inclusive", classifier.sets) if rules else None

    def before(self, verdict: Verdict, facts: Facts) -> Iterable[Verdict]:
        """Those ahead of `verdict` that could take a name, at an address that no rule lists."""
        if self._classifier is None:
            return
        for candidate in self._classifier.decide(replace(facts, address=None)).candidates:
            if candidate.rule is not None:
                number = self._numbers[candidate.rule - 1]
                if verdict.rule is None or number < verdict.rule:
                    yield Verdict(candidate.action, number)
