"""The scenarios that race contenders under one load. Each returns its targets."""

from dataclasses import replace

from bench.arena import APP, FAR, OTHER_APP, Arena, Load
from bench.configs import Setup
from bench.contenders import Contender
from bench.network import FAR_SITE, SITE, SITE_NAME, TLS_PORT
from bench.results import (
    ANSWERS,
    CPU_EACH,
    CPU_PER_GB,
    CPU_SHARE,
    GBIT,
    PACKETS,
    RATE,
    Result,
    Target,
)
from bench.rules import Rule, grouped, some_rules

TURNOUT, SING_BOX, XRAY, BARE = map(Contender, ("turnout", "sing-box", "xray", "bare"))
PROXIES = (TURNOUT, SING_BOX, XRAY, BARE)
SING_BOX_TUN = Contender("sing-box", "tun")
GATEWAYS = (
    TURNOUT,
    Contender("sing-box", "redirect"),
    SING_BOX_TUN,
    Contender("xray", "redirect"),
    BARE,
)

CONTROL_RULE = Rule("tunnel", networks=[f"{FAR_SITE}/32"])
SITE_RULE = Rule("direct", networks=[f"{SITE}/32"])
PLAIN = Setup([CONTROL_RULE])
BY_NAME = Setup([Rule("direct", names=[("suffix", SITE_NAME)])], "tunnel", gateway=True, sniff=True)
CONNECTIONS = Load("connections", "rate")
STREAM = Load("1 stream", "bulk", ("--parallel", 1))
IN_KERNEL = [replace(load, route="kernel") for load in (CONNECTIONS, STREAM)]

NAMED = Load("connections", "rate", ("--name", SITE_NAME, "--names", 100))
PEERS = ("sing-box", "xray")


def _to_peers(result: Result, what: str, load: str, metric: str, bound: float) -> Target:
    return Target(f"{what}, to the best peer's", result.ratio(load, metric, *PEERS), "≥", bound)


def _by_node(load: Load) -> Load:
    """VLESS passes on no client's close, so the site must close, or sockets pile up."""
    return replace(load, options=(*load.options, "--closer", "server"), route="node")


def socks_names(arena: Arena, result: Result) -> list[Target]:
    """SOCKS5 by name, direct"""
    arena.race(result, PLAIN, PROXIES, [NAMED])
    return [_to_peers(result, "rate", NAMED.title, RATE, 1.3)]


def connect_names(arena: Arena, result: Result) -> list[Target]:
    """HTTP CONNECT by name, direct"""
    arena.race(result, replace(PLAIN, http=True), PROXIES, [NAMED])
    return [_to_peers(result, "rate", NAMED.title, RATE, 1.3)]


def vless(arena: Arena, result: Result) -> list[Target]:
    """SOCKS5 by name, through a VLESS node"""
    stream = replace(STREAM, options=(*STREAM.options, "--name", SITE_NAME))
    loads = [_by_node(NAMED), _by_node(stream)]
    arena.race(result, Setup([], "tunnel", vless=True), (TURNOUT, XRAY, SING_BOX), loads)
    return [
        _to_peers(result, "rate", NAMED.title, RATE, 0.8),
        _to_peers(result, "throughput", STREAM.title, GBIT, 0.9),
    ]


def gateway_vless(arena: Arena, result: Result) -> list[Target]:
    """Gateway, through a VLESS node"""
    rules = [Rule("direct", names=[("suffix", "direct.example")])]
    setup = Setup(rules, "tunnel", gateway=True, vless=True, looked_up=SITE_NAME)
    loads = [_by_node(CONNECTIONS), _by_node(STREAM)]
    arena.race(result, setup, GATEWAYS[:-1], loads)
    datagrams = Load("UDP", "udp", ("--parallel", 16, "--size", 1350), route="node")
    arena.race(result, setup, (TURNOUT, SING_BOX_TUN), [datagrams])
    return [
        _to_peers(result, "rate", CONNECTIONS.title, RATE, 0.9),
        _to_peers(result, "throughput", STREAM.title, GBIT, 0.9),
        _to_peers(result, "1,350-byte datagrams", datagrams.title, PACKETS, 0.9),
    ]


def socks_rate(arena: Arena, result: Result) -> list[Target]:
    """SOCKS5 by address, direct"""
    arena.race(result, PLAIN, PROXIES, [CONNECTIONS])
    rate, cpu = (result.ratio("connections", m, "sing-box", "xray") for m in (RATE, CPU_EACH))
    return [
        Target("rate, to the best peer's", rate, "≥", 1.4),
        Target("CPU per connection, to the best peer's", cpu, "≤", 0.6),
    ]


def socks_rules(arena: Arena, result: Result) -> list[Target]:
    """SOCKS5, new connections, 10,000 rules"""
    rules = arena.options.rules
    if rules is None:
        rules = some_rules(10_000)
    else:
        result.title = f"SOCKS5, new connections, your {len(rules):,} rules"
    setup = Setup([*rules, CONTROL_RULE], resolve=True)
    unloaded = Contender("turnout", "no rules", PLAIN)
    loads = [Load("by address", "rate"), replace(NAMED, title="by name")]
    # Given the rules one by one, Xray takes too long to start.
    few = replace(setup, rules=grouped(setup.rules))
    peers = [SING_BOX, *(Contender(program, "grouped", few) for program in ("sing-box", "xray"))]
    arena.race(result, setup, [TURNOUT, unloaded, *peers], loads)
    return [
        Target(f"rate {load.title}, to {whose}", result.ratio(load.title, RATE, *them), "≥", bound)
        for load in loads
        for them, whose, bound in (
            (["sing-box"], "sing-box's", 2.5),
            (map(str, peers[1:]), "the best peer's with the rules grouped", 1.3),
            ([str(unloaded)], "ours with no rules", 0.95),
        )
    ]


def socks_bulk(arena: Arena, result: Result) -> list[Target]:
    """SOCKS5, bulk"""
    loads = [STREAM, Load("8 streams", "bulk", ("--parallel", 8))]
    arena.race(result, PLAIN, PROXIES, loads)
    return [
        Target(f"{title}: {what}, to sing-box's", result.ratio(title, metric, "sing-box"), sign, 1)
        for title in (load.title for load in loads)
        for what, metric, sign in (("throughput", GBIT, "≥"), ("CPU per GB", CPU_PER_GB, "≤"))
    ]


def gateway_bypass(arena: Arena, result: Result) -> list[Target]:
    """Gateway, bypass table"""
    tracked = Contender("bare", "conntrack")
    setup = Setup([SITE_RULE], "tunnel", gateway=True)
    arena.race(result, setup, (*GATEWAYS, tracked), IN_KERNEL)
    rate = result.ratio("connections", RATE, str(tracked))
    throughput = result.ratio("1 stream", GBIT, str(tracked))
    return [
        Target("rate, to a link's with conntrack alone", rate, "≥", 0.9),
        Target("throughput, to that link's", throughput, "≥", 0.9),
        Target("daemon CPU, connections", result.figure("connections", CPU_SHARE), "≤", 1, "%"),
        _no_cpu_per_byte(result),
    ]


def gateway_app(arena: Arena, result: Result) -> list[Target]:
    """Gateway, direct by an app rule"""
    setup = Setup([Rule("direct", app=APP)], "tunnel", gateway=True)
    arena.race(result, setup, GATEWAYS, IN_KERNEL, replace(FAR, site=SITE, app=OTHER_APP))
    return [
        Target("rate, to sing-box's", result.ratio("connections", RATE, "sing-box"), "≥", 3),
        _no_cpu_per_byte(result),
    ]


def _no_cpu_per_byte(result: Result) -> Target:
    """Not quite zero, since timers still run and the stream's first packet is judged."""
    return Target("daemon CPU per GB", result.figure("1 stream", CPU_PER_GB), "≤", 0.01, " s")


def _with_hello(load: Load, name: str) -> Load:
    options = (*load.options, "--first", "tls", "--name", name)
    return replace(load, options=options, site=SITE, port=TLS_PORT)


def gateway_hello(arena: Arena, result: Result) -> list[Target]:
    """Gateway, direct with the hello checked"""
    setup = replace(BY_NAME, looked_up=SITE_NAME)
    loads = [_with_hello(load, SITE_NAME) for load in IN_KERNEL]
    arena.race(result, setup, GATEWAYS, loads, _with_hello(FAR, "far.site.example"))
    rate = result.ratio("connections", RATE, "sing-box")
    return [Target("rate, to sing-box's", rate, "≥", 2), _no_cpu_per_byte(result)]


def gateway_sniff(arena: Arena, result: Result) -> list[Target]:
    """Gateway, relayed after sniffing"""
    loads = [_with_hello(load, SITE_NAME) for load in (CONNECTIONS, STREAM)]
    arena.race(result, BY_NAME, GATEWAYS, loads, _with_hello(FAR, "far.site.example"))
    return [
        Target("rate, to sing-box's", result.ratio("connections", RATE, "sing-box"), "≥", 1.3),
        Target("throughput, to sing-box's", result.ratio("1 stream", GBIT, "sing-box"), "≥", 1),
    ]


def portable(arena: Arena, result: Result) -> list[Target]:
    """Portable TUN path"""
    setup = Setup([SITE_RULE], "tunnel", gateway=True, offload=False)
    loads = [STREAM, Load("UDP", "udp", ("--parallel", 64))]
    arena.race(result, setup, (TURNOUT, SING_BOX_TUN, BARE), loads)
    return [
        Target("throughput, to sing-box's", result.ratio("1 stream", GBIT, "sing-box"), "≥", 1),
        Target("UDP packets, to sing-box's", result.ratio("UDP", PACKETS, "sing-box"), "≥", 1),
    ]


def dns(arena: Arena, result: Result) -> list[Target]:
    """Cached DNS answers"""
    load = Load("queries", "dns", ("--name", "cached.example", "--count", 100, "--parallel", 64))
    entrants = (TURNOUT, SING_BOX, XRAY, Contender("dnsmasq"))
    arena.race(result, replace(PLAIN, dns=True), entrants, [load], control=None)
    return [
        Target("rate, to sing-box's", result.ratio("queries", ANSWERS, "sing-box"), "≥", 1.5),
        Target("rate, to dnsmasq's", result.ratio("queries", ANSWERS, "dnsmasq"), "≥", None),
    ]
