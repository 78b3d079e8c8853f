"""Tells which device is behind a source address, and what to call it."""

from collections.abc import Callable, Mapping
from ipaddress import ip_address

from turnout.core.addresses import as_address
from turnout.core.conditions import parse_source
from turnout.core.neighbour_table import NeighbourTable
from turnout.core.rules import Network, SourceIn
from turnout.router.local import is_ours

LOCAL = "local"  # the key of this machine

Named = Mapping[str, tuple[str, ...]]


class Devices:
    def __init__(self, table: NeighbourTable, named: Callable[[], Named]) -> None:
        self._table, self._named = table, named
        self._indexed: Named = {}
        self._by_id: dict[str, str] = {}
        self._networks: list[tuple[Network, str]] = []  # the narrowest first

    def key_of(self, address: str) -> str:
        """The device's MAC if it is known, else the address; `LOCAL` for this machine."""
        if not address or is_ours(address):
            return LOCAL
        return self._table.mac_of(address) or address

    def label_of(self, key: str) -> str:
        """The user's name for it, or else its address."""
        if key == LOCAL:
            return "this machine"
        return self.name_of(key) or next(iter(self.addresses_of(key)), key)

    def addresses_of(self, key: str) -> list[str]:
        """IPv4 first, and link-local ones last."""
        found = self._table.addresses_of(key) or filter(None, [as_address(key)])
        return sorted(found, key=lambda each: (":" in each, each.startswith("fe80:"), each))

    def name_of(self, key: str) -> str | None:
        """The entry of `devices` that describes it most closely."""
        self._index()
        addresses = self.addresses_of(key)
        for each in (key, *addresses):
            if each in self._by_id:
                return self._by_id[each]
        for network, name in self._networks:
            if any(ip_address(each) in network for each in addresses):
                return name
        return None

    def _index(self) -> None:
        if (named := self._named()) is self._indexed:
            return
        self._indexed = named
        self._by_id = {each: name for name, ids in reversed([*named.items()]) for each in ids}
        sources = ((parse_source(each), name) for each, name in self._by_id.items() if "/" in each)
        networks = [(each.network, name) for each, name in sources if isinstance(each, SourceIn)]
        self._networks = sorted(networks, key=lambda pair: -pair[0].prefixlen)
