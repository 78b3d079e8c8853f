"""Finds the sockets of the programs that may be waiting for systemd-resolved.

nss-resolve keeps a Varlink connection open for the length of each look-up, so the asker is at the
other end of one. That holds only while resolved has no other kind of client, and then none is
named. Its stub on port 53 has none, since that port is captured.
"""

import errno
import functools
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from turnout.apps.process_model import Socket
from turnout.apps.resolved_bus_linux import BusLookUps

VARLINK_SOCKET = "/run/systemd/resolve/io.systemd.Resolve"
LATE_START_SECONDS = 5.0  # for look-ups that began before the bus was monitored
LISTENER_CHECK_SECONDS = 10

_USUAL_PORTS = (53, 5353, 5355)  # the stub, mDNS and LLMNR
_SOCK_DIAG, _BY_FAMILY, _REQUEST, _LISTEN = 4, 20, 1, 10
_SHOW_NAME_PEER_UID = 0x01 | 0x04 | 0x40
_NAME, _PEER, _UID = 0, 2, 7
_QUERY = struct.Struct("=IHH8xB3xIII8s")
_ANSWER = struct.Struct("=4xH12xB13x")  # message type, state
_ATTRIBUTE = struct.Struct("=HH")


class _UnixSocket(NamedTuple):
    path: str
    is_listening: bool
    peer: int  # 0 if it has none, or that has closed
    uid: int


class ResolvedClients:
    """Use it from the event loop only."""

    def __init__(self) -> None:
        self._bus: BusLookUps | None = None
        self._trusted_at = 0.0

    def start(self) -> None:
        """Monitors the bus from now on, if resolved runs in this network namespace."""
        with suppress(OSError):  # `of` tries again, and reports it
            if self._bus is None and _resolved_runs_here():
                self._bus = BusLookUps()

    def stop(self) -> None:
        if self._bus:
            self._bus.close()
        self._bus = None

    async def of(self, pid: int) -> set[Socket] | None:
        """None if that process is not resolved. Empty if it may have clients that cannot be seen.

        Raises OSError if the kernel or the bus refuses to tell.
        """
        clients = _varlink_clients(pid)
        if clients is None:
            return None
        if await self._has_bus_clients():
            return set()
        period = int(monotonic() / LISTENER_CHECK_SECONDS)
        return set() if _has_extra_listener(pid, period) else clients

    def is_open(self, client: Socket) -> bool:
        return _is_open(client)

    async def _has_bus_clients(self) -> bool:
        if self._bus is None:
            try:
                self._bus = BusLookUps()
            except FileNotFoundError:  # this machine has no bus
                return False
            self._trusted_at = monotonic() + LATE_START_SECONDS
        bus = self._bus
        try:
            return await bus.are_under_way() or monotonic() < self._trusted_at
        except OSError:
            if bus is self._bus:
                self.stop()
            raise


def _resolved_runs_here() -> bool:
    return f" {VARLINK_SOCKET}\n".encode() in Path("/proc/thread-self/net/unix").read_bytes()


def _varlink_clients(pid: int) -> set[Socket] | None:
    """The far ends of a process's Varlink connections, as for `ResolvedClients.of`."""
    clients, is_resolved, has_unseen = set(), False, False
    with _open() as netlink:
        for path, inode in _sockets_of(pid):
            try:
                if not os.getxattr(path, "system.sockprotoname").startswith(b"UNIX"):
                    continue
                if not (held := _unix_socket(netlink, inode)):
                    # Both ends of a connection belong to the client's network namespace.
                    has_unseen |= os.stat(path).st_ino == inode
                    continue
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENODATA, errno.EOPNOTSUPP):  # just closed
                    continue
                raise
            if held.path == VARLINK_SOCKET:
                is_resolved |= held.is_listening
                if held.peer and (peer := _unix_socket(netlink, held.peer)):
                    clients.add(Socket(held.peer, peer.uid))
    if has_unseen and not (is_resolved or _can_ask_kernel()):
        raise OSError(errno.ENOENT, "the kernel lacks the unix_diag module")
    if not is_resolved:
        return None
    return set() if has_unseen else clients


def _is_open(client: Socket) -> bool:
    with _open() as netlink:
        return _unix_socket(netlink, client.inode) is not None


def _can_ask_kernel() -> bool:
    with socket.socket(socket.AF_UNIX) as own:
        return _is_open(Socket(os.fstat(own.fileno()).st_ino, 0))


def _sockets_of(pid: int) -> Iterator[tuple[str, int]]:
    for name in os.listdir(folder := f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if (link := os.readlink(path := f"{folder}/{name}")).startswith("socket:["):
                yield path, int(link[8:-1])


@functools.lru_cache(maxsize=1)
def _has_extra_listener(pid: int, _period: int) -> bool:
    """Whether `DNSStubListenerExtra` has opened a port that is not captured."""
    held = {inode for _, inode in _sockets_of(pid)}
    for table in ("udp", "udp6", "tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/{pid}/net/{table}") as file:
            rows: Iterator[list[str]] = map(str.split, islice(file, 1, None))
            if table.startswith("tcp"):  # listeners come first
                rows = takewhile(lambda row: int(row[3], 16) == _LISTEN, rows)
            for row in rows:
                is_listener = int(row[9]) in held and row[2].endswith(":0000")
                if is_listener and int(row[1][-4:], 16) not in _USUAL_PORTS:
                    return True
    return False


def _open() -> socket.socket:
    # The kernel answers within the send.
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _SOCK_DIAG)


def _unix_socket(netlink: socket.socket, inode: int) -> _UnixSocket | None:
    """None if this network namespace has no such socket."""
    request = socket.AF_UNIX, 0xFFF, inode, _SHOW_NAME_PEER_UID, b"\xff" * 8
    netlink.send(_QUERY.pack(_QUERY.size, _BY_FAMILY, _REQUEST, *request))
    answer = netlink.recv(4096)
    kind, state = _ANSWER.unpack_from(answer)
    if kind != _BY_FAMILY:
        return None
    found, at = {}, _ANSWER.size
    while at < len(answer):
        size, attribute = _ATTRIBUTE.unpack_from(answer, at)
        found[attribute] = answer[at + _ATTRIBUTE.size : at + size]
        at += (size + 3) & ~3
    peer, uid = (struct.unpack("=I", found.get(each, bytes(4)))[0] for each in (_PEER, _UID))
    path = os.fsdecode(found.get(_NAME, b"").rstrip(b"\0"))
    return _UnixSocket(path, state == _LISTEN, peer, uid)
