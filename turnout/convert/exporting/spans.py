"""Sets of numbers as sorted, inclusive ranges. IPv6 addresses are numbered after IPv4's."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, summarize_address_range
from typing import Final

from turnout.core.rules import Network
from turnout.core.sets import Prefix, as_prefix

Spans = tuple[tuple[int, int], ...]

_IPV6_START = 2**33  # the gap keeps a range from joining the two families
IPV4: Final[Spans] = ((0, 2**32 - 1),)
IPV6: Final[Spans] = ((_IPV6_START, _IPV6_START + 2**128 - 1),)


def merged(spans: Iterable[tuple[int, int]]) -> Spans:
    result: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def common(left: Spans, right: Spans) -> Spans:
    result, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        low, high = max(left[i][0], right[j][0]), min(left[i][1], right[j][1])
        if low <= high:
            result.append((low, high))
        i, j = (i + 1, j) if left[i][1] < right[j][1] else (i, j + 1)
    return tuple(result)


def without(whole: Spans, taken: Spans) -> Spans:
    lows = (0, *(high + 1 for _, high in taken))
    highs = (*(low - 1 for low, _ in taken), IPV6[0][1])
    return common(whole, tuple((a, b) for a, b in zip(lows, highs, strict=True) if a <= b))


def spans_of(networks: Iterable[str | Network | Prefix]) -> Spans:
    spans = []
    for packed, length in map(as_prefix, networks):
        size = 1 << 8 * len(packed) - length
        low = (int.from_bytes(packed) & -size) + (_IPV6_START if len(packed) == 16 else 0)
        spans.append((low, low + size - 1))
    return merged(spans)


def networks_of(spans: Spans) -> list[str]:
    found: list[str] = []
    for low, high in spans:
        if low < _IPV6_START:
            found += map(str, summarize_address_range(IPv4Address(low), IPv4Address(high)))
        else:
            first, last = IPv6Address(low - _IPV6_START), IPv6Address(high - _IPV6_START)
            found += map(str, summarize_address_range(first, last))
    return found
