"""Cuts the address space into pieces whose addresses no rule tells apart."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import xor

from turnout.core.classifier import Classifier
from turnout.core.sets import as_prefix
from turnout.ext.radix import RadixTree

Span = tuple[int, int]  # the first address and the one after the last


def spans_where(
    holds: Callable[[bytes], bool], size: int, classifier: Classifier, networks: Iterable[str] = ()
) -> list[Span]:
    """The addresses of `size` bytes for which `holds` is true.

    It may tell addresses apart only as the classifier and `networks` do. Between the networks that
    rules name, it is asked once for each combination of sets, however many networks those have.
    """
    cuts = {0, 1 << 8 * size}
    for packed, length in map(as_prefix, (*classifier.named_networks(), *networks)):
        if len(packed) == size:
            cuts.update(_span(packed, length))
    starts, memberships = _pieces(classifier.set_trees(), size)
    edges: list[int] = []  # where the answer changes
    current = False
    for low, high in pairwise(sorted(cuts)):
        first, end = bisect_right(starts, low) - 1, bisect_left(starts, high)
        answers: dict[int, bool] = {}
        for start, sets in zip(
            (low, *starts[first + 1 : end]), memberships[first:end], strict=True
        ):
            if (answer := answers.get(sets)) is None:
                answer = answers[sets] = holds(start.to_bytes(size))
            if answer != current:
                edges.append(start)
                current = answer
    edges.append(1 << 8 * size)
    return list(zip(edges[::2], edges[1::2], strict=False))


@lru_cache(2)  # both families of the sets in force, which an edit leaves alone
def _pieces(trees: tuple[RadixTree, ...], size: int) -> tuple[list[int], list[int]]:
    """Where each piece starts, and a bit for each tree that holds it."""
    flips = defaultdict(int, {0: 0})
    for number, tree in enumerate(trees):
        for low, high in _widest(tree, size):
            flips[low] ^= 1 << number
            flips[high] ^= 1 << number
    starts = sorted(start for start, bits in flips.items() if bits or not start)
    return starts, list(accumulate(map(flips.__getitem__, starts), xor))


def _widest(tree: RadixTree, size: int) -> Iterator[Span]:
    """Leaves out the networks within others, which a tree lists right after those."""
    end = 0
    for packed, length in map(tree.__getitem__, range(len(tree))):
        if len(packed) == size and (span := _span(packed, length))[0] >= end:
            end = span[1]
            yield span


def _span(packed: bytes, length: int) -> Span:
    low = int.from_bytes(packed)
    return low, low + (1 << 8 * len(packed) - length)
