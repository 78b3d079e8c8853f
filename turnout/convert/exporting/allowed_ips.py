"""Flattens ordered rules into the networks of each WireGuard peer, by asking the classifier."""

from collections.abc import Iterable, Iterator
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network, summarize_address_range
from typing import Final, NamedTuple

from turnout.core.address_map import Span, spans_where
from turnout.core.addresses import as_address
from turnout.core.classifier import Classifier
from turnout.core.facts import Facts
from turnout.core.rules import Network
from turnout.core.verdict import DIRECT, Verdict
from turnout.nodes.wireguard import WireGuard

# Never routed. Cutting only `::1` out of it would take a hundred prefixes, and fill a QR code.
_UNROUTED: Final = ip_network("::/16")
_SIZES: Final = {4: 4, 6: 16}  # by IP version


class Flattened(NamedTuple):
    peers: tuple[tuple[Network, ...], ...]  # in the node's order
    # The tunnel verdicts, with the IP version, of addresses that no peer takes.
    uncarried: frozenset[tuple[Verdict, int]]


def flatten(
    classifier: Classifier, node: WireGuard, resolvers: Iterable[str], owner: frozenset[str]
) -> Flattened:
    """Private `resolvers` take the tunnel too unless a rule says otherwise. Endpoints never do."""
    flattener = _Flattener(classifier, node, resolvers, owner)
    peers = tuple(tuple(flattener.networks(index)) for index in range(len(node.peers)))
    return Flattened(peers, frozenset(flattener.uncarried))


class _Flattener:
    def __init__(
        self,
        classifier: Classifier,
        node: WireGuard,
        resolvers: Iterable[str],
        owner: frozenset[str],
    ) -> None:
        self._classifier, self._owner = classifier, owner
        self._resolvers = set(map(ip_address, resolvers))
        self._endpoints = {ip_address(peer.host) for peer in node.peers if as_address(peer.host)}
        self._peers = {
            network: index
            for index, peer in enumerate(node.peers)
            for network in peer.allowed
            if node.has_address(network.version)
        }
        self._lengths = sorted({(n.version, n.prefixlen) for n in self._peers}, reverse=True)
        singles = map(ip_network, self._resolvers | self._endpoints)
        self._cuts = list(map(str, (*self._peers, *singles, _UNROUTED)))
        self.uncarried: set[tuple[Verdict, int]] = set()

    def networks(self, peer: int) -> Iterator[Network]:
        for size in _SIZES.values():
            for span in spans_where(partial(self._takes, peer), size, self._classifier, self._cuts):
                yield from _prefixes(span, size)

    def _takes(self, peer: int, packed: bytes) -> bool:
        address = ip_address(packed)
        if address in self._endpoints or address in _UNROUTED:
            return False
        verdict = self._classifier.decide(Facts(address=str(address), owner=self._owner)).safest
        if verdict.action == DIRECT:
            is_resolver = verdict.rule is None and address in self._resolvers
            return is_resolver and self._peer_of(address) == peer
        if (found := self._peer_of(address)) is None:
            self.uncarried.add((verdict, address.version))
        return found == peer

    def _peer_of(self, address: IPv4Address | IPv6Address) -> int | None:
        """The longest prefix wins, as in WireGuard."""
        lengths = (length for version, length in self._lengths if version == address.version)
        around = (ip_network((address, length), strict=False) for length in lengths)
        return next((self._peers[each] for each in around if each in self._peers), None)


def _prefixes(span: Span, size: int) -> Iterator[Network]:
    first, last = (ip_address(end.to_bytes(size)) for end in (span[0], span[1] - 1))
    return summarize_address_range(first, last)
