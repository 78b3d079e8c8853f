"""Turns sources into sets by the cheapest way: memory, the cache, compiling here, or a child."""

from collections.abc import Callable, Iterable
from pathlib import Path

from turnout.lists import cache
from turnout.lists.child import compile_apart
from turnout.lists.model import ListError, Loaded
from turnout.lists.source import (
    TINY_FILE_BYTES,
    Identity,
    Source,
    bytes_to_compile,
    compile_source,
    identify,
)

MAX_BYTES_IN_PROCESS = 32 << 10  # more would hold up the event loop, and starting a child pays

Results = dict[Source, Loaded | ListError]


class SetLoader:
    """Holds on to the sets of its last load, so that an edit reuses the very same objects.

    `folder` gives the cache's folder, and is called only when a source is worth caching.
    """

    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder
        self._held: dict[tuple[Source, Identity], Loaded] = {}

    def load(self, sources: Iterable[Source]) -> Results:
        results: Results = {}
        identities: dict[Source, Identity] = {}
        for source in sources:
            try:
                identity = identities[source] = identify(source)
                if loaded := self._held.get((source, identity)):
                    results[source] = loaded
                elif identity.size <= TINY_FILE_BYTES:
                    results[source] = compile_source(source)
            except ListError as error:
                results[source] = error
        if rest := {source: known for source, known in identities.items() if source not in results}:
            results |= _through_cache(rest, self._folder())
        self._held = {
            (source, identities[source]): result
            for source, result in results.items()
            if isinstance(result, Loaded)
        }
        return results


def _through_cache(wanted: dict[Source, Identity], folder: Path) -> Results:
    results: Results = {}
    misses, work = {}, 0
    for source, identity in wanted.items():
        if loaded := cache.fetch(folder, source, identity):
            results[source] = loaded
            continue
        try:
            work += bytes_to_compile(source, identity)
            misses[source] = identity
        except ListError as error:
            results[source] = error
    if work > MAX_BYTES_IN_PROCESS:
        results |= compile_apart(misses, folder)
    for source in misses.keys() - results.keys():
        try:
            results[source] = loaded = compile_source(source)
            cache.store(folder, source, misses[source], cache.encode(loaded, misses[source]))
        except ListError as error:
            results[source] = error
    cache.prune(folder)
    return results
