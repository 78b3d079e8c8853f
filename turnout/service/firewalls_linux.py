"""The doctor's checks of the firewall. An accept in our table cannot undo a drop in another."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.firewall.backend import LIVE_TABLE, PERSISTENT_TABLE
from turnout.firewall.libnftables import Nft, NftError
from turnout.firewall.privileges_linux import missing_capabilities
from turnout.service.findings import Finding, Patient, problem_if
from turnout.service.ruleset import ChainName, Packet, Ruleset
from turnout.tun.device_linux import NAME
from turnout.tun.survey_linux import survey

_FAMILIES = ("ip", "ip6", "inet")
_CONNTRACK_EFFECTS = {
    "zone": "Turnout finds connections only in the default zone, and may not relay or end others",
    "helper": "a connection that it expects can take its parent's route without being judged",
}


def firewalls(patient: Patient) -> Iterator[Finding]:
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
    yield from _obstacles(patient, ruleset)
    for chain, bits in ruleset.marks_set():
        if bits & marks.MASK:
            cause = f"the chain {chain} sets the mark {bits:#x}, and its top byte is Turnout's"
            fix = "move that program's mark below 0x1000000, or stop it"
            yield Finding(problem_if(patient.captures), "marks", cause, fix)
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


def _obstacles(patient: Patient, ruleset: Ruleset) -> Iterator[Finding]:
    gateway, machine = patient.config.gateway, survey()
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
            patient.captures, chain, breaks, f"meta mark and {marks.MASK:#x} != 0 accept"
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
