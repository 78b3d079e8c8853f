"""The doctor's checks of the kernel, the links and the routing rules."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from socket import AF_INET, AF_INET6
from typing import Any

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.dns import resolved_linux
from turnout.firewall.libnftables import Nft
from turnout.firewall.nft_queue import missing_modules
from turnout.firewall.privileges_linux import missing_capabilities
from turnout.nodes.wireguard import WireGuard
from turnout.service import commands
from turnout.service.findings import Finding, Subject, problem_if
from turnout.service.firewalls_linux import firewalls
from turnout.tun import routes_linux
from turnout.tun.device_linux import NAME
from turnout.tun.survey_linux import survey
from turnout.upstream.engine.installed import engine_for
from turnout.upstream.netlink_linux import FIRST_PRIORITY, is_rival
from turnout.upstream.wireguard.go import find_wireguard_go
from turnout.upstream.wireguard.module_linux import has_module

# FOLDED:
# The doctor's checks for resolvers whose look-ups Turnout cannot see, and so cannot route.

_FORWARDERS = {"dnscrypt-proxy", "stubby", "https_dns_proxy", "AdGuardHome", "nextdns", "dnsproxy"}
_FIREFOX_POLICIES = (
    "etc/firefox*/policies/policies.json",
    "usr/lib*/firefox*/distribution/policies.json",
    "opt/firefox*/distribution/policies.json",
)
_SCOPE = re.compile(r"^(?:Global|Link \d+ \((.+)\)):(.*(?:\n[ \t]+.*)*)", re.MULTILINE)
_GLOBAL = "its global servers"
_UNSEEN = "its look-ups take their server's route, and name rules apply only to sniffed flows"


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


OLDEST_KERNEL = (5, 13)  # for tables that die with their owner
_LOOK_UP = 1
_SELECTORS = ("src", "dst", "iifname", "oifname", "uid_range", "ip_proto", "dport_range")
_WIREGUARD_OVERHEAD = {AF_INET: 60, AF_INET6: 80}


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
    "routing": _policy_rules,
    "firewall": firewalls,
    "dns": resolvers,
}
