"""Which names DNS answers have shown at which addresses."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator

from turnout.config.learned import Sighting
from turnout.router.snapshot import Snapshot, facts_of_address

GRACE = 3600  # programs keep an address long after its TTL
RENEWAL_STEP = 300
ALIAS_GRACE = 60
COVER_GRACE = 86_400  # a forgotten cover name would be taken for the real one
MAX_TTL = 86_400
MAX_SIGHTINGS = 100_000
MAX_NAMES_AT_ADDRESS = 2048
MAX_ALIASES = 20_000
MAX_NAMES_AT_ALIAS = 16
MAX_COVER_NAMES = 1024
_RECENT_NAMES = 8


def wall_clock() -> float:
    return time.time()


class _Sightings:
    """The names at one address, oldest first, with when each expires."""

    __slots__ = ("distinct", "expiry", "judged_by", "next_expiry")

    def __init__(self) -> None:
        self.expiry: dict[str, float] = {}
        self.next_expiry = float("inf")
        # One name for each way the rules treat names here, so a crowded address stays cheap.
        self.distinct: dict[object, str] = {}
        self.judged_by: int | None = None


class ObservedNames:
    def __init__(self, snapshot: Snapshot) -> None:
        self.now: Callable[[], float] = wall_clock  # a replay puts its capture's clock here
        self._snapshot = snapshot
        self._generation = 0
        self._addresses: OrderedDict[str, _Sightings] = OrderedDict()
        self._count = 0
        self._aliases: OrderedDict[str, dict[str, float]] = OrderedDict()
        self._cover_names: dict[str, tuple[str, float]] = {}
        self.recalled = False  # what earlier daemons learned has been added
        self.on_sighting: Callable[[Sighting], None] | None = None
        # Called when an address gains its first name, or loses its last.
        self.on_named: Callable[[str, bool], None] = lambda _address, _named: None
        # Called when an answer seen before could now take another route, or be news again.
        self.on_stale: Callable[[], None] = lambda: None

    def use(self, snapshot: Snapshot) -> None:
        self.on_stale()
        self._snapshot = snapshot
        self._generation += 1

    def add(self, address: str, name: str, expires: float) -> list[str]:
        """Notes a sighting, and returns the addresses that were forgotten to make room."""
        seen = self._addresses.get(address)
        if seen is None:
            seen = self._addresses[address] = _Sightings()
            self.on_named(address, True)
        self._addresses.move_to_end(address)
        earlier = seen.expiry.pop(name, None)
        if earlier is not None and earlier >= expires:
            seen.expiry[name] = earlier
            return []
        seen.expiry[name] = expires = _rounded(expires)
        seen.next_expiry = min(seen.next_expiry, expires)
        self._announce(("address", address, name, expires))
        if earlier is not None:
            return []
        self._count += 1
        if seen.judged_by == self._generation:
            seen.distinct[self._treatment(address, name)] = name
        if len(seen.expiry) > MAX_NAMES_AT_ADDRESS:
            self._thin(address, seen)
        # Whole addresses go, never single names: a contested address would look unanimous.
        forgotten = []
        while self._count > MAX_SIGHTINGS:
            oldest, sightings = self._addresses.popitem(last=False)
            self._count -= len(sightings.expiry)
            forgotten.append(oldest)
            self.on_named(oldest, False)
            self.on_stale()
        return forgotten

    def repeat(self, name: str, addresses: tuple[str, ...], aliases: tuple[str, ...]) -> None:
        """All that adding a known answer again would do: it becomes the latest."""
        for address in addresses:
            if (seen := self._addresses.get(address)) and name in seen.expiry:
                self._addresses.move_to_end(address)
                seen.expiry[name] = seen.expiry.pop(name)
        for alias in aliases:
            if (names := self._aliases.get(alias)) and name in names:
                self._aliases.move_to_end(alias)
                names[name] = names.pop(name)

    def holds(self, address: str, name: str, until: float) -> bool:
        seen = self._live(address)
        return seen is not None and seen.expiry.get(name, 0.0) >= until

    def names_change_at(self, address: str) -> float:
        seen = self._live(address)
        return seen.next_expiry if seen else math.inf

    def aliases_change_at(self, alias: str) -> float:
        now, names = self.now(), self._aliases.get(alias, {})
        return min((expires for expires in names.values() if expires > now), default=math.inf)

    def names_at(self, address: str) -> tuple[str, ...]:
        """Enough of the live names to stand for all of them, the latest last."""
        seen = self._live(address)
        if seen is None:
            return ()
        if len(seen.expiry) <= _RECENT_NAMES:
            return tuple(seen.expiry)
        latest = next(reversed(seen.expiry))
        return (*(name for name in self._distinct(address, seen) if name != latest), latest)

    def expires(self, address: str) -> float:
        seen = self._live(address)
        return max(seen.expiry.values()) if seen else 0.0

    def addresses(self) -> list[str]:
        return list(self._addresses)

    def sightings(self) -> Iterator[Sighting]:
        for address, seen in self._addresses.items():
            for name, expires in seen.expiry.items():
                yield "address", address, name, expires
        for alias, names in self._aliases.items():
            for name, expires in names.items():
                yield "alias", alias, name, _rounded(expires)
        for cover, (name, expires) in self._cover_names.items():
            yield "cover", cover, name, expires

    def add_alias(self, alias: str, name: str, expires: float) -> None:
        names = self._aliases.setdefault(alias, {})
        self._aliases.move_to_end(alias)
        earlier = names.pop(name, 0.0)
        names[name] = max(earlier, expires)
        if earlier <= self.now():  # the alias inherits this name's route from now on
            self.on_stale()
        if _rounded(expires) > _rounded(earlier):
            self._announce(("alias", alias, name, _rounded(expires)))
        if len(names) > MAX_NAMES_AT_ALIAS:
            del names[next(iter(names))]
        if len(self._aliases) > MAX_ALIASES:
            self._aliases.popitem(last=False)

    def aliased_from(self, alias: str) -> tuple[str, ...]:
        """The names whose CNAME chains lately led through `alias`."""
        names = self._aliases.get(alias)
        if not names:
            return ()
        now = self.now()
        return tuple(name for name, expires in names.items() if expires > now)

    def add_cover_name(self, cover: str, name: str, expires: float) -> None:
        _, earlier = self._cover_names.pop(cover, (name, 0.0))
        self._cover_names[cover] = name, max(earlier, _rounded(expires))
        if expires > earlier:
            self._announce(("cover", cover, name, _rounded(expires)))
        if len(self._cover_names) > MAX_COVER_NAMES:
            del self._cover_names[next(iter(self._cover_names))]
            self.on_stale()

    def is_cover_name(self, name: str) -> bool:
        return name in self._cover_names

    def _announce(self, sighting: Sighting) -> None:
        if self.on_sighting is not None:
            self.on_sighting(sighting)

    def _live(self, address: str) -> _Sightings | None:
        seen = self._addresses.get(address)
        if seen is None or seen.next_expiry > (now := self.now()):
            return seen
        live = {name: expires for name, expires in seen.expiry.items() if expires > now}
        self._count -= len(seen.expiry) - len(live)
        if not live:
            del self._addresses[address]
            self.on_named(address, False)
            return None
        seen.expiry, seen.next_expiry, seen.judged_by = live, min(live.values()), None
        return seen

    def _treatment(self, address: str, name: str) -> object:
        decision = self._snapshot.decide(facts_of_address(address, name))
        return (name,) if decision.needs else decision.certain.action

    def _distinct(self, address: str, seen: _Sightings) -> list[str]:
        if seen.judged_by != self._generation:
            seen.distinct = {self._treatment(address, name): name for name in seen.expiry}
            seen.judged_by = self._generation
        return list(seen.distinct.values())

    def _thin(self, address: str, seen: _Sightings) -> None:
        """Drops the older half of the names, but one of each decision that they lead to."""
        self.on_stale()
        names = list(seen.expiry)[: MAX_NAMES_AT_ADDRESS // 2]
        kept = {self._snapshot.decide(facts_of_address(address, name)): name for name in names}
        for name in set(names) - set(kept.values()):
            del seen.expiry[name]
            self._count -= 1
        seen.judged_by = None


def _rounded(expires: float) -> float:
    """Rounded up, so that few answers extend a sighting and have to be written down."""
    return math.ceil(expires / RENEWAL_STEP) * RENEWAL_STEP
