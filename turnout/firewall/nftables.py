"""Applies a policy to nftables, whole and atomically. Calls block; make them from one thread."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from turnout.firewall import nft_counts, nft_elements
from turnout.firewall.backend import LIVE_TABLE, PERSISTENT_TABLE, Changes
from turnout.firewall.libnftables import Nft, NftError
from turnout.firewall.nft_elements import set_of
from turnout.firewall.nft_guard import LEARNED_SETS, persistent_table
from turnout.firewall.nft_queue import add_queue_chains
from turnout.firewall.nft_steering import live_table
from turnout.firewall.nft_text import Table, address, listed
from turnout.firewall.policy import Learned, Policy


class Nftables:
    def __init__(self) -> None:
        self._nft = Nft()
        self.port_id = self._nft.port_id
        self._tables: dict[str, Table] = {}
        self.learned: dict[str, Learned] = {}

    def prepare_steering(self) -> None:
        """Once, before a policy that has steering."""
        add_queue_chains(self._nft)

    def apply(self, policy: Policy, changes: Changes, repair: bool = False) -> None:
        """`repair` writes everything, since the kernel may not hold what was last written."""
        try:
            self._apply(policy, changes, repair, "")
        except NftError:
            self._nft.require_owned_tables()
            # Its chains or sets are not the ones that we refill: another version's, or edited.
            self._apply(policy, changes, True, _removal(PERSISTENT_TABLE))

    def _apply(self, policy: Policy, changes: Changes, repair: bool, script: str) -> None:
        tables = []
        if policy.persists:
            tables.append(persistent_table(policy))
        if policy.steering:
            tables.append(live_table(policy, policy.steering))
        learned = {a: entry for a, entry in (self.learned | dict(changes)).items() if entry}
        if not repair and self._change_elements(tables, changes):
            self._tables, self.learned = {table.name: table for table in tables}, learned
            return
        removed = len(changes.keys() & self.learned.keys())
        for table in tables:
            previous = None if repair else self._tables.get(table.name)
            if table != previous:
                script += table.script(previous)
            if previous is None:
                script += _element_script(table.name, learned, {})
            elif 2 * removed > len(learned):  # a removal takes two commands, and a refill one
                script += _emptying(table.name) + _element_script(table.name, learned, {})
            else:
                script += _element_script(table.name, changes, self.learned)
        for name in {LIVE_TABLE, PERSISTENT_TABLE} - {table.name for table in tables}:
            if name in self._tables or (name == PERSISTENT_TABLE and not self._tables):
                script += _removal(name)
        if script:
            self._nft.run(script)
        self._tables, self.learned = {table.name: table for table in tables}, learned

    def _change_elements(self, tables: list[Table], changes: Changes) -> bool:
        """The quick way, if no more than a few elements differ. Otherwise it does nothing."""
        same_tables = bool(tables) and [table.name for table in tables] == list(self._tables)
        if not same_tables or len(changes) > nft_elements.MAX_CHANGES:
            return False
        messages = b""
        for table in tables:
            if (ranges := nft_elements.range_messages(table, self._tables[table.name])) is None:
                return False
            messages += ranges + nft_elements.learned_messages(table.name, changes, self.learned)
        if messages:
            self._nft.send(nft_elements.batch(messages))
        return True

    def learn(self, changes: Changes) -> None:
        if not self._change_elements(list(self._tables.values()), changes):
            self._nft.run("".join(_element_script(t, changes, self.learned) for t in self._tables))
        for each, entry in changes.items():
            if entry is None:
                self.learned.pop(each, None)
            else:
                self.learned[each] = entry

    def discard_persistent(self) -> None:
        self._nft.run(_removal(PERSISTENT_TABLE))
        self._tables.pop(PERSISTENT_TABLE, None)

    def tables(self) -> set[str]:
        return set(filter(nft_counts.has_table, (LIVE_TABLE, PERSISTENT_TABLE)))

    def held(self, table: str) -> dict[str, int]:
        return {
            name: self._size(table, name + "4") + self._size(table, name + "6")
            for name in ("direct", *LEARNED_SETS)
        }

    def _size(self, table: str, name: str) -> int:
        """Where the kernel cannot count a large set quickly, it is what was written there."""
        if (size := nft_counts.set_size(table, name)) is not None:
            return size
        if name.startswith(LEARNED_SETS):
            now = time.time()
            return sum(set_of(a, e) == name for a, e in self.learned.items() if e.expires > now)
        return len(self._tables[table].sets[name][1]) if table in self._tables else 0

    def close(self) -> None:
        """The live table goes, and the persistent one stays."""
        self._nft.close()


def _removal(table: str) -> str:
    return f"table inet {table}\ndelete table inet {table}\n"


def _emptying(table: str) -> str:
    return "".join(f"flush set inet {table} {name}{v}\n" for name in LEARNED_SETS for v in "46")


def _element_script(table: str, changes: Changes, held: Mapping[str, Learned]) -> str:
    """Adding does not renew a timeout on older kernels, and deleting what has expired fails: so
    an element is added, deleted and added again, all in one transaction."""
    stale, fresh = defaultdict(list), defaultdict(list)
    now = time.time()
    for each, entry in changes.items():
        if each in held:
            stale[set_of(each, held[each])].append(address(each))
        if entry is not None and entry.expires > now:
            timed = f"{address(each)} timeout {_duration(entry.expires - now)}"
            fresh[set_of(each, entry)].append(timed)
    return "".join(_commands(table, stale, "add", "delete")) + "".join(
        _commands(table, fresh, "add")
    )


def _commands(table: str, elements: Mapping[str, list[str]], *verbs: str) -> Iterator[str]:
    for name, items in elements.items():
        for verb in verbs:
            yield f"{verb} element inet {table} {name} {listed(items)}\n"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest}s"
