"""The DNS servers of macOS's network services: set, journalled and put back. Calls block."""

import contextlib
import logging
import re
from collections.abc import Callable
from typing import Protocol

from turnout.core.addresses import as_address
from turnout.core.errors import Failure

log = logging.getLogger(__name__)

Run = Callable[..., str]

KEY = "dns "
_SERVICE = re.compile(r"^\((?:\d+|\*)\) (.+)\n\(Hardware Port: .*, Device: (\w*)\)$", re.MULTILINE)
_LEASED = re.compile(r"^domain_name_server \(\w+\): \{?([^}\n]*)", re.MULTILINE)


class Undo(Protocol):
    @property
    def settings(self) -> dict[str, str]: ...

    def remember(self, settings: dict[str, str]) -> None: ...

    def forget(self, keys: list[str]) -> None: ...


def claim(run: Run, journal: Undo, server: str, uplinks: set[str]) -> list[str]:
    """Points every service at `server`. Returns the servers that the uplinks would have used."""
    displaced, changed = [], False
    for name, device in _services(run).items():
        key, now = KEY + name, _servers(run, name)
        ours, *first = journal.settings.get(key, server).split()
        if now != [server]:
            if now != [ours]:  # the user's latest choice is the one to put back
                first = [each for each in now if each not in (ours, server)]
            journal.forget([key] if key in journal.settings else [])
            journal.remember({key: " ".join([server, *first])})
            _set(run, name, [server])
            changed = True
        elif key not in journal.settings:  # left by a daemon whose journal is lost
            journal.remember({key: server})
        if device in uplinks:
            displaced += first or _leased(run, device)
    if changed:
        flush_caches(run)
    return displaced


def release(run: Run, journal: Undo) -> None:
    """A service that fails stays in the journal, and does not hold up the others."""
    held = {key: value for key, value in journal.settings.items() if key.startswith(KEY)}
    if not held:
        return
    services, failures = _services(run), []
    for key, value in held.items():
        name, (ours, *first) = key.removeprefix(KEY), value.split()
        try:
            if name in services and ours in (now := _servers(run, name)):
                _set(run, name, [each for each in now if each != ours] or first)
            journal.forget([key])
        except Failure as failure:
            failures.append(str(failure))
    # A service that was renamed or copied meanwhile still names us.
    own = {value.split()[0] for value in held.values()}
    for name in services:
        if KEY + name not in held and own & set(now := _servers(run, name)):
            _set(run, name, [each for each in now if each not in own])
    flush_caches(run)
    if failures:
        raise Failure(f"cannot put the DNS servers back: {'; '.join(failures)}")


def flush_caches(run: Run) -> None:
    try:
        run("dscacheutil", "-flushcache")
        run("killall", "-HUP", "mDNSResponder")  # Apple's documented way; the signal only flushes
    except Failure as failure:
        log.warning("the system may keep old DNS answers for a while: %s", failure)


def _services(run: Run) -> dict[str, str]:
    """Each service's device, in the order of preference."""
    found = dict(_SERVICE.findall(_networksetup(run, "-listnetworkserviceorder")))
    if not found:
        raise Failure("networksetup lists no network service, so DNS cannot be set")
    return found


def _servers(run: Run, service: str) -> list[str]:
    """With none set, networksetup prints a sentence."""
    lines = _networksetup(run, "-getdnsservers", service).splitlines()
    return [line.strip() for line in lines if as_address(line.strip())]


def _set(run: Run, service: str, servers: list[str]) -> None:
    _networksetup(run, "-setdnsservers", service, *(servers or ["Empty"]))


def _leased(run: Run, device: str) -> list[str]:
    with contextlib.suppress(Failure):  # it has no lease
        if listed := _LEASED.search(run("ipconfig", "getpacket", device)):
            return [each for each in listed[1].replace(",", " ").split() if as_address(each)]
    return []


def _networksetup(run: Run, *arguments: str) -> str:
    output = run("networksetup", *arguments)
    if "** Error" in output:  # its exit status may still be 0
        raise Failure(f"networksetup refused {' '.join(map(ascii, arguments))}")
    return output
