"""What the machine itself says about names: resolv.conf, systemd-resolved and the hosts file."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from turnout.config.model import DnsServer
from turnout.core.addresses import as_address
from turnout.core.errors import is_shortage
from turnout.dns import system_windows
from turnout.dns.local import is_usable_domain

MAX_FILE_SIZE: Final = 16 << 20
RECHECK_SECONDS: Final = 1.0

_RESOLVED_STUBS = (DnsServer("udp", "127.0.0.53"), DnsServer("udp", "127.0.0.54"))
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})(%.*)?")


@dataclass(frozen=True, slots=True)
class SystemPaths:
    resolv_conf: Path = Path("/etc/resolv.conf")
    hosts: Path = system_windows.hosts_file() if sys.platform == "win32" else Path("/etc/hosts")
    resolved_conf: Path = Path("/run/systemd/resolve/resolv.conf")
    # Later folders override earlier ones, as `resolvectl` overrides networkd.
    link_folders: tuple[Path, ...] = (
        Path("/run/systemd/netif/links"),
        Path("/run/systemd/resolve/netif"),
    )


@dataclass(frozen=True, slots=True)
class SystemView:
    servers: tuple[DnsServer, ...] = ()
    search: tuple[str, ...] = ()
    domains: dict[str, tuple[DnsServer, ...]] = field(default_factory=dict)


class SystemConfig:
    """Reads the files on first use, and again when they change."""

    def __init__(self, paths: SystemPaths) -> None:
        self.paths = paths
        self.view = SystemView()
        self.displaced: tuple[str, ...] = ()  # servers that resolv.conf lists only without us
        self._stamps: object = None
        self._next_check = 0.0
        self._hosts: dict[str, list[str]] = {}
        self._hosts_stamp: object = None

    def refresh(self, at_once: bool = False) -> bool:
        """Whether the view changed. Looks at most once a second, unless told to `at_once`."""
        if not at_once and time.monotonic() < self._next_check:
            return False
        self._next_check = time.monotonic() + RECHECK_SECONDS
        if sys.platform == "win32":
            before, self.view = (
                self.view,
                _view(*parse_resolv_conf(system_windows.as_resolv_conf()), {}),
            )
            return self.view != before
        before = self.view
        with contextlib.suppress(OSError):  # a shortage: the old view holds until the next look
            links = [path for folder in self.paths.link_folders for path in _link_files(folder)]
            files = [self.paths.resolv_conf, self.paths.resolved_conf, *links]
            stamps = [_stamp(path) for path in files], self.displaced
            if stamps == self._stamps:
                return False
            self.view, self._stamps = self._read_view(links), stamps
        return self.view != before

    def host_addresses(self, name: str) -> list[str]:
        return self.hosts().get(name, [])

    def hosts(self) -> dict[str, list[str]]:
        """The hosts file's addresses by name. The same object until the file changes."""
        if (stamp := _stamp(self.paths.hosts)) != self._hosts_stamp:
            with contextlib.suppress(OSError):  # a shortage: it is read at the next look-up
                self._hosts, self._hosts_stamp = parse_hosts(_read(self.paths.hosts)), stamp
        return self._hosts

    def _read_view(self, link_files: list[Path]) -> SystemView:
        servers, search = parse_resolv_conf(_read(self.paths.resolv_conf))
        servers += _servers(self.displaced)
        if uplinks := _read(self.paths.resolved_conf):
            # The stub's own queries may be captured and come back here, so go round it.
            behind, more_search = parse_resolv_conf(uplinks)
            if any(server in _RESOLVED_STUBS for server in servers):
                servers = [server for server in behind + servers if server not in _RESOLVED_STUBS]
                search += more_search
        links: dict[str, dict[str, str]] = {}
        for path in link_files:
            links.setdefault(path.name, {}).update(_assignments(_read(path)))
        domains: dict[str, tuple[DnsServer, ...]] = {}
        for index, link in links.items():
            if own := _servers((link.get("SERVERS") or link.get("DNS", "")).split(), index):
                for domain in _domains(
                    f"{link.get('DOMAINS', '')} {link.get('ROUTE_DOMAINS', '')}"
                ):
                    domains[domain] = (*domains.get(domain, ()), *own)
        return _view(servers, search, domains)


def _view(
    servers: list[DnsServer], search: list[str], domains: dict[str, tuple[DnsServer, ...]]
) -> SystemView:
    unique = tuple(dict.fromkeys(servers))
    return SystemView(unique, tuple(dict.fromkeys(search)), dict.fromkeys(search, unique) | domains)


def parse_resolv_conf(text: str) -> tuple[list[DnsServer], list[str]]:
    """Its servers and search domains. Like the C library, skips what it cannot read."""
    servers: list[DnsServer] = []
    search: list[str] = []
    for line in text.splitlines():
        match re.split("[#;]", line)[0].split():
            case ["nameserver", server, *_]:
                servers += _servers([server])
            case ["search" | "domain", *domains]:
                search = _domains(" ".join(domains))
    return servers, search


def parse_hosts(text: str) -> dict[str, list[str]]:
    hosts: dict[str, list[str]] = {}
    for line in text.splitlines():
        words = line.partition("#")[0].split()
        if words and (address := as_address(words[0])):
            for name in words[1:]:
                hosts.setdefault(name.lower().rstrip("."), []).append(address)
    return hosts


def _servers(words: Iterable[str], link: str = "") -> list[DnsServer]:
    """Reads `ADDRESS[:PORT][%ZONE][#NAME]`. Only a link-local address keeps its zone."""
    servers = []
    for word in words:
        host, port = word.partition("#")[0], 53
        if match := _WITH_PORT.fullmatch(host):
            host, port = match[1].strip("[]") + (match[3] or ""), int(match[2])
        if (address := as_address(host)) and 0 < port < 65536:
            zone = host.partition("%")[2] or link
            if zone and address.startswith("fe80:"):
                address += f"%{zone}"
            servers.append(DnsServer("udp", address, port))
    return servers


def _domains(text: str) -> list[str]:
    names = (word.lstrip("~").strip(".").lower() for word in text.split())
    return [name for name in names if is_usable_domain(name)]


def _assignments(text: str) -> Iterator[tuple[str, str]]:
    for line in text.splitlines():
        key, _, value = line.partition("=")
        if value := value.strip('" '):
            yield key, value


def _link_files(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if name.isdigit()]
    except OSError as error:
        if is_shortage(error):
            raise
        return []


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(MAX_FILE_SIZE)
    except OSError as error:
        if is_shortage(error):
            raise
        return ""
