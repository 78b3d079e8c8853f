"""Kernel settings, changed only through the journal."""

import contextlib
import logging
import os
import re
import socket
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from turnout.core.errors import Failure, is_shortage
from turnout.firewall.journal import Journal

_ROOT = Path("/proc/sys/net")
_SO_NETNS_COOKIE = 71
_IPV6_FORWARDING = "ipv6/conf/all/forwarding"
ACCOUNTING = "netfilter/nf_conntrack_acct"
_UDP_TIMEOUTS = ("netfilter/nf_conntrack_udp_timeout", "netfilter/nf_conntrack_udp_timeout_stream")
_UDP_MAPPING_SECONDS = 150  # RFC 4787 wants a NAT to keep a mapping for two minutes or more
# The journal may lie in a folder that an ordinary user can write.
_CHANGEABLE = re.compile(
    "|".join(
        [
            "ipv[46]/conf/[^/]+/(forwarding|send_redirects|accept_ra|rp_filter)",
            ACCOUNTING,
            *_UDP_TIMEOUTS,
        ]
    )
)

log = logging.getLogger(__name__)


def open_journal(state: Path) -> Journal:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Journal(state, f"{boot} {os.stat('/proc/self/ns/net').st_ino}", journal_copy())


def journal_copy() -> Path | None:
    """Named by the network namespace's cookie, which unlike its inode is never used again."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            cookie = probe.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)
    except OSError:  # before Linux 5.14
        return None
    return Path(f"/run/turnout-undo-{int.from_bytes(cookie, sys.byteorder)}.json")


def read(key: str) -> str | None:
    with _unless_absent():
        return (_ROOT / key).read_text().strip()
    return None


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_shortage(error):
            raise


def forwards_everything() -> bool:
    return read("ipv4/ip_forward") == "1"


def unforwarded_versions(journal: Journal) -> tuple[int, ...]:
    """The IP versions that this machine would not route without Turnout."""
    ipv6 = journal.settings.get(_IPV6_FORWARDING) or read(_IPV6_FORWARDING)
    return (4,) * (not forwards_everything()) + (6,) * (ipv6 != "1")


def half_closed_timeout() -> int:
    """The seconds after which conntrack forgets a silent connection that one side has closed."""
    keys = (f"netfilter/nf_conntrack_tcp_timeout_{state}" for state in ("close_wait", "fin_wait"))
    return max(1, min(int(read(key) or 60) for key in keys))


def forwarding(links: Collection[str], one_armed: Collection[str], ipv6: bool) -> dict[str, str]:
    """The settings that make this machine a router.

    IPv4 is switched link by link. The global switch resets other settings, and leaving it alone
    shows later whether Docker or the like has come to rely on forwarding.
    """
    wanted = {f"ipv4/conf/{link}/forwarding": "1" for link in links}
    wanted |= {key: str(max(int(read(key) or 0), _UDP_MAPPING_SECONDS)) for key in _UDP_TIMEOUTS}
    # A redirect would tell a host on the same link to go round us.
    for link in (*one_armed, "all") if one_armed else ():
        wanted[f"ipv4/conf/{link}/send_redirects"] = "0"
    if ipv6:
        # A forwarding host ignores router advertisements unless told otherwise.
        for link in links:
            if read(key := f"ipv6/conf/{link}/accept_ra") in ("1", "2"):
                wanted[key] = "2"
        wanted[_IPV6_FORWARDING] = "1"
    return wanted


def loose_sources(links: Collection[str]) -> dict[str, str]:
    """Lets answers in by links that the main table does not route their senders to."""
    keys = (f"ipv4/conf/{link}/rp_filter" for link in links)
    everywhere = read("ipv4/conf/all/rp_filter") == "1"
    return {key: "2" for key in keys if (now := read(key)) and (everywhere or now != "0")}


def remember(journal: Journal, key: str) -> None:
    """Journals a switch that is off, before something other than `apply` turns it on."""
    if read(key) == "0":
        journal.remember({key: "0"})


def apply(journal: Journal, wanted: Mapping[str, str]) -> None:
    """Sets `wanted`, and puts back every other setting in the journal."""
    keeps_ipv6 = _IPV6_FORWARDING in wanted
    unwanted = {
        key: value
        for key, value in journal.settings.items()
        if key not in wanted and not (keeps_ipv6 and _is_forwarding(key, "ipv6"))
    }
    for key, value in reversed(unwanted.items()):
        if _CHANGEABLE.fullmatch(key) and not (
            _is_forwarding(key, "ipv4") and forwards_everything()
        ):
            with _unless_absent():  # the link has gone
                (_ROOT / key).write_text(value)
            # Raising would keep `down` from removing the firewall.
            if (left := read(key)) not in (None, value):
                log.warning("cannot put %r back to %r; it stays %s", key, value, left)
    journal.forget(list(unwanted))
    changes = {key: value for key, value in wanted.items() if read(key) not in (None, value)}
    overwritten = []
    if _IPV6_FORWARDING in changes:  # it sets every link's too
        links = (each.name for each in (_ROOT / "ipv6/conf").iterdir() if each.name != "all")
        overwritten = [f"ipv6/conf/{link}/forwarding" for link in links]
    journal.remember({key: old for key in (*overwritten, *changes) if (old := read(key))})
    for key, value in changes.items():
        try:
            (_ROOT / key).write_text(value)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise Failure(f"cannot set {_ROOT / key}: {error.strerror}") from None


def _is_forwarding(key: str, family: str) -> bool:
    return key.startswith(family) and key.endswith("/forwarding")
