"""Finds the longest prefix that holds an address, for the gateway's work off the hot path."""

from collections.abc import Iterable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class PrefixTable(Generic[Value]):
    def __init__(self, entries: Iterable[tuple[str, Value]]) -> None:
        """Of two entries for one network, the first counts."""
        from pytricia import PyTricia  # Windows has no gateway, and does not install it

        # One tree compares bits alone, and would find an IPv6 address in an IPv4 network.
        self._ipv4, self._ipv6 = PyTricia(32), PyTricia(128)
        for network, value in reversed(list(entries)):
            (self._ipv6 if ":" in network else self._ipv4)[network] = value

    def get(self, address: str) -> Value | None:
        value: Value | None = (self._ipv6 if ":" in address else self._ipv4).get(address)
        return value
