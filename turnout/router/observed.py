"""Which names DNS answers have shown at which addresses."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator

from turnout.core.protocols import Answer
from turnout.router.name_table import NameTable, Quota
from turnout.router.shares import Shortages
from turnout.router.snapshot import Snapshot, facts_of_address, facts_of_name
from turnout.storage.learned import Sighting

GRACE = 3600  # programs keep an address long after its TTL
RENEWAL_STEP = 300
ALIAS_GRACE = 60
COVER_GRACE = 86_400  # a forgotten cover name would be taken for the real one
MAX_TTL = 86_400
# Each table has a limit for what may be forgotten, and one for what must stay until it expires.
MAX_SIGHTINGS, MAX_GUARDED_SIGHTINGS = 100_000, 400_000
MAX_ALIASES, MAX_GUARDED_ALIASES = 40_000, 200_000
MAX_SPARE_COVER_NAMES, MAX_COVER_NAMES = 1000, 10_000
MAX_NAMES_AT_ADDRESS = 2048
MAX_NAMES_AT_ALIAS = 16
_RECENT_NAMES = 8


def wall_clock() -> float:
    return time.time()


class ObservedNames:
    def __init__(self, snapshot: Snapshot, on_stale: Callable[[], None] = lambda: None) -> None:
        """`on_stale` is called when an answer seen before could take another route, or be new."""
        self._on_stale = on_stale
        self.now: Callable[[], float] = wall_clock  # a replay puts its capture's clock here
        self._classifier = snapshot.lasting.classifier
        self.shortages = Shortages()
        self._addresses = NameTable(
            self._at_address,
            MAX_SIGHTINGS,
            MAX_NAMES_AT_ADDRESS,
            self._quota("learned addresses", MAX_GUARDED_SIGHTINGS, GRACE),
            self._tell_named,
        )
        self._aliases = NameTable(
            self._at_alias,
            MAX_ALIASES,
            MAX_NAMES_AT_ALIAS,
            self._quota("learned aliases", MAX_GUARDED_ALIASES, ALIAS_GRACE),
        )
        self._covers = NameTable(
            lambda *_: None,
            MAX_SPARE_COVER_NAMES,
            1,
            self._quota("learned ECH cover names", MAX_COVER_NAMES, COVER_GRACE),
        )
        self.recalled = False  # what earlier daemons learned has been added
        self.on_sighting: Callable[[Sighting], None] | None = None
        self._named_watchers: list[Callable[[str, bool], None]] = []

    def watch_named(self, watcher: Callable[[str, bool], None]) -> None:
        """`watcher` is called when an address gains its first name, or loses its last."""
        self._named_watchers.append(watcher)

    def note_stand_in(self, address: str) -> None:
        """Tells the watchers that the address stands for a name, which is kept elsewhere."""
        self._tell_named(address, True)

    def _tell_named(self, address: str, is_named: bool) -> None:
        for watcher in self._named_watchers:
            watcher(address, is_named)

    def use(self, snapshot: Snapshot) -> None:
        if snapshot.lasting.classifier is not self._classifier:
            self._classifier = snapshot.lasting.classifier
            self._addresses.rules_changed()
            self._aliases.rules_changed()

    def check_room(self, answer: Answer, name: str) -> None:
        """Raises `Refused` if filing the answer under `name` is beyond its asker's share."""
        if asker := answer.asker:
            now = self.now()
            self._addresses.check_room(answer.addresses, name, asker, now)
            if answer.aliases:
                self._aliases.check_room(answer.aliases, name, asker, now)
            if answer.cover_names:
                self._covers.check_room(answer.cover_names, name, asker, now)

    def add(self, address: str, name: str, expires: float, asker: str = "") -> list[str]:
        """Notes a sighting, and returns the addresses that were forgotten to make room."""
        expires = _rounded(expires)
        if self._addresses.add(address, name, expires, asker) >= expires:
            return []
        self._announce(("address", address, name, expires))
        return self._make_room(self._addresses)

    def repeat(self, name: str, addresses: tuple[str, ...], aliases: tuple[str, ...]) -> None:
        """All that adding a known answer again would do: it becomes the latest."""
        for address in addresses:
            self._addresses.touch(address, name)
        for alias in aliases:
            self._aliases.touch(alias, name)

    def holds(self, address: str, name: str, until: float) -> bool:
        seen = self._addresses.live(address, self.now())
        return seen is not None and seen.expiry.get(name, 0.0) >= until

    def names_change_at(self, address: str) -> float:
        seen = self._addresses.live(address, self.now())
        return seen.next_expiry if seen else math.inf

    def aliases_change_at(self, alias: str) -> float:
        seen = self._aliases.live(alias, self.now())
        return min(seen.expiry.values()) if seen else math.inf

    def names_at(self, address: str) -> tuple[str, ...]:
        """Enough of the live names to stand for all of them, the latest last."""
        if address not in self._addresses:
            return ()
        seen = self._addresses.live(address, self.now())
        if seen is None:
            return ()
        if len(seen.expiry) <= _RECENT_NAMES:
            return tuple(seen.expiry)
        latest = next(reversed(seen.expiry))
        return (*(name for name in seen.representatives.values() if name != latest), latest)

    def deciding_names(self, address: str, now: float) -> Iterable[tuple[str, float]]:
        """Enough of the live names to stand for all of them, with when each expires."""
        return self._addresses.deciding(address, now)

    def addresses(self) -> list[str]:
        return list(self._addresses)

    def unnamed(self, addresses: Iterable[str]) -> Iterator[str]:
        """Those of the addresses at which no name is known."""
        return self._addresses.missing(addresses)

    def sightings(self) -> Iterator[Sighting]:
        for address, name, expires in self._addresses.entries():
            yield "address", address, name, expires
        for alias, name, expires in self._aliases.entries():
            yield "alias", alias, name, _rounded(expires)
        for cover, name, expires in self._covers.entries():
            yield "cover", cover, name, expires

    def add_alias(self, alias: str, name: str, expires: float, asker: str = "") -> None:
        now = self.now()
        before = self._aliases.live(alias, now)
        treatments = len(before.representatives) if before else 0
        earlier = self._aliases.add(alias, name, expires, asker)
        after = self._aliases.live(alias, now)
        if after and len(after.representatives) > treatments:  # the alias inherits another route
            self._on_stale()
        if _rounded(expires) > _rounded(earlier):
            self._announce(("alias", alias, name, _rounded(expires)))
        self._make_room(self._aliases)

    def aliased_from(self, alias: str) -> tuple[str, ...]:
        """The names whose CNAME chains lately led through `alias`."""
        seen = self._aliases.live(alias, self.now())
        return tuple(seen.expiry) if seen else ()

    def add_cover_name(self, cover: str, name: str, expires: float, asker: str = "") -> None:
        expires = _rounded(expires)
        seen = self._covers.live(cover, self.now())
        if seen is None or expires > seen.expiry[seen.representatives[None]]:
            self._covers.add(cover, name, expires, asker)
            self._announce(("cover", cover, name, expires))
            self._make_room(self._covers)

    def is_cover_name(self, name: str) -> bool:
        return name in self._covers

    def _quota(self, what: str, limit: int, grace: float) -> Quota:
        # An entry lasts for its TTL, which is short in a flood of names, rounded up, and the grace.
        return Quota(what, limit, self.shortages, 2 * RENEWAL_STEP + grace)

    def _make_room(self, table: NameTable) -> list[str]:
        if forgotten := table.make_room():
            self._on_stale()
        return forgotten

    def _announce(self, sighting: Sighting) -> None:
        if self.on_sighting is not None:
            self.on_sighting(sighting)

    def _at_address(self, address: str, name: str) -> Hashable:
        return self._classifier.treatment(facts_of_address(address, name))

    def _at_alias(self, _alias: str, name: str) -> Hashable:
        return self._classifier.treatment(facts_of_name(name))


def _rounded(expires: float) -> float:
    """Rounded up, so that few answers extend a sighting and have to be written down."""
    return math.ceil(expires / RENEWAL_STEP) * RENEWAL_STEP
