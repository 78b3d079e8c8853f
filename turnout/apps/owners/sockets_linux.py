"""Finds a socket's inode and user through sock_diag, and aborts a socket.

sock_diag does not list ping sockets, so those are looked up in /proc.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from socket import IPPROTO_ICMP, IPPROTO_ICMPV6

from turnout.apps.process_model import Socket
from turnout.core.addresses import Endpoint, pack, unpack
from turnout.core.facts import Transport

DUMP_SECONDS = 1

_SOCK_DIAG, _BY_FAMILY, _REQUEST, _DUMP = 4, 20, 1, 0x300
_DESTROY, _ACKNOWLEDGE = 21, 4
_COOKIE = slice(60, 68)  # of an answer
_LISTEN, _TIME_WAIT = 10, 6
_STATES = 0xFFF & ~(1 << _LISTEN | 1 << _TIME_WAIT)
_PROTOCOLS = {"tcp": socket.IPPROTO_TCP, "udp": socket.IPPROTO_UDP}
_NO_COOKIE = b"\xff" * 8
_QUERY = struct.Struct("=IHH8xBB2xIHH16s16sI8s")
_HEADER = struct.Struct("=IH")
_ANSWER = struct.Struct("=16xBB2xH2x16s40xII")  # family, state, port, address, uid, inode


def _open() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG)


def _query(
    flags: int, family: int, transport: Transport, *ends: tuple[bytes, int], link: int = 0
) -> bytes:
    (source, source_port), (target, target_port) = ends
    return _QUERY.pack(
        _QUERY.size,
        _BY_FAMILY,
        flags,
        family,
        _PROTOCOLS[transport],
        _STATES,
        socket.htons(source_port),
        socket.htons(target_port),
        source,
        target,
        link,
        _NO_COOKIE,
    )


class ExactSockets:
    def __init__(self) -> None:
        self._netlink = _open()
        self._netlink.setblocking(False)  # the kernel answers within the send

    def find(
        self, transport: Transport, local: Endpoint, remote: Endpoint | None, link: int = 0
    ) -> Socket | None:
        """An IPv4 query finds dual-stack sockets too, and a UDP one unconnected sockets.

        A socket that is bound to a link is found only with that link's index.
        """
        near = pack(local[0]), local[1]
        far = (pack(remote[0]), remote[1]) if remote else (bytes(len(near[0])), 0)
        if len(near[0]) != len(far[0]):
            return None
        family = socket.AF_INET if len(near[0]) == 4 else socket.AF_INET6
        # For UDP the kernel wants the ends of a packet that the socket would receive.
        ends = (far, near) if transport == "udp" else (near, far)
        self._netlink.send(_query(_REQUEST, family, transport, *ends, link=link))
        answer = self._netlink.recv(448)
        if _HEADER.unpack_from(answer)[1] != _BY_FAMILY:
            return None
        _, state, _, _, uid, inode = _ANSWER.unpack_from(answer)
        return Socket(inode, uid) if inode and state != _LISTEN else None

    def close(self) -> None:
        self._netlink.close()


def peer_user(connection: socket.socket) -> int | None:
    """Who made the other end of a loopback TCP connection. None once they have closed it."""
    with closing(ExactSockets()) as sockets:
        found = sockets.find("tcp", connection.getpeername(), connection.getsockname())
    return found.uid if found else None


def abort(local: Endpoint, remote: Endpoint) -> None:
    """Fails a TCP connection in the hands of its program. Raises OSError if the kernel will not."""
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    query = _query(_REQUEST, family, "tcp", *((pack(at), port) for at, port in (local, remote)))
    with _open() as netlink:
        netlink.settimeout(DUMP_SECONDS)
        netlink.send(query)
        answer = netlink.recv(4096)
        # Once the connection has gone, the kernel answers with a listener on its port.
        if _HEADER.unpack_from(answer)[1] == _BY_FAMILY:
            if _ANSWER.unpack_from(answer)[1] in (_LISTEN, _TIME_WAIT):
                return
            head = struct.pack("=IHH", _QUERY.size, _DESTROY, _REQUEST | _ACKNOWLEDGE)
            netlink.send(head + query[len(head) : -len(_NO_COOKIE)] + answer[_COOKIE])
            answer = netlink.recv(4096)
    code = -struct.unpack_from("=16xi", answer)[0]
    if code not in (0, errno.ENOENT, errno.ESTALE):
        raise OSError(code, os.strerror(code))


def socket_at(transport: Transport, local: Endpoint) -> Socket | None:
    """None if several sockets share the local end: a guess could name the wrong program."""
    is_ipv4 = ":" not in local[0]
    wanted = (local[0], "0.0.0.0" if is_ipv4 else "::")
    found: dict[str, set[Socket]] = {}
    with _open() as netlink:
        netlink.settimeout(DUMP_SECONDS)
        for family in (socket.AF_INET, socket.AF_INET6) if is_ipv4 else (socket.AF_INET6,):
            netlink.send(_query(_REQUEST | _DUMP, family, transport, (b"", local[1]), (b"", 0)))
            for _, _, port, packed, uid, inode in _answers(netlink):
                if inode and socket.ntohs(port) == local[1]:
                    address = unpack(packed[:4] if family == socket.AF_INET else packed)
                    found.setdefault(address, set()).add(Socket(inode, uid))
    sockets = {each for address in wanted for each in found.get(address, ())}
    sockets = sockets or found.get("::", set())
    return sockets.pop() if len(sockets) == 1 else None


def _answers(netlink: socket.socket) -> Iterator[tuple[int, int, int, bytes, int, int]]:
    while True:
        data, at = netlink.recv(65536), 0
        while at < len(data):
            length, kind = _HEADER.unpack_from(data, at)
            if kind != _BY_FAMILY:
                return
            yield _ANSWER.unpack_from(data, at)
            at += (length + 3) & ~3


def ping_socket(is_ipv6: bool, identifier: int) -> Socket | None:
    """A ping socket has the id as its port. A raw one has none, so it must be the only one."""
    suffix, protocol = ("6", IPPROTO_ICMPV6) if is_ipv6 else ("", IPPROTO_ICMP)
    found = _sockets(f"icmp{suffix}", identifier) or _sockets(f"raw{suffix}", protocol)
    return found[0] if len(found) == 1 else None


def _sockets(table: str, port: int) -> list[Socket]:
    with contextlib.suppress(OSError):
        rows = map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
        return [Socket(int(row[9]), int(row[7])) for row in rows if row[1].endswith(f":{port:04X}")]
    return []
