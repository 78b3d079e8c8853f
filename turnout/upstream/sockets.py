"""Opens and connects marked, non-blocking sockets, and reads those of UDP links."""

import asyncio
import errno
import select
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import Final

from turnout.core.addresses import family_of, show_endpoint
from turnout.core.errors import WINSOCK_BASE, describe_errno
from turnout.core.protocols import DatagramHandler, DatagramLink, Refusal, Refused
from turnout.core.tasks import any_writable
from turnout.core.text import printable
from turnout.upstream.system import bind_to_link, set_mark
from turnout.upstream.uplinks import uplinks

CONNECT_TIMEOUT: Final = 10.0
ATTEMPT_DELAY: Final = 0.25  # Happy Eyeballs, RFC 8305
MAX_ATTEMPTS: Final = 16

SocketAddress = tuple[str, int] | tuple[str, int, int, int]
# Is given a link's descriptor, and what takes the datagrams that it leaves. Says if it took it.
Borrow = Callable[[int, DatagramHandler], bool]

_REFUSALS: Final = {
    errno.ECONNREFUSED: Refusal.CONNECTION_REFUSED,
    errno.ECONNRESET: Refusal.CONNECTION_REFUSED,
    errno.ETIMEDOUT: Refusal.TIMED_OUT,
    errno.ENETUNREACH: Refusal.NETWORK_UNREACHABLE,
    errno.ENETDOWN: Refusal.NETWORK_UNREACHABLE,
    errno.EADDRNOTAVAIL: Refusal.NETWORK_UNREACHABLE,
    errno.EAFNOSUPPORT: Refusal.NETWORK_UNREACHABLE,
    errno.EACCES: Refusal.BLOCKED,
    WINSOCK_BASE + errno.EACCES: Refusal.BLOCKED,  # by Windows' firewall
    errno.EPERM: Refusal.BLOCKED,
    errno.EMSGSIZE: Refusal.UNSUPPORTED,
    errno.EMFILE: Refusal.OVERLOADED,
    errno.ENFILE: Refusal.OVERLOADED,
    errno.ENOBUFS: Refusal.OVERLOADED,
    errno.ENOMEM: Refusal.OVERLOADED,
}

MAX_DATAGRAM: Final = 65535
READS_PER_TURN: Final = 32  # so that one busy link cannot starve the loop


def refusal_for(code: int | None, what: str) -> Refused:
    code = code or errno.EHOSTUNREACH
    refusal = _REFUSALS.get(code, Refusal.HOST_UNREACHABLE)
    return Refused(refusal, f"{what}: {describe_errno(code).lower()}")


def open_socket(family: int, kind: int, mark: int | None, device: str = "") -> socket.socket:
    try:
        sock = socket.socket(family, kind)
    except OSError as error:
        raise refusal_for(error.errno, "cannot open a socket") from None
    sock.setblocking(False)
    if mark is not None:
        try:
            set_mark(sock, mark)
        except OSError as error:
            # Unmarked, it would come back in through our own TUN.
            sock.close()
            raise Refused(Refusal.UNSUPPORTED, f"cannot mark a socket: {error.strerror}") from None
    if device:
        try:
            bind_to_link(sock, device)
        except OSError as error:
            sock.close()
            raise Refused(Refusal.NODE_DOWN, f"cannot use {device}: {error.strerror}") from None
    return sock


def socket_address(host: str, port: int) -> SocketAddress:
    """Refuses names, which the socket module would hand to the system's resolver."""
    address, _, zone = host.partition("%")
    try:
        socket.inet_pton(family_of(address), address)
    except (OSError, ValueError):
        raise Refused(Refusal.UNSUPPORTED, f"{printable(host)} is not an address") from None
    if not zone or ":" not in address:
        return address, port
    try:
        index = int(zone) if zone.isdecimal() and len(zone) < 10 else socket.if_nametoindex(zone)
    except (OSError, ValueError):
        message = f"there is no interface {printable(zone)}"
        raise Refused(Refusal.NETWORK_UNREACHABLE, message) from None
    return address, port, 0, index


async def connect_tcp(
    hosts: Sequence[str],
    port: int,
    mark: int | None,
    timeout: float = CONNECT_TIMEOUT,
    device: str = "",
    source: str = "",
) -> tuple[socket.socket, str]:
    """Races the addresses, without tasks, and returns the first connection and its host."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + timeout
    untried = _alternate_families(hosts)
    attempts: dict[socket.socket, str] = {}
    failure: Refused | None = None
    try:
        while untried or attempts:
            if untried:
                host = untried.pop(0)
                try:
                    attempts[_begin_connect(host, port, mark, device, source)] = host
                except Refused as refused:
                    failure = _more_telling(failure, refused)
                    continue
            racing = len(attempts)
            # A nearby peer has often answered already, which saves a turn of the loop.
            for wait in (False, True):
                if wait:
                    left = deadline - clock()
                    if left <= 0:
                        raise refusal_for(errno.ETIMEDOUT, show_endpoint(hosts[0], port))
                    pause = min(left, ATTEMPT_DELAY) if untried else left
                    await any_writable([sock.fileno() for sock in attempts], pause)
                for sock in list(attempts):
                    if _is_connected(sock):
                        return sock, attempts.pop(sock)
                    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        endpoint = show_endpoint(attempts.pop(sock), port)
                        failure = _more_telling(failure, refusal_for(code, endpoint))
                        sock.close()
                if len(attempts) < racing:
                    break
        raise failure or Refused(Refusal.NO_SUCH_NAME, "there is no address to connect to")
    finally:
        for sock in attempts:
            sock.close()


def _alternate_families(hosts: Sequence[str]) -> list[str]:
    if len(hosts) < 2:
        return list(hosts)
    preferred = family_of(hosts[0])
    first = [host for host in hosts if family_of(host) == preferred]
    second = [host for host in hosts if family_of(host) != preferred]
    return [host for host in chain(*zip_longest(first, second)) if host][:MAX_ATTEMPTS]


def start_connect(sock: socket.socket, address: SocketAddress) -> int:
    """`connect_ex`, kept out of the TUN."""
    try:
        uplinks.aim(sock, address[0])
    except OSError:  # the link has just gone
        return errno.ENETDOWN
    return sock.connect_ex(address)


def _begin_connect(
    host: str, port: int, mark: int | None, device: str, source: str
) -> socket.socket:
    address = socket_address(host, port)
    sock = open_socket(family_of(host), socket.SOCK_STREAM, mark, device)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        if source:
            sock.bind((source, 0))
        code = start_connect(sock, address)
    except OSError as error:
        code = error.errno or errno.EADDRNOTAVAIL
    if code not in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
        sock.close()
        raise refusal_for(code, show_endpoint(host, port))
    return sock


def _is_connected(sock: socket.socket) -> bool:
    # Windows names the peer while the dial is still pending.
    if sys.platform == "win32" and not select.select([], [sock.fileno()], [], 0)[1]:
        return False
    try:
        sock.getpeername()
    except OSError:
        return False
    return True


def _more_telling(earlier: Refused | None, later: Refused) -> Refused:
    """That one address family has no route says the least about the destination."""
    return later if earlier is None or earlier.refusal is Refusal.NETWORK_UNREACHABLE else earlier


class SocketLink(ABC):
    """What every UDP link shares: a socket that the event loop reads until it is closed."""

    def __init__(self, sock: socket.socket, on_datagram: DatagramHandler) -> None:
        self._socket = sock
        self._on_datagram = on_datagram
        self._loop = asyncio.get_running_loop()
        self.closed = False
        self._give_back: Callable[[int], None] | None = None
        self._loop.add_reader(sock.fileno(), self._read)

    def lend(self, borrow: Borrow, give_back: Callable[[int], None]) -> int | None:
        """Lets a faster reader have the socket until the link closes. Returns its descriptor."""
        descriptor = self._socket.fileno()
        if self._give_back is None:
            if self.closed or not borrow(descriptor, self._returned):
                return None
            self._loop.remove_reader(descriptor)
            self._give_back = give_back
        return descriptor

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._give_back is not None:
                self._give_back(self._socket.fileno())
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    @abstractmethod
    def _received(self, datagram: bytes, sender: SocketAddress) -> None: ...

    def _returned(self, datagram: bytes, host: str, port: int) -> None:
        self._received(datagram, (host, port))

    def _read(self) -> None:
        for _ in range(READS_PER_TURN):
            try:
                datagram, sender = self._socket.recvfrom(MAX_DATAGRAM)
            except OSError:  # drained, closed by the handler, or an ICMP error that is now cleared
                return
            self._received(datagram, sender)


class CheckedLink:
    """Lets `check` refuse each destination."""

    def __init__(self, link: DatagramLink, check: Callable[[str], None]) -> None:
        self._link, self._check = link, check

    @property
    def closed(self) -> bool:
        return self._link.closed

    def send(self, payload: bytes, host: str, port: int) -> None:
        self._check(host)
        self._link.send(payload, host, port)

    def close(self) -> None:
        self._link.close()


def drop_or_refuse(error: OSError, host: str, port: int) -> None:
    """A full buffer or an earlier datagram's ICMP error costs one datagram; the rest last."""
    if not isinstance(error, BlockingIOError | ConnectionError) and error.errno != errno.ENOBUFS:
        raise refusal_for(error.errno, printable(show_endpoint(host, port))) from None
