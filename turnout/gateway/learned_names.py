"""Keeps the observed names on disk while the machine's traffic is routed by them."""

import time
from pathlib import Path

from turnout.core.addresses import as_address
from turnout.router.observed import COVER_GRACE, MAX_TTL, ObservedNames
from turnout.storage.learned import LearnedStore, Sighting


def recall(state: Path, observed: ObservedNames) -> None:
    """Reads back what earlier daemons learned, once. No flow may be judged before it."""
    if observed.recalled:
        return
    observed.recalled = True
    # A wrong clock can have written any date, and the kernel refuses too long a timeout.
    latest = time.time() + MAX_TTL + COVER_GRACE
    for kind, found, name, expires in LearnedStore(state).read():
        if kind == "alias":
            observed.add_alias(found, name, min(expires, latest))
        elif kind == "cover":
            observed.add_cover_name(found, name, min(expires, latest))
        elif as_address(found) == found:
            observed.add(found, name, min(expires, latest))


class LearnedNames:
    def __init__(self, state: Path, observed: ObservedNames) -> None:
        self._store, self._observed = LearnedStore(state), observed
        recall(state, observed)
        self._store.rewrite(observed.sightings())
        observed.on_sighting = self._note

    def tidy(self) -> None:
        if self._store.is_failing:
            self._store.rewrite(self._observed.sightings())

    def close(self) -> None:
        self._observed.on_sighting = None
        self._store.close()

    def _note(self, sighting: Sighting) -> None:
        self._store.append([sighting])
        if self._store.is_bloated:
            self._store.rewrite(self._observed.sightings())
