"""Keeps the observed names on disk while the machine's traffic is routed by them."""

from pathlib import Path

from turnout.config.learned import LearnedStore
from turnout.core.addresses import as_address
from turnout.router.observed import ObservedNames


class Memory:
    def __init__(self, state: Path, observed: ObservedNames) -> None:
        self._store, self._observed = LearnedStore(state), observed
        for address, name, expires in self._store.read():
            if as_address(address) == address:
                observed.add(address, name, expires)
        self._store.rewrite(observed.sightings())
        observed.on_sighting = lambda *sighting: self._store.append([sighting])

    def tidy(self) -> None:
        if self._store.needs_rewrite:
            self._store.rewrite(self._observed.sightings())

    def close(self) -> None:
        self._observed.on_sighting = None
        self._store.close()
