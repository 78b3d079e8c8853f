"""Applies a policy to pf, in an anchor of our own. Calls block; make them from one thread."""

import time
from collections import defaultdict

from turnout.firewall import pf_rules, pf_states
from turnout.firewall.backend import LIVE_TABLE, PERSISTENT_TABLE, Changes, FirewallError
from turnout.firewall.journal import Journal
from turnout.firewall.pf_rules import address, table_of
from turnout.firewall.pfctl import Heir, Pfctl
from turnout.firewall.policy import Learned, Policy

TOKEN = "pf.token"
# Each call is a transaction of its own, so those that shut come before those that open.
_STEPS = (("withheld", "add"), ("bypass", "delete"), ("withheld", "delete"), ("bypass", "add"))


class Pf:
    def __init__(self, journal: Journal, pfctl: Pfctl | None = None) -> None:
        self._journal, self._pfctl = journal, pfctl or Pfctl()
        self._heir: Heir | None = None
        self._policy: Policy | None = None
        self._loaded = ""
        self.learned: dict[str, Learned] = {}

    def apply(self, policy: Policy, changes: Changes, repair: bool = False) -> None:
        """Rules and tables change in one transaction; then disallowed states are killed."""
        now = time.time()
        merged = self.learned | dict(changes)
        learned = {each: entry for each, entry in merged.items() if entry and entry.expires > now}
        previous = None if repair else self._policy
        rules = pf_rules.ruleset(policy, self._contents(policy, learned, previous))
        if previous is None and not self._pfctl.calls_anchor():
            raise FirewallError(
                "pf's main ruleset does not call the anchors under com.apple/, so Turnout's rules "
                "would do nothing; `sudo pfctl -f /etc/pf.conf` loads the stock one"
            )
        heir = self._living_heir()
        if self._policy is None and PERSISTENT_TABLE not in self.tables():
            heir.bequeath("")
        self._pfctl.load(rules)
        self._policy, self.learned = policy, learned
        heir.bequeath(pf_rules.leftover(policy))
        self._enable()
        self._loaded = self._pfctl.loaded()
        self._kill_disallowed()

    def learn(self, changes: Changes) -> None:
        """As on Linux, an open flow outlasts its bypass entry."""
        now = time.time()
        fresh = {each: entry for each, entry in changes.items() if entry and entry.expires > now}
        steps = defaultdict(list)
        for each in changes:
            old, new = (table_of(at[each]) if each in at else None for at in (self.learned, fresh))
            if old and old != new:
                steps[old, "delete"].append(str(address(each)))
            if new and old != new:
                steps[new, "add"].append(str(address(each)))
        for step in _STEPS:
            if step in steps:
                self._pfctl.change(*step, steps[step])
        for each in changes:
            self.learned.pop(each, None)
        self.learned |= fresh
        if ("withheld", "add") in steps:
            self._kill_disallowed()

    def expire(self) -> None:
        """pf's entries have no lifetime of their own."""
        now = time.time()
        self.learn({each: None for each, entry in self.learned.items() if entry.expires <= now})

    def intact(self) -> bool:
        """pf tells nobody when it is switched off or flushed, so it has to be asked."""
        return (
            self._heir is not None
            and self._heir.alive
            and self._pfctl.holds(self._journal.settings.get(TOKEN, ""))
            and self._pfctl.calls_anchor()
            and self._pfctl.loaded() == self._loaded
            and self._still_withholds()
        )

    def tables(self) -> set[str]:
        rules = self._pfctl.loaded()
        return {name for name in (LIVE_TABLE, PERSISTENT_TABLE) if f'label "{name}"' in rules}

    def held(self, table: str) -> dict[str, int]:
        """The live rules and the guard share their tables."""
        return {name: len(self._pfctl.entries(name)) for name in ("bypass", "direct", "withheld")}

    def close(self) -> None:
        """The steering goes, and the guard stays."""
        heir, self._heir = self._heir, None
        if heir is not None and not heir.finish() and self._policy is not None:
            self._pfctl.load(pf_rules.leftover(self._policy))
        self._policy = None

    def _contents(
        self, policy: Policy, learned: dict[str, Learned], previous: Policy | None
    ) -> dict[str, list[str]]:
        """Only the tables that differ: one being replaced counts twice against the limit."""
        contents: dict[str, list[str]] = {}
        if previous is None or previous.direct != policy.direct:
            contents["direct"] = pf_rules.networks(policy.direct)
        if previous is None or previous.private != policy.private:
            contents["private"] = pf_rules.networks(policy.private)
        if previous is None or learned != self.learned:
            contents |= {"bypass": [], "withheld": []}
            for each, entry in learned.items():
                contents[table_of(entry)].append(str(address(each)))
        return contents

    def _still_withholds(self) -> bool:
        """Only `withheld` is read back, since an emptied table of the others opens nothing."""
        withheld = sum(not entry.bypass for entry in self.learned.values())
        return not withheld or len(self._pfctl.entries("withheld")) == withheld

    def _living_heir(self) -> Heir:
        if self._heir is None or not self._heir.alive:
            if self._heir is not None:
                self._heir.finish()
            self._heir = Heir(self._pfctl.program)
            if self._policy is not None:
                self._heir.bequeath(pf_rules.leftover(self._policy))
        return self._heir

    def _enable(self) -> None:
        """A crashed daemon's token is taken over, so that tokens do not pile up."""
        if (token := self._journal.settings.get(TOKEN)) is not None:
            if self._pfctl.holds(token):
                return
            self._journal.forget([TOKEN])
        token = self._pfctl.enable()
        try:
            self._journal.remember({TOKEN: token})
        except BaseException:
            self._pfctl.release(token)  # nobody could release it later
            raise

    def _kill_disallowed(self) -> None:
        if self._policy is not None:
            for pair in pf_states.disallowed(self._pfctl.states(), self._policy, self.learned):
                self._pfctl.kill(*pair)


def restore(journal: Journal, pfctl: Pfctl | None = None) -> None:
    """Empties our anchor and gives up our token. It needs no daemon, and may be repeated."""
    pfctl = pfctl or Pfctl()
    pfctl.flush()
    if (token := journal.settings.get(TOKEN)) is not None:
        if pfctl.holds(token):
            pfctl.release(token)
        journal.forget([TOKEN])
