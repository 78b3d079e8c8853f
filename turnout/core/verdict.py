"""What the classifier answers."""

from dataclasses import dataclass, field

from turnout.core.facts import Fact
from turnout.core.terms import BLOCK as BLOCK
from turnout.core.terms import DIRECT as DIRECT
from turnout.core.terms import TUNNEL as TUNNEL
from turnout.core.terms import ActionKind as ActionKind
from turnout.core.terms import Mode as Mode
from turnout.core.terms import Reason as Reason


def kind_of(action: str) -> ActionKind:
    if action == DIRECT:
        return DIRECT
    return BLOCK if action == BLOCK else TUNNEL


def protection(action: str) -> int:
    """Ranks actions for when the route cannot be settled: block, then a tunnel, then direct."""
    return 0 if action == DIRECT else 2 if action == BLOCK else 1


@dataclass(frozen=True, slots=True)
class Verdict:
    action: str
    rule: int | None  # from 1; None when no user rule matched
    reason: Reason = "rule"
    text: str | None = field(default=None, compare=False, repr=False)  # outlasts a reordering


@dataclass(frozen=True, slots=True)
class Decision:
    """The verdicts still possible, in rule order, and the facts that separate them.

    The last candidate is the first rule known to hold, or the mode's default. `needs` is empty
    exactly when all candidates have one action. Candidates before it that repeat an earlier
    candidate's action are left out.
    """

    candidates: tuple[Verdict, ...]
    needs: Fact

    @property
    def certain(self) -> Verdict:
        """The verdict when rules whose truth is unknown are skipped."""
        return self.candidates[-1]

    @property
    def safest(self) -> Verdict:
        """The verdict to act on: the settled one, else the most protective candidate."""
        if not self.needs:
            return self.candidates[-1]
        return max(self.candidates, key=lambda verdict: protection(verdict.action))
