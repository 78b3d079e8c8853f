"""Finds the longest prefix that holds an address, for the gateway's work off the hot path.

pytricia is not installed on Windows, so nothing that runs there may import this module.
"""

from collections.abc import Iterable
from typing import Generic, TypeVar

from pytricia import PyTricia

Value = TypeVar("Value")


class PrefixTable(Generic[Value]):
    def __init__(self, entries: Iterable[tuple[str, Value]]) -> None:
        """Of two entries for one network, the first counts."""
        # One tree compares bits alone, and would find an IPv6 address in an IPv4 network.
        self._ipv4, self._ipv6 = PyTricia(32), PyTricia(128)
        for network, value in reversed(list(entries)):
            (self._ipv6 if ":" in network else self._ipv4)[network] = value

    def get(self, address: str) -> Value | None:
        value: Value | None = (self._ipv6 if ":" in address else self._ipv4).get(address)
        return value
