"""Finds the programs that keep the links of `interface:` nodes up, so that they are left alone.

A program is never taken at its word: it must be privileged, and hold the link's device. Those that
reach their server before they make a link are known by name, and only root's sockets count there.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Final

from turnout.apps.owners.sockets_linux import ExactSockets
from turnout.core.addresses import Endpoint, as_address
from turnout.core.facts import Transport
from turnout.firewall.policy import ClientSocket
from turnout.privileges.capabilities_linux import Cap, effective_of
from turnout.tun.survey_linux import OpenSocket, open_sockets

EARLY_CLIENTS: Final = frozenset({"openvpn", "openconnect", "openfortivpn", "vpnc"})

_HOLDERLESS_KINDS = (None, "tun", "ppp", "ovpn", "ovpn-dco")  # None: there is no such link
_TUN_DEVICE = "/dev/net/tun"
_ATTACHED = re.compile(r"^iff:\t(.+)$", re.MULTILINE)


class VpnClients:
    def __init__(self) -> None:
        self._holders: dict[int, set[str]] = {}  # each one's links
        self._trusted: set[int] = set()
        self._early: set[int] = set()
        self._inodes: set[int] = set()
        self._tcp: list[OpenSocket] = []

    def owns(self, transport: Transport, local: Endpoint, remote: Endpoint) -> bool:
        """Whether a socket is a client's. For one that is too new to have been listed."""
        if not (self._trusted or self._early):
            return False
        with contextlib.suppress(OSError), contextlib.closing(ExactSockets()) as sockets:
            if found := sockets.find(transport, local, remote):
                pids = self._trusted | self._early if found.uid == 0 else self._trusted
                return found.inode in _inodes(pids)
        return False

    def sockets(self, links: Mapping[str, str | None], search: bool) -> frozenset[ClientSocket]:
        """The clients' sockets. It blocks. `links` gives each one's kind, or None if it is gone.

        `search` looks through every process for the holders that are not known.
        """
        holders = {pid: held for pid in self._holders if (held := _links_of(pid) & links.keys())}
        vacant = {name: links[name] for name in links.keys() - set().union(*holders.values())}
        if search and "tun" in vacant.values():
            holders = {pid: held for pid in _pids() if (held := _links_of(pid) & links.keys())}
            vacant = {name: links[name] for name in links.keys() - set().union(*holders.values())}
        awaited = any(kind in _HOLDERLESS_KINDS for kind in vacant.values())
        early = set(filter(_is_early_client, _pids())) if awaited else set()
        owned = {pid: _inodes([pid]) for pid in early | holders.keys()}
        inodes: set[int] = set().union(*owned.values())
        if inodes != self._inodes:  # a busy machine's list is long
            self._tcp = [each for each in open_sockets("tcp") if each.inode in inodes]
        udp = [each for each in open_sockets("udp") if each.inode in inodes] if inodes else []
        roots = {each.inode for each in (*self._tcp, *udp) if each.uid == 0}
        # A client may give up its privileges once it has its link and its socket.
        trusted = {p for p in holders if p in self._trusted or owned[p] & roots or _is_admin(p)}
        self._holders, self._trusted, self._early, self._inodes = holders, trusted, early, inodes
        wanted = roots.union(*(owned[pid] for pid in trusted))
        return frozenset(
            [
                *(s for each in udp if each.inode in wanted for s in _matches("udp", each)),
                *(s for each in self._tcp if each.inode in wanted for s in _matches("tcp", each)),
                *(s for name in links if links[name] == "wireguard" for s in _in_kernel(name)),
            ]
        )


def _matches(transport: Transport, found: OpenSocket) -> Iterator[ClientSocket]:
    own, port = found.local
    if found.remote[1]:
        peer = as_address(found.remote[0]) or found.remote[0]
        yield ClientSocket(transport, ":" in peer, port, found.uid, peer=(peer, found.remote[1]))
    elif transport == "udp" and own not in ("0.0.0.0", "::"):
        own = as_address(own) or own
        yield ClientSocket(transport, ":" in own, port, found.uid, source=own)
    elif transport == "udp":
        yield ClientSocket(transport, own == "::", port, found.uid)
        if own == "::" and _is_dual_stack(found):
            yield ClientSocket(transport, False, port, found.uid)


def _is_dual_stack(found: OpenSocket) -> bool:
    with contextlib.closing(ExactSockets()) as sockets:
        same = sockets.find("udp", ("0.0.0.0", found.local[1]), None)
    return same is not None and same.inode == found.inode


def _in_kernel(link: str) -> Iterator[ClientSocket]:
    """The kernel's WireGuard holds its port, so no program can send from it."""
    from pyroute2.netlink.exceptions import NetlinkError
    from pyroute2.netlink.generic.wireguard import WireGuard

    with contextlib.suppress(NetlinkError), WireGuard() as wireguard:  # the link has just gone
        messages = list(wireguard.info(link))
        port = messages[0].get_attr("WGDEVICE_A_LISTEN_PORT")
        for message in messages if port else ():
            for peer in message.get_attr("WGDEVICE_A_PEERS") or ():
                end = peer.get_attr("WGPEER_A_ENDPOINT")
                if end and (host := as_address(end["addr"])):
                    yield ClientSocket("udp", ":" in host, port, None, peer=(host, end["port"]))


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _descriptors(pid: int) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(OSError):  # it has ended
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield number, os.readlink(f"/proc/{pid}/fd/{number}")


def _inodes(pids: Collection[int]) -> set[int]:
    targets = (target for pid in pids for _, target in _descriptors(pid))
    return {int(target[8:-1]) for target in targets if target.startswith("socket:[")}


def _links_of(pid: int) -> set[str]:
    """The TUN and TAP links whose device the process holds."""
    links: set[str] = set()
    if _shares(pid, "net"):
        for number, target in _descriptors(pid):
            if target == _TUN_DEVICE:
                with contextlib.suppress(OSError, ValueError):
                    links.update(
                        _ATTACHED.findall(Path(f"/proc/{pid}/fdinfo/{number}").read_text())
                    )
    return links


def _shares(pid: int, namespace: str) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/ns/{namespace}", f"/proc/self/ns/{namespace}")
    except OSError:
        return False


def _is_admin(pid: int) -> bool:
    """Anyone can have every capability in a user namespace of their own."""
    try:
        return _shares(pid, "user") and bool(effective_of(pid) & Cap.NET_ADMIN)
    except OSError:
        return False


def _is_early_client(pid: int) -> bool:
    try:
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False
    return program in EARLY_CLIENTS and _shares(pid, "net") and not _links_of(pid)
