"""A bounded table of the names that DNS answers led to each key, such as an address.

Making room never sends a flow direct. At a key, the longest-lived name of each treatment speaks
for the rest, and a key with a name that may not go direct is *guarded*: it stays until it expires.
Guarded keys are charged to the hosts that asked, and a host that has used its share is refused.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator

from turnout.core.verdict import DIRECT
from turnout.router.shares import Shares

SWEEP_SECONDS = 10.0

# For a key and a name, a value shared by the names that the rules treat alike. DIRECT is harmless.
Treatment = Callable[[str, str], Hashable]


class Names:
    """The names at one key, oldest first, with when each expires."""

    __slots__ = ("charged", "expiry", "judged_by", "next_expiry", "speakers")

    def __init__(self, generation: int) -> None:
        self.expiry: dict[str, float] = {}
        self.next_expiry = math.inf
        self.speakers: dict[Hashable, str] = {}
        self.judged_by = generation
        self.charged: tuple[str, ...] = ()  # at most one host for each speaker

    @property
    def is_guarded(self) -> bool:
        return len(self.speakers) > (DIRECT in self.speakers)

    def nominate(self, name: str, treatment: Hashable) -> None:
        speaker = self.speakers.get(treatment)
        if speaker is None or self.expiry[speaker] <= self.expiry[name]:
            self.speakers[treatment] = name


class Sightings:
    def __init__(
        self, treatment: Treatment, limit: int, limit_at_key: int, guarded: Shares
    ) -> None:
        self._treatment, self._limit, self._limit_at_key = treatment, limit, limit_at_key
        self._guarded = guarded
        self._keys: dict[str, Names] = {}
        self._yielding: OrderedDict[str, None] = OrderedDict()  # keys that may give up names
        self._count = self._generation = 0
        self._swept_at = -math.inf
        self.on_named: Callable[[str, bool], None] = lambda _key, _named: None

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def entries(self) -> Iterator[tuple[str, str, float]]:
        for key, names in self._keys.items():
            for name, expires in names.expiry.items():
                yield key, name, expires

    def rules_changed(self) -> None:
        self._generation += 1
        self._swept_at = -math.inf

    def check_room(self, keys: Iterable[str], name: str, asker: str, now: float) -> None:
        """Raises `Refused` if `name` would guard more than is left for `asker`."""
        if self._guarded.has_room(asker) or not any(self._guards(key, name, now) for key in keys):
            return
        if abs(now - self._swept_at) >= SWEEP_SECONDS:
            self._swept_at = now
            for key in list(self._keys):
                self.live(key, now)
        self._guarded.check(asker)

    def add(self, key: str, name: str, expires: float, asker: str = "") -> float:
        """Returns when the sighting was to expire until now, or 0 if it is new."""
        names = self._keys.get(key)
        if names is None:
            names = self._keys[key] = Names(self._generation)
            self.on_named(key, True)
        elif names.judged_by != self._generation:
            self._judge(key, names)
        earlier = names.expiry.pop(name, 0.0)
        names.expiry[name] = max(earlier, expires)
        if expires > earlier:
            self._count += not earlier
            names.next_expiry = min(names.next_expiry, expires)
            names.nominate(name, self._treatment(key, name))
            if len(names.expiry) - len(names.speakers) >= self._limit_at_key:
                self._thin(names, self._limit_at_key // 2)
            self._account(key, names, asker)
        if key in self._yielding:
            self._yielding.move_to_end(key)
        return earlier

    def touch(self, key: str, name: str) -> None:
        """Makes a known sighting the latest."""
        if (names := self._keys.get(key)) and name in names.expiry:
            names.expiry[name] = names.expiry.pop(name)
            if key in self._yielding:
                self._yielding.move_to_end(key)

    def make_room(self) -> list[str]:
        """Returns the keys that were forgotten."""
        if self._count <= self._limit:
            return []
        # A hundredth at a time, since forgetting a key empties the resolver's ready replies.
        forgotten, enough = [], self._limit - self._limit // 100
        while self._count > (enough if self._yielding else self._limit):
            # None yields only if sightings came unchecked, as in a replay, or new rules guard all.
            key = next(iter(self._yielding or self._keys))
            names, may_stay = self._keys[key], bool(self._yielding)
            if names.judged_by != self._generation:
                self._judge(key, names)
            if names.is_guarded and may_stay:
                self._thin(names, 0)
                self._yielding.pop(key, None)
            else:
                self._forget(key)
                forgotten.append(key)
        return forgotten

    def live(self, key: str, now: float) -> Names | None:
        names = self._keys.get(key)
        if names is None:
            return None
        if names.next_expiry <= now:
            expiry = {name: expires for name, expires in names.expiry.items() if expires > now}
            if not expiry:
                self._forget(key)
                return None
            self._count -= len(names.expiry) - len(expiry)
            names.expiry, names.next_expiry = expiry, min(expiry.values())
            names.speakers = {how: name for how, name in names.speakers.items() if name in expiry}
            self._account(key, names)
        if names.judged_by != self._generation:
            self._judge(key, names)
        return names

    def _guards(self, key: str, name: str, now: float) -> bool:
        names, treatment = self.live(key, now), self._treatment(key, name)
        if names is None:
            return treatment != DIRECT
        return treatment not in names.speakers

    def _judge(self, key: str, names: Names) -> None:
        names.speakers, names.judged_by = {}, self._generation
        for name in names.expiry:
            names.nominate(name, self._treatment(key, name))
        self._account(key, names)

    def _account(self, key: str, names: Names, asker: str = "") -> None:
        due = len(names.speakers) if names.is_guarded else 0
        self._charge(names, due, asker)
        if len(names.expiry) > due:
            self._yielding.setdefault(key)
        else:
            self._yielding.pop(key, None)

    def _charge(self, names: Names, due: int, asker: str = "") -> None:
        more = due - len(names.charged)
        if more > 0:
            self._guarded.take(asker, more)
            names.charged += (asker,) * more
        elif more < 0:
            for host in names.charged[due:]:
                self._guarded.give_back(host)
            names.charged = names.charged[:due]

    def _thin(self, names: Names, latest: int) -> None:
        """Keeps the speakers, and that many of the latest names."""
        before = names.expiry
        kept = {*names.speakers.values(), *list(before)[len(before) - latest :]}
        names.expiry = {name: expires for name, expires in before.items() if name in kept}
        self._count -= len(before) - len(kept)

    def _forget(self, key: str) -> None:
        names = self._keys.pop(key)
        self._count -= len(names.expiry)
        self._charge(names, 0)
        self._yielding.pop(key, None)
        self.on_named(key, False)
