"""Looks for cost that grows faster than the input, which short inputs cannot show.

`python -m fuzz.stretch [TARGET ...]` repeats one piece of each seed until the seed is long.
"""

import contextlib
import importlib
import logging
import sys
from random import Random

from fuzz.slowness import Slow, cpu_limit, place_of

TEXT_TARGETS = ("rules", "lists", "links", "http", "imports", "api")
LENGTHS = (30_000, 30_000, 300_000)  # the first is within the limit of a link
SECONDS = 2
TRIES = 2000

_PIECES = [bytes([byte]) for byte in b" \t\r\n\"'#$%&(*,-./0:;<=?@[\\^a{|"]
_PIECES += [b"\n ", b"a.", b"://", "\xe9".encode()]


def stretch(name: str) -> dict[str, str]:
    """Each place that was slow, and what led there."""
    target, random, slow = importlib.import_module(f"fuzz.targets.{name}"), Random(0), {}
    seeds = target.seeds()
    for _ in range(TRIES):
        seed = random.choice(seeds)
        at = random.randint(1, len(seed))
        piece = random.choice(
            (random.choice(_PIECES), seed[max(1, at - random.randint(1, 8)) : at])
        )
        try:
            # Only time counts here: a long link, once escaped, is too long to be read back.
            with cpu_limit(SECONDS), contextlib.suppress(ValueError):
                target.run(
                    seed[:at] + piece * (random.choice(LENGTHS) // (len(piece) or 1)) + seed[at:]
                )
        except Slow as error:
            slow.setdefault(place_of(error), f"{piece!r} after {seed[:at]!r}")
    return slow


def main() -> int:
    logging.disable()
    status = 0
    for name in sys.argv[1:] or TEXT_TARGETS:
        for place, cause in stretch(name).items():
            print(f"{name}: slow in {place}: {cause}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
