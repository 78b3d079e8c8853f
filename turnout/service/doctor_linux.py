"""The doctor's checks on Linux: the kernel, links, routing rules, resolvers and firewalls.

Turnout cannot route look-ups that it does not see, and an accept in its table cannot undo a drop
in another firewall's, so both are looked for.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from socket import AF_INET, AF_INET6
from typing import Any, NamedTuple

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.dns import resolved_linux
from turnout.firewall import sysctl_linux
from turnout.firewall.libnftables import Nft, NftError
from turnout.firewall.nft_queue import missing_modules
from turnout.firewall.policy import LIVE_TABLE, PERSISTENT_TABLE
from turnout.firewall.privileges_linux import missing_capabilities
from turnout.nodes.interface import Interface
from turnout.nodes.wireguard import WireGuard
from turnout.service import commands
from turnout.service.findings import Finding, Subject, problem_if
from turnout.tun import routes_linux
from turnout.tun.device_linux import NAME
from turnout.tun.survey_linux import survey
from turnout.upstream.engine.installed import engine_for
from turnout.upstream.interface.routes_linux import follow
from turnout.upstream.netlink_linux import FIRST_PRIORITY, is_rival
from turnout.upstream.wireguard.go import find_wireguard_go
from turnout.upstream.wireguard.module_linux import has_module

MAX_JUMPS = 16  # the kernel's own limit
MAX_STEPS = 100_000
_NO_EFFECT = {"counter", "log", "comment", "mangle"}

# What is known of a packet, by nftables' key: iifname, oifname, mark, state, status, and `fib`
# if there is no route back through its link. A test of anything else counts as failed.
Packet = Mapping[str, Any]

_FAMILIES = ("ip", "ip6", "inet")
_CONNTRACK_EFFECTS = {
    "zone": "Turnout finds connections only in the default zone, and may not relay or end others",
    "helper": "a connection that it expects can take its parent's route without being judged",
}

_FORWARDERS = {"dnscrypt-proxy", "stubby", "https_dns_proxy", "AdGuardHome", "nextdns", "dnsproxy"}
_FIREFOX_POLICIES = (
    "etc/firefox*/policies/policies.json",
    "usr/lib*/firefox*/distribution/policies.json",
    "opt/firefox*/distribution/policies.json",
)
_SCOPE = re.compile(r"^(?:Global|Link \d+ \((.+)\)):(.*(?:\n[ \t]+.*)*)", re.MULTILINE)
_GLOBAL = "its global servers"
_UNSEEN = "its look-ups take their server's route, and name rules apply only to sniffed flows"

OLDEST_KERNEL = (5, 13)  # for tables that die with their owner
_LOOK_UP = 1
_SELECTORS = ("src", "dst", "iifname", "oifname", "uid_range", "ip_proto", "dport_range")
_WIREGUARD_OVERHEAD = {AF_INET: 60, AF_INET6: 80}


class ChainName(NamedTuple):
    family: str
    table: str
    name: str

    def __str__(self) -> str:
        return " ".join(self)


@dataclass
class Chain:
    hook: str | None
    policy: str | None
    rules: list[list[dict[str, Any]]] = field(default_factory=list)


class Ruleset:
    """Another firewall's nftables rules, read from JSON, and what they do to a packet."""

    def __init__(self, items: list[dict[str, Any]]) -> None:
        self.chains: dict[ChainName, Chain] = {}
        self._steps = 0
        for item in items:
            if chain := item.get("chain"):
                name = ChainName(chain["family"], chain["table"], chain["name"])
                self.chains[name] = Chain(chain.get("hook"), chain.get("policy"))
            elif rule := item.get("rule"):
                name = ChainName(rule["family"], rule["table"], rule["chain"])
                self.chains[name].rules.append([each for each in rule["expr"] if each])

    def dropping(self, hook: str, *packets: Packet) -> Iterator[ChainName]:
        """The chains on `hook` that drop one of the packets."""
        for name, chain in self.chains.items():
            self._steps = 0
            verdicts = (self._walk(name, packet, 0) or chain.policy for packet in packets)
            if chain.hook == hook and "drop" in verdicts:
                yield name

    def marks_set(self) -> Iterator[tuple[ChainName, int]]:
        """Each constant that a rule writes into a packet's or a connection's mark."""
        for name, chain in self.chains.items():
            for statement in (each for rule in chain.rules for each in rule):
                if (mangle := statement.get("mangle")) and _key(mangle["key"]) == "mark":
                    yield from ((name, bits) for bits in _bits_set(mangle["value"]))

    def setting(self, what: str) -> Iterator[ChainName]:
        """The chains that give a connection a `zone` or a `helper`."""
        for name, chain in self.chains.items():
            for statement in (each for rule in chain.rules for each in rule):
                mangled = _key(statement["mangle"]["key"]) if "mangle" in statement else None
                if mangled == what or f"ct {what}" in statement:
                    yield name
                    break

    def _walk(self, name: ChainName, packet: Packet, depth: int) -> str | None:
        if depth > MAX_JUMPS or name not in self.chains:
            return None
        for rule in self.chains[name].rules:
            self._steps += 1
            if self._steps > MAX_STEPS:
                return None
            kind, body = _verdict(rule, packet)
            if kind in ("accept", "drop"):
                return kind
            if kind == "return":
                return None
            if kind in ("jump", "goto"):
                outcome = self._walk(name._replace(name=body["target"]), packet, depth + 1)
                if outcome or kind == "goto":
                    return outcome
        return None


def _verdict(rule: list[dict[str, Any]], packet: Packet) -> tuple[str | None, Any]:
    for statement in rule:
        if not isinstance(statement, dict):
            break
        kind, body = next(iter(statement.items()))
        if kind in _NO_EFFECT or (kind == "match" and _holds(body, packet)):
            continue
        if kind == "reject" or (kind == "xt" and body and body.get("name") == "REJECT"):
            return "drop", None
        if kind == "vmap" and isinstance(body["data"], dict):
            for value, verdict in body["data"].get("set", ()):
                if _holds({"op": "==", "left": body["key"], "right": value}, packet):
                    return _verdict([verdict], packet)
        return kind, body
    return None, None


def _holds(match: dict[str, Any], packet: Packet) -> bool:
    left, right, mask = match["left"], match["right"], -1
    if "&" in left:
        left, mask = left["&"][:2]
    key = _key(left)
    if key == "nfproto":  # either family may be in use
        return True
    if key is None or key not in packet or match["op"] not in ("==", "in", "!="):
        return False
    value = packet[key]
    if isinstance(value, int) and isinstance(mask, int):
        value &= mask
    options = right.get("set", ()) if isinstance(right, dict) else right
    found = any(
        fnmatchcase(value, each)
        if isinstance(each, str) and isinstance(value, str)
        else each == value
        for each in (options if isinstance(options, list | tuple) else [options])
    )
    return not found if match["op"] == "!=" else found


def _key(expression: dict[str, Any]) -> str | None:
    if fib := expression.get("fib"):
        return "fib" if {"saddr", "iif"} <= set(fib.get("flags", ())) else None
    key: str | None = (expression.get("meta") or expression.get("ct") or {}).get("key")
    return f"{key}name" if key in ("iif", "oif") else key


def _bits_set(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict):
        for operand in value.get("|") or value.get("^") or ():
            yield from _bits_set(operand)


def firewalls(subject: Subject) -> Iterator[Finding]:
    if missing_capabilities():
        return  # the check of privileges says so
    try:
        nft = Nft()
    except Failure:
        return  # as does the kernel's
    with contextlib.closing(nft):
        # Chain by chain, since nftables 1.0.6 garbles the JSON of a table that has flags.
        chains = [item["chain"] for item in _listed(nft, "chains") if "chain" in item]
        tables = {chain["table"] for chain in chains}
        if PERSISTENT_TABLE in tables and LIVE_TABLE not in tables:
            yield _left_behind(nft)
        items = []
        for each in chains:
            chain = ChainName(each["family"], each["table"], each["name"])
            if chain.family in _FAMILIES and chain.table not in (LIVE_TABLE, PERSISTENT_TABLE):
                try:
                    items += _listed(nft, f"chain {chain}")
                except (NftError, ValueError):
                    yield _unread(f"the table {chain.family} {chain.table}")
    ruleset = Ruleset(items)
    yield from _obstacles(subject, ruleset)
    for chain, bits in ruleset.marks_set():
        if bits & marks.MASK:
            cause = f"the chain {chain} sets the mark {bits:#x}, and its top byte is Turnout's"
            fix = "move that program's mark below 0x1000000, or stop it"
            yield Finding(problem_if(subject.captures), "marks", cause, fix)
    for what, effect in _CONNTRACK_EFFECTS.items():
        for chain in ruleset.setting(what):
            cause = f"the chain {chain} sets a conntrack {what}: {effect}"
            yield Finding("warning", "conntrack", cause, "keep that rule from routed traffic")
    with contextlib.suppress(FileNotFoundError):
        if "filter" in Path("/proc/net/ip_tables_names").read_text().split():
            yield _unread("the filter table of iptables-legacy")


def _listed(nft: Nft, what: str) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = json.loads(nft.run(f"list {what}", json=True))["nftables"]
    return items


def _unread(what: str) -> Finding:
    fix = f"make sure that it accepts packets from lo, {NAME} and the LAN's links"
    return Finding("warning", "firewall", f"{what} could not be examined", fix)


def _left_behind(nft: Nft) -> Finding:
    closed = False
    with contextlib.suppress(NftError):
        closed = any("rule" in i for i in _listed(nft, f"chain inet {PERSISTENT_TABLE} guard"))
    cause = "the kill switch is closed" if closed else "Turnout's rules for the LAN are in place"
    fix = "start Turnout again, or put the network back with `sudo turnout down`"
    return Finding("problem", "kill-switch", f"{cause}, and no daemon runs", fix)


def _obstacles(subject: Subject, ruleset: Ruleset) -> Iterator[Finding]:
    gateway, machine = subject.config.gateway, survey()
    portable = gateway.enabled and not gateway.offload
    uplinks = machine.uplinks or (NAME,)
    guests = [*gateway.lan] + [
        link.name
        for link in machine.links
        if gateway.containers and link.kind == "bridge" and link.name not in machine.uplinks
    ]
    serves_guests = gateway.enabled and guests
    from_tun = f'iifname "{NAME}" accept'

    for chain in ruleset.dropping("input", _new(iifname="lo", status="dnat")):
        breaks = "drops input on loopback, which breaks the proxy ports, the relay and DNS"
        yield _blocked(True, chain, breaks, 'iifname "lo" accept')
    for link in guests:
        for chain in ruleset.dropping("input", _new(iifname=link, status="dnat")):
            breaks = f"denies input from {link}, which breaks its hosts' DNS and tunnelled TCP"
            yield _blocked(serves_guests, chain, breaks, f'iifname "{link}" ct status dnat accept')
        leaving = (_new(iifname=link, oifname=way) for way in (NAME, *uplinks))
        for chain in ruleset.dropping("forward", *leaving):
            breaks = f"denies forwarding from {link}, which cuts its hosts off"
            yield _blocked(serves_guests, chain, breaks, f'iifname "{link}" accept')
    ours = (
        _new(oifname=way, mark=mark)
        for way in uplinks
        for mark in (marks.ASK, marks.DIRECT, marks.SELF)
    )
    for chain in ruleset.dropping("output", *ours):
        breaks = "denies output by default, which stops whatever it does not list, nodes included"
        yield _blocked(
            subject.captures, chain, breaks, f"meta mark and {marks.MASK:#x} != 0 accept"
        )
    for hook in ("prerouting", "input"):
        anyway = set(ruleset.dropping(hook, _new(iifname=NAME)))
        for chain in set(ruleset.dropping(hook, _new(iifname=NAME, fib=0))) - anyway:
            breaks = (
                "is a strict reverse-path (fib) filter, which drops replies from the TUN: "
                "that breaks `offload: false` and tunnelled UDP for the LAN"
            )
            yield _blocked(portable or serves_guests, chain, breaks, from_tun)


def _new(**facts: object) -> Packet:
    return {"state": "new", **facts}


def _blocked(in_the_way: object, chain: ChainName, breaks: str, rule: str) -> Finding:
    fix = f"run `nft 'insert rule {chain} {rule}'`, and add the same to that firewall's own setup"
    return Finding(problem_if(in_the_way), "firewall", f"the chain {chain} {breaks}", fix)


def resolvers(subject: Subject) -> Iterator[Finding]:
    if subject.captures:
        for check in (_nss_resolve, _resolved, _forwarders, _firefox):
            yield from check()


def _nss_resolve() -> Iterator[Finding]:
    with contextlib.suppress(OSError):
        switch = Path("/etc/nsswitch.conf").read_text(errors="replace")
        if (
            re.search(r"^hosts:[^#\n]*\bresolve\b", switch, re.MULTILINE)
            and os.path.exists(resolved_linux.RESOLVED_SOCKET)
            and not resolved_linux.runs_here()
        ):
            cause = (
                "nss-resolve hands look-ups to a systemd-resolved outside this network namespace"
            )
            fix = "take `resolve` off the hosts line of /etc/nsswitch.conf"
            yield Finding("problem", "dns", cause, fix)


def _resolved() -> Iterator[Finding]:
    if not resolved_linux.runs_here():
        return
    if not shutil.which("resolvectl"):
        cause = "systemd-resolved runs, and cannot be pointed at Turnout without resolvectl"
        yield Finding("problem", "dns", cause, "put resolvectl on PATH")
        return
    servers, domains = _settings("dns"), _settings("domain")
    for scope, mode in _settings("dnsovertls").items():
        if scope == NAME or not servers.get(scope) or mode == ["no"]:
            continue
        # Our link takes every name but those in another's domains; `~.` there shares them all.
        takes_all = "~." in domains.get(scope, ())
        names = "every name" if takes_all else "names in its domains"
        cause = f"systemd-resolved uses DNS over TLS on {scope}, so {names} can go round Turnout"
        fix = f"run `resolvectl dnsovertls {scope} no`"
        if scope == _GLOBAL:
            fix = "set DNSOverTLS=no in resolved.conf"
        yield Finding(problem_if(takes_all), "dns", cause, f"{fix}; dns.direct takes tls:// too")


def _settings(verb: str) -> dict[str, list[str]]:
    listing = commands.output_of("resolvectl", verb, seconds=resolved_linux.COMMAND_SECONDS)
    return {link or _GLOBAL: words.split() for link, words in _SCOPE.findall(listing)}


def _forwarders() -> Iterator[Finding]:
    here = os.readlink("/proc/self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has gone
            name = (process / "comm").read_text(errors="replace").strip()
            if name not in _FORWARDERS and not (
                name == "cloudflared" and b"proxy-dns" in (process / "cmdline").read_bytes()
            ):
                continue
            with contextlib.suppress(PermissionError):
                if os.readlink(process / "ns/net") != here:
                    continue
            cause = f"{name} forwards DNS encrypted: {_UNSEEN}"
            fix = "stop it, and put its https:// or tls:// servers in dns.direct and dns.tunnel"
            yield Finding("warning", "dns", cause, fix)


def _firefox() -> Iterator[Finding]:
    for path in (each for pattern in _FIREFOX_POLICIES for each in Path("/").glob(pattern)):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads(path.read_bytes())["policies"]["DNSOverHTTPS"]["Enabled"] is True:
                cause = f"{path} turns on Firefox's own DNS over HTTPS: {_UNSEEN}"
                fix = "set DNSOverHTTPS.Enabled to false there"
                yield Finding("problem", "dns", cause, fix)


def _privileges(subject: Subject) -> Iterator[Finding]:
    if not (missing := " and ".join(missing_capabilities())):
        return
    if subject.captures and not subject.has_daemon:
        cause = f"the gateway and the kill switch need root: {missing} missing"
        yield Finding("problem", "privileges", cause, "use sudo, or `sudo turnout service install`")
    else:
        cause = f"the firewall was not examined, which needs root: {missing} missing"
        yield Finding("warning", "privileges", cause, "run `sudo turnout doctor`")


def _kernel(subject: Subject) -> Iterator[Finding]:
    level, release = problem_if(subject.captures), os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        cause = f"the gateway and the kill switch need Linux 5.13, and this is {release}"
        yield Finding(level, "kernel", cause, "upgrade the kernel, or use the proxy ports alone")
    try:
        os.close(os.open("/dev/net/tun", os.O_RDWR))
    except OSError as error:
        if not (isinstance(error, PermissionError) and missing_capabilities()):
            cause = f"the gateway cannot open /dev/net/tun: {error.strerror}"
            yield Finding(level, "tun", cause, "`modprobe tun`; in a container, pass the device in")
    try:
        with closing(Nft()) as nft:
            nft.require_owned_tables()
            if not missing_capabilities() and (missing := missing_modules(nft)):
                cause = f"the gateway must queue packets, and this kernel lacks {missing}"
                yield Finding(level, "queue", cause, "install the kernel's netfilter modules")
    except Failure as error:
        fix = "install nftables 0.9.9 or later, on a kernel that has nf_tables"
        yield Finding(level, "nftables", str(error), fix)


def _lan(subject: Subject) -> Iterator[Finding]:
    names = [link.name for link in survey().links if link.name != "lo"]
    for name in subject.config.gateway.lan:
        if name not in names:
            fix = f"plug it in, or name one of: {', '.join(names)}"
            yield Finding("problem", "lan", f"gateway.lan: there is no link {name}", fix)


def _wireguard(subject: Subject) -> Iterator[Finding]:
    nodes = {name: n for name, n in subject.config.nodes.items() if isinstance(n, WireGuard)}
    if not nodes:
        return
    if subject.status is None and (
        missing_capabilities() or not (find_wireguard_go() or has_module())
    ):
        yield _no_wireguard_link(*next(iter(nodes.items())))
    found = survey()
    uplinks = [link for link in found.links if link.name in found.uplinks]
    for name, node in nodes.items():
        over_ipv6 = any(":" in peer.host for peer in node.peers)
        overhead = _WIREGUARD_OVERHEAD[AF_INET6 if over_ipv6 else AF_INET]
        for link in uplinks:
            if node.mtu and node.mtu + overhead > link.mtu:  # without one, the daemon fits it
                cause = (
                    f"node {name} has an MTU of {node.mtu}, which with WireGuard's {overhead} "
                    f"bytes exceeds {link.name}'s {link.mtu}: large transfers may hang"
                )
                fix = f"set `MTU = {link.mtu - overhead}` in its file, or `mtu=` in its link"
                yield Finding("problem", "mtu", cause, fix)


def _interfaces(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    for name, node in config.nodes.items():
        if not isinstance(node, Interface):
            continue
        problem = follow(node.link, None).problem
        if problem and subject.status is None:  # a running daemon reports it itself
            cause = f"node {name} refuses its flows: {problem}"
            fix = f"start the program that keeps {node.link} up, or correct the name"
            yield Finding("warning", "interface", cause, fix)
        keys = (f"ipv4/conf/{link}/rp_filter" for link in ("all", node.link))
        is_strict = max(sysctl_linux.read(key) or "0" for key in keys) == "1"
        if (
            is_strict
            and not problem
            and not (config.gateway.enabled or config.kill_switch != "off")
        ):  # the gateway loosens it itself
            cause = f"node {name} hears only the hosts that this machine routes to {node.link}"
            fix = f"run `sudo sysctl net/ipv4/conf/{node.link}/rp_filter=2`"
            yield Finding("warning", "interface", cause, fix)


def _no_wireguard_link(name: str, node: WireGuard) -> Finding:
    cause = f"node {name} needs root, with WireGuard's kernel module or wireguard-go, for a link"
    fix = "install wireguard-go, and run as root"
    try:
        engine = engine_for(node)
    except Failure as error:
        cause += f", and neither Xray nor sing-box can stand in: {error}"
        return Finding("problem", "wireguard", cause, fix)
    return Finding("warning", "wireguard", f"{cause}; {engine.name} stands in, and is slower", fix)


def _policy_rules(subject: Subject) -> Iterator[Finding]:
    with IPRoute() as netlink:
        for family, ip in ((AF_INET, "ip"), (AF_INET6, "ip -6")):
            try:
                rules = list(netlink.get_rules(family=family))
            except NetlinkError:  # a kernel without this family, or without policy routing
                continue
            for rule in rules:
                yield from _policy_rule(subject, netlink, rule, ip)


def _policy_rule(subject: Subject, netlink: Any, rule: Any, ip: str) -> Iterator[Finding]:
    priority, table = rule.get("priority") or 0, rule.get("table")
    mark, mask = rule.get("fwmark") or 0, rule.get("fwmask") or 0
    if mask == marks.MASK and (mark in marks.ALL or table == routes_linux.TABLE):
        return
    name, gateway = f"policy rule {priority} (`{ip} rule`)", subject.config.gateway.enabled
    if mark & mask & marks.MASK:
        cause = f"{name} tests the mark {mark:#x}, whose top byte Turnout overwrites"
        fix = "move that program's mark below 0x1000000, or stop it"
        yield Finding(problem_if(subject.captures), "marks", cause, fix)
    if priority > FIRST_PRIORITY or not is_rival(rule, marks.ASK):
        return
    takes_all = not any(rule.get(selector) for selector in _SELECTORS)
    if rule["action"] == _LOOK_UP:
        routes = list(netlink.route("dump", family=rule["family"], table=table)) if table else []
        if not routes:
            return
        skips_default = rule.get("suppress_prefixlen") not in (None, 0xFFFFFFFF)
        takes_all &= not skips_default and any(route["dst_len"] <= 1 for route in routes)
    cause = f"{name} leaves no room for Turnout's ahead of it, so what it routes is refused"
    fix = f"give it a priority above {FIRST_PRIORITY}"
    yield Finding(problem_if(gateway and takes_all), "routing", cause, fix)


CHECKS = {
    "privileges": _privileges,
    "kernel": _kernel,
    "lan": _lan,
    "wireguard": _wireguard,
    "interface": _interfaces,
    "routing": _policy_rules,
    "firewall": firewalls,
    "dns": resolvers,
}
