"""What the daemon needs of a firewall. Calls block; make them from one thread."""

from collections.abc import Mapping
from typing import Protocol

from turnout.core.errors import Failure
from turnout.firewall.policy import Learned, Policy

LIVE_TABLE = "turnout"  # steers, and dies with the daemon
PERSISTENT_TABLE = "turnout_guard"  # stays

Changes = Mapping[str, Learned | None]


class FirewallError(Failure):
    """The system refused a change, or a question."""


class Firewall(Protocol):
    learned: dict[str, Learned]

    def apply(self, policy: Policy, changes: Changes, repair: bool = False) -> None:
        """One transaction. `repair` trusts nothing of what was written before."""

    def learn(self, changes: Changes) -> None: ...

    def tables(self) -> set[str]:
        """Which of `LIVE_TABLE` and `PERSISTENT_TABLE` the kernel holds."""

    def held(self, table: str) -> dict[str, int]:
        """How many elements the kernel holds as `bypass`, `direct` and `withheld`."""

    def close(self) -> None:
        """Leaves what a crash would."""
