"""The doctor's checks of the firewall. An accept in our table cannot undo a drop in another."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.firewall.libnftables import Nft, NftError
from turnout.firewall.policy import LIVE_TABLE, PERSISTENT_TABLE
from turnout.firewall.privileges_linux import missing_capabilities
from turnout.service.findings import Finding, Subject, problem_if
from turnout.tun.device_linux import NAME
from turnout.tun.survey_linux import survey

# FOLDED:
# Reads another firewall's nftables rules, as JSON, to tell what they do to a kind of packet.

MAX_JUMPS = 16  # the kernel's own limit
MAX_STEPS = 100_000
_NO_EFFECT = {"counter", "log", "comment", "mangle"}

# What is known of a packet, by nftables' key: iifname, oifname, mark, state, status, and `fib`
# if there is no route back through its link. A test of anything else counts as failed.
Packet = Mapping[str, Any]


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


_FAMILIES = ("ip", "ip6", "inet")
_CONNTRACK_EFFECTS = {
    "zone": "Turnout finds connections only in the default zone, and may not relay or end others",
    "helper": "a connection that it expects can take its parent's route without being judged",
}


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
