"""Writes a profile as a wg-quick file for one node.

The ordered rules are flattened into each peer's AllowedIPs by asking the classifier.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network, summarize_address_range
from typing import Final, NamedTuple

from turnout.convert.exporting.capabilities import own_block
from turnout.convert.exporting.model import Export, Objection, is_package
from turnout.core.address_map import Span, spans_where
from turnout.core.addresses import as_address, show_endpoint
from turnout.core.classifier import Classifier
from turnout.core.facts import Facts
from turnout.core.private import is_private_address
from turnout.core.rules import AddressIn, Network, parts_of
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Verdict
from turnout.engines.common import own_prefixes
from turnout.nodes.wireguard import Peer, WireGuard

# Never routed. Cutting only `::1` out of it would take a hundred prefixes, and fill a QR code.
_UNROUTED: Final = ip_network("::/16")
_SIZES: Final = {4: 4, 6: 16}  # by IP version

NETWORKS_PER_LINE: Final = 256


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


def objections(export: Export) -> list[Objection]:
    name, found = _choose_node(export)
    return found if found or name is None else list(_Tunnel(export, name).objections())


def cautions(export: Export) -> list[str]:
    return list(_tunnel(export).cautions())


def render(export: Export) -> str:
    return "\n".join(_tunnel(export).lines()) + "\n"


def endpoints_to_pin(export: Export) -> list[str]:
    """The servers' names whose addresses must be known, to keep them out of their own tunnel."""
    name, found = _choose_node(export)
    return [] if found or name is None else _Tunnel(export, name).looping_names()


def _tunnel(export: Export) -> "_Tunnel":
    name, _ = _choose_node(export)
    assert name is not None  # `objections` came first
    return _Tunnel(export, name)


def _choose_node(export: Export) -> tuple[str | None, list[Objection]]:
    chosen, found = None, []
    carriers = {name: number for name, number in export.carriers().items() if name}
    default = export.target(TUNNEL) if export.mode == "exclusive" else None
    if default == BLOCK:
        reason = f"{export.selected} blocks its traffic, and WireGuard cannot block"
        found.append(Objection(None, reason, "select a WireGuard node"))
    elif default and default != DIRECT:  # it carries the most, so it comes first
        carriers = {default: None} | carriers
    for target, number in carriers.items():
        name, *spares = [each for each in export.below([target]) if each in export.nodes] or [""]
        node = export.nodes.get(name)
        if spares or node is None:
            reason = f"{target} is a group, and WireGuard cannot choose between nodes"
        elif not isinstance(node, WireGuard):
            reason = f"{name} is not a WireGuard node"
        elif node.reserved:
            reason = f"{name} needs reserved bytes, which stock WireGuard cannot send"
        elif chosen not in (None, name):
            reason = f"a WireGuard file holds one node, and that is {chosen}"
        else:
            chosen = name
            continue
        advice = f"select or name one plain WireGuard node, or {own_block(export)}"
        users: list[int | None] = [
            at
            for at, rule in enumerate(export.rules, 1)
            if export.target(rule.action_in(export.mode)) == target
        ]
        found += [Objection(each, reason, advice) for each in users or [number]]
    if not carriers:
        found.append(Objection(None, "nothing takes the tunnel", "add a rule that does"))
    return chosen, found


class _Tunnel:
    def __init__(self, export: Export, name: str) -> None:
        node = export.nodes[name]
        assert isinstance(node, WireGuard)
        self._export, self._name, self._node = export, name, node
        direct = {
            each: DIRECT for each in (TUNNEL, *export.aliases) if export.target(each) == DIRECT
        }
        classifier = Classifier(export.rules, export.mode, export.sets, set(), direct)
        self._classifier = classifier
        self._resolvers = node.dns_servers or self._tunnel_resolvers()
        self._first_rules: dict[str, int] = {}  # by package
        for number, rule in enumerate(export.rules, 1):
            for key in sorted(classifier.owner_keys(rule)):
                if is_package(package := key.partition(":")[2]):
                    self._first_rules.setdefault(package, number)
        # Android has one set of routes, and an app either sees it or does not.
        others = self._routes_of(frozenset(), ())
        self._apps = {
            package: self._routes_of(frozenset({f"app:{package}", f"process:{package}"}), ())
            for package in self._first_rules
        }
        self._includes = not any(others.peers)
        inside = (package for package, routes in self._apps.items() if any(routes.peers))
        model = next(inside, None) if self._includes else None
        self._common = self._apps[model] if model else others
        self._uncarried = others.uncarried.union(*(each.uncarried for each in self._apps.values()))
        owner = frozenset({f"app:{model}", f"process:{model}"} if model else ())
        self._routes = self._routes_of(owner, self._resolvers) if self._resolvers else self._common

    def objections(self) -> Iterator[Objection]:
        way_out = own_block(self._export)
        for package, routes in self._apps.items():
            if any(routes.peers) and routes.peers != self._common.peers:
                reason = (
                    f"{package} would need routes of its own, and WireGuard takes whole apps"
                    " in or leaves them out"
                )
                advice = f"put app rules first, all with one action, or {way_out}"
                yield Objection(self._first_rules[package], reason, advice)
        leaking = {v.rule for v, version in self._uncarried if self._is_refused(v, version)}
        for number in leaking:
            reason = f"it reaches beyond the AllowedIPs of {self._name}, and that would go direct"
            yield Objection(number, reason, f"narrow the rule, or {way_out}")
        if not leaking and not any(self._common.peers):
            yield Objection(None, "nothing takes the tunnel", "add a rule that does")
        for host in self.looping_names():
            reason = f"{host} does not resolve, so it cannot be kept out of its own tunnel"
            yield Objection(None, reason, f"give {self._name} an Endpoint that is an address")

    def cautions(self) -> Iterator[str]:
        for version in sorted({version for _, version in self._uncarried}):
            yield (
                f"{self._name} does not carry all IPv{version} tunnel traffic: Turnout refuses"
                " the rest, but under WireGuard it goes direct"
            )
        if self._resolvers:
            yield f"WireGuard cannot split DNS: every name is asked of {', '.join(self._resolvers)}"
        else:
            yield f"{self._name} names no DNS server, so every name is asked of the system's"

    def looping_names(self) -> list[str]:
        """The apps keep their own packets out of the tunnel; wg-quick does so only for a /0."""
        starts = (str(each.network_address) for peer in self._routes.peers for each in peer)
        if self._export.platform not in ("linux", "macos") or all(map(is_private_address, starts)):
            return []
        return [peer.host for peer in self._node.peers if peer.host and not as_address(peer.host)]

    def lines(self) -> Iterator[str]:
        node = self._node
        listed = [
            name for name, routes in self._apps.items() if any(routes.peers) == self._includes
        ]
        yield "[Interface]"
        yield from _settings(
            PrivateKey=node.private_key,
            Address=", ".join(own_prefixes(node)),
            DNS=", ".join(self._resolvers),
            MTU=node.mtu,
            ListenPort=node.listen_port,
            IncludedApplications=self._includes and ", ".join(listed),
            ExcludedApplications=not self._includes and ", ".join(listed),
        )
        for peer, networks in zip(node.peers, self._routes.peers, strict=True):
            if networks:
                yield from _peer_lines(peer, networks)

    def _routes_of(self, owner: frozenset[str], resolvers: tuple[str, ...]) -> Flattened:
        return flatten(self._classifier, self._node, resolvers, owner)

    def _tunnel_resolvers(self) -> tuple[str, ...]:
        """None on Linux, where a DNS line makes wg-quick fail unless resolvconf is installed."""
        export = self._export
        if export.platform == "linux" or export.mode == "inclusive":
            return ()
        return tuple(s.host for s in export.dns.tunnel if s.scheme == "udp" and s.port == 53)

    def _is_refused(self, verdict: Verdict, version: int) -> bool:
        """A node's lack of a whole family is only a caution, unless a rule names that family."""
        if verdict.rule is None:
            return False
        parts = parts_of(self._export.rules[verdict.rule - 1].condition)
        return self._node.carries(version) or any(isinstance(part, AddressIn) for part in parts)


def _peer_lines(peer: Peer, networks: tuple[Network, ...]) -> Iterator[str]:
    yield from ("", "[Peer]")
    yield from _settings(
        PublicKey=peer.public_key,
        PresharedKey=peer.preshared_key,
        Endpoint=peer.host and show_endpoint(peer.host, peer.port),
        PersistentKeepalive=peer.keepalive,
    )
    for start in range(0, len(networks), NETWORKS_PER_LINE):
        yield "AllowedIPs = " + ", ".join(map(str, networks[start : start + NETWORKS_PER_LINE]))


def _settings(**values: object) -> Iterator[str]:
    return (f"{key} = {value}" for key, value in values.items() if value)
