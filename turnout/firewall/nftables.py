"""Applies a policy to nftables, whole and atomically. Calls block; make them from one thread.

Which tables exist, and how large their sets are, is asked over netlink. libnftables reads every
element of every set to answer either, and the kernel takes time in the square of a set's size to
list it.
"""

import errno
import math
import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from turnout.core.networks import KnownLink
from turnout.firewall import nft_elements
from turnout.firewall.libnftables import Nft, NftError
from turnout.firewall.netlink import REQUEST, attribute, attributes, netfilter_socket
from turnout.firewall.nft_elements import set_of
from turnout.firewall.nft_fence import fence_script
from turnout.firewall.nft_guard import LEARNED_SETS, persistent_table
from turnout.firewall.nft_queue import add_queue_chains
from turnout.firewall.nft_steering import live_table
from turnout.firewall.nft_text import Table, address, listed
from turnout.firewall.policy import LIVE_TABLE, PERSISTENT_TABLE, Changes, Learned, Policy

MAX_LISTED = 1000

_NFTABLES, _INET, _DUMP = 10, 1, 0x300
_ERROR, _DONE = 2, 3
_GET_TABLE, _GET_SET, _GET_ELEMENTS = 1, 10, 13
_TABLE, _SET, _ELEMENTS, _COUNT = 1, 2, 3, 20
_FLAGS, _INTERVAL_END = 3, 1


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

    def fence(self, links: Sequence[KnownLink]) -> None:
        """If the kernel refuses the new fence, the old one goes all the same."""
        try:
            self._nft.run(fence_script(links))
        except (NftError, ValueError) as error:
            self._nft.run(fence_script(()))
            raise NftError(str(error)) from None

    def discard_persistent(self) -> None:
        self._nft.run(_removal(PERSISTENT_TABLE))
        self._tables.pop(PERSISTENT_TABLE, None)

    def tables(self) -> set[str]:
        return set(filter(has_table, (LIVE_TABLE, PERSISTENT_TABLE)))

    def held(self, table: str) -> dict[str, int]:
        return {
            name: self._size(table, name + "4") + self._size(table, name + "6")
            for name in ("direct", *LEARNED_SETS)
        }

    def _size(self, table: str, name: str) -> int:
        """Where the kernel cannot count a large set quickly, it is what was written there."""
        if (size := set_size(table, name)) is not None:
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


def has_table(table: str) -> bool:
    return bool(list(_ask(_GET_TABLE, _named(_TABLE, table))))


def set_size(table: str, name: str) -> int | None:
    """Of addresses or ranges; 0 for a missing set. None if large, on an older kernel."""
    which, size = _named(_TABLE, table) + _named(_SET, name), 0
    for reply in _ask(_GET_ELEMENTS, which, _DUMP):
        size += _count(reply.get(_ELEMENTS, b""))
        if size > MAX_LISTED:
            # The kernel's own count includes what expired within the last second or so.
            count = next(_ask(_GET_SET, which), {}).get(_COUNT)
            return None if count is None else int.from_bytes(count)
    return size


def _count(elements: bytes) -> int:
    count = at = 0
    while at < len(elements):
        (size,) = struct.unpack_from("=H", elements, at)
        flags = attributes(elements[at + 4 : at + size]).get(_FLAGS, b"")
        count += not int.from_bytes(flags) & _INTERVAL_END
        at += (size + 3) & ~3
    return count


def _named(kind: int, name: str) -> bytes:
    return attribute(kind, name.encode() + b"\0")


def _ask(kind: int, fields: bytes, flags: int = 0) -> Iterator[dict[int, bytes]]:
    """The attributes of each reply, and none for what does not exist."""
    size, kind = 20 + len(fields), _NFTABLES << 8 | kind
    try:
        with netfilter_socket() as channel:
            channel.send(
                struct.pack("=IHHIIB3x", size, kind, REQUEST | flags, 0, 0, _INET) + fields
            )
            while True:
                batch, at = channel.recv(65536), 0
                while at < len(batch):
                    size, kind = struct.unpack_from("=IH", batch, at)
                    if kind in (_ERROR, _DONE):
                        code = -struct.unpack_from("=i", batch, at + 16)[0]
                        if code not in (0, errno.ENOENT):
                            raise OSError(code, os.strerror(code))
                        return
                    yield attributes(batch[at + 20 : at + size])
                    at += (size + 3) & ~3
                if not flags:
                    return
    except OSError as error:
        raise NftError(f"nftables: {error.strerror}") from None
