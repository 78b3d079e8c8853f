"""Who goes where. Every address is in the lab."""

import zlib
from typing import NamedTuple

from tests.lab.plan import DIRECT_RESOLVER, HOST, NODES, ROUTER, TUNNEL_RESOLVER, Pair

ROUTES = ("direct", "xray", "wireguard")
CELL_PORT, SNIFFED_PORT, ARRIVAL_PORT, RESOLVER_PORT = 4100, 4101, 4102, 5300
RESOLVERS = (DIRECT_RESOLVER, TUNNEL_RESOLVER)
POOL_SIZE = 30
APPS = {"direct": "soak-direct", "wireguard": "soak-tunnelled"}
OTHER_APP = "soak-other"  # which no rule names


def site(number):
    return Pair(f"198.51.100.{number}", f"2001:db8:c::{number}")


def _sites(first):
    return {route: site(first + index) for index, route in enumerate(ROUTES)}


LISTED = _sites(10)  # routed by an address rule
NAMED = _sites(20)  # by a name that DNS showed
SNIFFED = _sites(30)  # by a name in the first bytes
BY_PORT = _sites(50)  # by a rule that no kernel table can hold, so the daemon sees each flow
UNLISTED = site(40)  # by no rule, so it takes the tunnel
POISON = site(41)  # only ever in forged answers
BY_TUNNELLED_APP = site(60)  # direct, but for one app and what it starts
BY_DIRECT_APP = {"xray": site(61), "wireguard": site(62)}  # by that node, but for one app
CDN_NUMBERS = range(200, 250)  # of IPv4 addresses, which run out; IPv6 ones are never used twice
CDN_V6 = "2001:db8:c::cd:"
POOLS = {
    route: [site(100 + POOL_SIZE * index + each) for each in range(POOL_SIZE)]
    for index, route in enumerate(ROUTES)
}


def zone(route):
    return f"via-{route}.example"


def route_of_name(name):
    return next((route for route in ROUTES if name.endswith(zone(route))), "xray")


def addresses_of(name):
    """A function of the name, so that the asker can check an answer as it would a checksum."""
    route = route_of_name(name)
    if name.startswith("www."):
        return NAMED[route]
    if name.startswith("cdn."):
        number = int(name.split(".")[1])
        return Pair(site(CDN_NUMBERS[number % len(CDN_NUMBERS)]).v4, f"{CDN_V6}{number:x}")
    return POOLS[route][zlib.crc32(name.encode()) % POOL_SIZE]


class Uplink(NamedTuple):
    link: str
    far_link: str
    host: Pair
    router: Pair


UPLINKS = (
    Uplink("eth0", "isp0", HOST, ROUTER),
    Uplink(
        "eth0", "isp0", Pair("192.0.2.101", "2001:db8:a::101"), Pair("192.0.2.2", "2001:db8:a::2")
    ),
    Uplink("wlan0", "isp1", Pair("10.5.0.2", "2001:db8:d::2"), Pair("10.5.0.1", "2001:db8:d::1")),
)
# For each link, the addresses that the machine may be given there.
LEASES = {
    "eth0": (HOST, UPLINKS[1].host, Pair("192.0.2.102", "2001:db8:a::102")),
    "wlan0": (UPLINKS[2].host, Pair("10.5.0.3", "2001:db8:d::3")),
}
_SOURCES = {address: "direct" for pairs in LEASES.values() for pair in pairs for address in pair}
_SOURCES |= {address: kind for kind, pair in NODES.items() for address in pair}


def route_from(source):
    """The route of a flow that a site saw coming from `source`."""
    return _SOURCES.get(source, source)


def configuration(lab, kill_switch, offload, with_apps):
    rules = [f"{address} -> {route}" for route in ROUTES for address in LISTED[route]]
    rules += [
        f"{address} port:{CELL_PORT} -> {route}" for route in ROUTES for address in BY_PORT[route]
    ]
    rules += [f"{zone(route)} -> {route}" for route in ROUTES]
    if with_apps:
        # Last, and for a few sites, so that other addresses still enter the bypass tables.
        rules += [f"app:{APPS['wireguard']} {address} -> wireguard" for address in BY_TUNNELLED_APP]
        rules += [f"{address} -> direct" for address in BY_TUNNELLED_APP]
        for route, pair in BY_DIRECT_APP.items():
            rules += [f"app:{APPS['direct']} {address} -> direct" for address in pair]
            rules += [f"{address} -> {route}" for address in pair]
    sniffed = [SNIFFED_PORT, ARRIVAL_PORT]
    return {
        "kill_switch": kill_switch,
        "gateway": {"enabled": True, "lan": ["lan0"], "offload": offload, "sniff": sniffed},
        "nodes": {"xray": lab.xray.link, "wireguard": lab.wireguard.link},
        "dns": {"direct": [DIRECT_RESOLVER], "tunnel": [f"{TUNNEL_RESOLVER}:{RESOLVER_PORT}"]},
        "split_tunnel": {"mode": "exclusive", "rules": rules},
    }
