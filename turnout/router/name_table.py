"""A bounded table of the names that DNS answers led to each key, such as an address.

Making room never sends a flow direct. At a key, the longest-lived name of each treatment stands
for the rest, and a key with a name that may not go direct is *guarded*: it stays until it expires.
Guarded keys are charged to the hosts that asked, within a `Quota`, and have a limit of their own.
"""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import filterfalse

from turnout.core.neighbour_table import neighbour_table
from turnout.core.protocols import Refusal, Refused
from turnout.core.verdict import DIRECT
from turnout.router.shares import FREE_FOR_EACH_HELD, KEPT_FOR_MACHINE, FairCache, Shares, Shortages

PACED_PART = 0.25
SAVED_SECONDS = 120  # a paced host may save up this much of its rate
MAX_PACED_HOSTS = 1024

SWEEP_SECONDS = 10.0
KEYS_IN_SWEEP_STEP = 200
_FEW_NAMES = 4

# For a key and a name, a value shared by the names that the rules treat alike. DIRECT is harmless.
Treatment = Callable[[str, str], Hashable]
# A key's only name, in a fifth of the memory of `Names`: the name, its expiry, its treatment,
# the generation of the rules that gave that, and the host that is charged.
_Single = tuple[str, float, Hashable, int, str | None]


class Quota(Shares):
    """Shares out a table whose entries cannot be dropped early, and paces each share's end.

    A host that could take its whole share at once would be refused until its entries expire. So it
    gets three quarters at once, and the rest at a rate that lasts for an entry's lifetime: seconds
    after a flood ends, the host is served again.
    """

    __slots__ = ("_paid_until", "_seconds_each")

    def __init__(self, what: str, limit: int, shortages: Shortages, lifetime: float) -> None:
        super().__init__(what, limit, shortages)
        lone_share = (limit - limit // KEPT_FOR_MACHINE) / (FREE_FOR_EACH_HELD + 1)
        self._seconds_each = lifetime / (lone_share * PACED_PART)
        self._paid_until: FairCache[str, float] = FairCache(MAX_PACED_HOSTS)

    def is_ample(self, source: str) -> bool:
        """Whether the source is not paced yet. This machine is paced too, for the LAN's sake."""
        return self._is_unpaced(self.total) or self._is_unpaced(self.held_by_host(source))

    def _is_unpaced(self, held: int) -> bool:
        share = self.limit - self.limit // KEPT_FOR_MACHINE - (self.total - held)
        return held * (FREE_FOR_EACH_HELD + 1) < share * (1 - PACED_PART)

    def admit(self, source: str, amount: int, now: float) -> None:
        """Raises `Refused` unless the source may take that many now."""
        if self.is_ample(source):
            return
        self.check(source)
        host = neighbour_table.mac_of(source) or source
        paid_until = max(self._paid_until.get("", host) or 0.0, now - SAVED_SECONDS)
        # No answer is charged for longer than that, so a later time means the clock was set back.
        if now < paid_until <= now + SAVED_SECONDS:
            message = f"{source} adds {self._what} too quickly, and is refused some"
            self._shortages.report(message)
            raise Refused(Refusal.OVERLOADED, message)
        cost = min(amount * self._seconds_each, SAVED_SECONDS)
        self._paid_until.put("", host, min(paid_until, now) + cost)


class Names:
    """The names at one key, oldest first, with when each expires."""

    __slots__ = ("charged", "expiry", "judged_by", "next_expiry", "representatives")

    def __init__(self, generation: int) -> None:
        self.expiry: dict[str, float] = {}
        self.next_expiry = math.inf
        self.representatives: dict[Hashable, str] = {}
        self.judged_by = generation
        self.charged: tuple[str, ...] = ()  # at most one host for each representative

    @property
    def is_guarded(self) -> bool:
        return len(self.representatives) > (DIRECT in self.representatives)

    def offer_representative(self, name: str, treatment: Hashable) -> None:
        representative = self.representatives.get(treatment)
        if representative is None or self.expiry[representative] <= self.expiry[name]:
            self.representatives[treatment] = name


class NameTable:
    """`limit` is for the sightings that may be forgotten. The quota has that of the others."""

    def __init__(
        self,
        treatment: Treatment,
        limit: int,
        limit_at_key: int,
        quota: Quota,
        on_named: Callable[[str, bool], None] = lambda _key, _named: None,
    ) -> None:
        """`on_named` is called when a key gains its first name, or loses its last."""
        self._treatment, self._limit, self._limit_at_key = treatment, limit, limit_at_key
        self._quota = quota
        self._keys: dict[str, Names | _Single] = {}
        self._treatments: dict[Hashable, Hashable] = {}  # so that equal ones are one object
        self._unswept: list[str] = []
        self._yielding: OrderedDict[str, None] = OrderedDict()  # keys that may give up names
        self._count = self._generation = 0
        self._swept_at = -math.inf
        self._on_named = on_named

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def missing(self, keys: Iterable[str]) -> Iterator[str]:
        return filterfalse(self._keys.__contains__, keys)

    def entries(self) -> Iterator[tuple[str, str, float]]:
        for key, names in self._keys.items():
            if isinstance(names, tuple):
                yield key, names[0], names[1]
            else:
                for name, expires in names.expiry.items():
                    yield key, name, expires

    def rules_changed(self) -> None:
        self._generation += 1
        self._swept_at = -math.inf
        self._treatments = {}

    def check_room(self, keys: Iterable[str], name: str, asker: str, now: float) -> None:
        """Raises `Refused` if `name` would guard more than `asker` may have now."""
        if self._quota.is_ample(asker):
            return
        if wanted := sum(self._guards(key, name, now) for key in keys):
            self._sweep(now)
            self._quota.admit(asker, wanted, now)

    def add(self, key: str, name: str, expires: float, asker: str = "") -> float:
        """Returns when the sighting was to expire until now, or 0 if it is new."""
        names = self._names(key)
        if names is None:
            names = self._keys[key] = Names(self._generation)
            self._on_named(key, True)
        elif names.judged_by != self._generation:
            self._judge(key, names)
        earlier = names.expiry.pop(name, 0.0)
        names.expiry[name] = max(earlier, expires)
        if expires > earlier:
            self._count += not earlier
            names.next_expiry = min(names.next_expiry, expires)
            names.offer_representative(name, self._treatment(key, name))
            if len(names.expiry) - len(names.representatives) >= self._limit_at_key:
                self._thin(names, self._limit_at_key // 2)
            self._account(key, names, asker)
        if key in self._yielding:
            self._yielding.move_to_end(key)
        return earlier

    def touch(self, key: str, name: str) -> None:
        """Makes a known sighting the latest."""
        names = self._keys.get(key)
        if isinstance(names, Names) and name in names.expiry:
            names.expiry[name] = names.expiry.pop(name)
        if key in self._yielding:
            self._yielding.move_to_end(key)

    def make_room(self) -> list[str]:
        """Returns the keys that were forgotten."""
        if self._excess() <= 0:
            return []
        forgotten = []
        # A hundredth at a time, since forgetting a key empties the resolver's ready replies.
        while self._excess() > (-(self._limit // 100) if self._yielding else 0):
            # A guarded key goes only when all are guarded, which a replay's unchecked sightings
            # or new rules can cause.
            key = next(iter(self._yielding or self._keys))
            names, may_stay = self._names(key), bool(self._yielding)
            assert names is not None
            if names.judged_by != self._generation:
                self._judge(key, names)
            if names.is_guarded and may_stay:
                self._thin(names, 0)
                self._yielding.pop(key, None)
            else:
                self._forget(key)
                forgotten.append(key)
        return forgotten

    def deciding(self, key: str, now: float) -> Iterable[tuple[str, float]]:
        """Live names with their expiry, among them the longest-lived of each treatment.

        Quick for a key with few names, since it does not judge them under new rules.
        """
        names = self._keys.get(key)
        if isinstance(names, tuple):
            if names[1] > now:
                return (names[:2],)
        elif names and names.next_expiry > now and len(names.expiry) <= _FEW_NAMES:
            return names.expiry.items()
        names = self.live(key, now)
        return (
            [(name, names.expiry[name]) for name in names.representatives.values()] if names else ()
        )

    def live(self, key: str, now: float) -> Names | None:
        names = self._names(key)
        if names is None:
            return None
        if names.next_expiry <= now:
            expiry = {name: expires for name, expires in names.expiry.items() if expires > now}
            if not expiry:
                self._forget(key)
                return None
            self._count -= len(names.expiry) - len(expiry)
            names.expiry, names.next_expiry = expiry, min(expiry.values())
            names.representatives = {
                how: name for how, name in names.representatives.items() if name in expiry
            }
            self._account(key, names)
        if names.judged_by != self._generation:
            self._judge(key, names)
        return names

    def _names(self, key: str) -> Names | None:
        """A change to the result lasts only once `_account` has stored it."""
        stored = self._keys.get(key)
        if not isinstance(stored, tuple):
            return stored
        name, expires, treatment, generation, charged = stored
        names = Names(generation)
        names.expiry[name] = names.next_expiry = expires
        names.representatives[treatment] = name
        names.charged = () if charged is None else (charged,)
        return names

    def _store(self, key: str, names: Names) -> None:
        if len(names.expiry) > 1:
            self._keys[key] = names
            return
        ((treatment, name),) = names.representatives.items()
        treatment = self._treatments.setdefault(treatment, treatment)
        charged = names.charged[0] if names.charged else None
        self._keys[key] = name, names.expiry[name], treatment, names.judged_by, charged

    def _excess(self) -> int:
        return self._count - min(self._quota.total, self._quota.limit) - self._limit

    def _sweep(self, now: float) -> None:
        """Releases what has expired or is no longer guarded among some keys, the oldest first."""
        if not self._unswept and abs(now - self._swept_at) >= SWEEP_SECONDS:
            self._swept_at, self._unswept = now, list(reversed(self._keys))
        for _ in range(min(KEYS_IN_SWEEP_STEP, len(self._unswept))):
            self.live(self._unswept.pop(), now)

    def _guards(self, key: str, name: str, now: float) -> bool:
        names, treatment = self.live(key, now), self._treatment(key, name)
        if names is None:
            return treatment != DIRECT
        return treatment not in names.representatives

    def _judge(self, key: str, names: Names) -> None:
        names.representatives, names.judged_by = {}, self._generation
        for name in names.expiry:
            names.offer_representative(name, self._treatment(key, name))
        self._account(key, names)

    def _account(self, key: str, names: Names, asker: str = "") -> None:
        due = len(names.representatives) if names.is_guarded else 0
        self._charge(names, due, sys.intern(asker))
        self._store(key, names)
        if len(names.expiry) > due:
            self._yielding.setdefault(key)
        else:
            self._yielding.pop(key, None)

    def _charge(self, names: Names, due: int, asker: str = "") -> None:
        more = due - len(names.charged)
        if more > 0:
            self._quota.take(asker, more)
            names.charged += (asker,) * more
        elif more < 0:
            for host in names.charged[due:]:
                self._quota.give_back(host)
            names.charged = names.charged[:due]

    def _thin(self, names: Names, latest: int) -> None:
        """Keeps the representatives, and that many of the latest names."""
        before = names.expiry
        kept = {*names.representatives.values(), *list(before)[len(before) - latest :]}
        names.expiry = {name: expires for name, expires in before.items() if name in kept}
        self._count -= len(before) - len(kept)

    def _forget(self, key: str) -> None:
        names = self._names(key)
        assert names is not None
        del self._keys[key]
        self._count -= len(names.expiry)
        self._charge(names, 0)
        self._yielding.pop(key, None)
        self._on_named(key, False)
