"""The doctor's checks for resolvers whose look-ups Turnout cannot see, and so cannot route."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from turnout.dns import resolved_linux
from turnout.service import commands
from turnout.service.findings import Finding, Patient, problem_if
from turnout.tun.device_linux import NAME

_FORWARDERS = {"dnscrypt-proxy", "stubby", "https_dns_proxy", "AdGuardHome", "nextdns", "dnsproxy"}
_FIREFOX_POLICIES = (
    "etc/firefox*/policies/policies.json",
    "usr/lib*/firefox*/distribution/policies.json",
    "opt/firefox*/distribution/policies.json",
)
_SCOPE = re.compile(r"^(?:Global|Link \d+ \((.+)\)):(.*(?:\n[ \t]+.*)*)", re.MULTILINE)
_GLOBAL = "its global servers"
_UNSEEN = "its look-ups take their server's route, and name rules apply only to sniffed flows"


def resolvers(patient: Patient) -> Iterator[Finding]:
    if patient.captures:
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
