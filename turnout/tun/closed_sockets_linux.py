"""Takes its verdict from a UDP flow when the socket that it was judged for closes.

Conntrack knows a flow by its ports alone, and outlives the socket. The next program to use that
port would inherit the verdict. The kernel reports each closed socket, and a thread acts on that,
so that a busy event loop cannot delay it. The report still takes a moment, so a flow's first few
datagrams are also queued, and their socket is looked up.
"""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from turnout.apps.owners.sockets_linux import ExactSockets
from turnout.apps.process_model import Socket
from turnout.core import marks
from turnout.core.verdict import DIRECT
from turnout.ext.packets import Packet
from turnout.firewall.conntrack_linux import Conntrack, Ends, Tracked
from turnout.router.flow import Flow
from turnout.router.local import is_ours

log = logging.getLogger(__name__)

MAX_WATCHED = 65_536  # flows; beyond that, the oldest lose their verdict and are judged again
MAX_ENDED = 1024
RETRY_SECONDS = 0.1

_SOCK_DIAG = 4
_UDP_DESTROYED = 1 << 1 | 1 << 3  # the groups for IPv4 and IPv6
_PORT = struct.Struct("!20xH")
_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 1 << 20
_REPORTS_PER_TURN = 256  # the event loop may be waiting for the lock


class Sender(Enum):
    SAME = auto()
    SAME_AND_DIRECT = auto()
    OTHER = auto()
    # Another socket has the port, but this may be the last datagram of the old one, which was not
    # direct. If the old one is reported while the datagram is held, it is not.
    UNSURE = auto()
    # The flow is direct and no socket has the port. The same test tells whose datagram it is.
    CLOSED = auto()
    BARRED = auto()  # a closed socket's verdict could not be revoked yet


class _Watched(NamedTuple):
    socket: Socket | None
    is_direct: bool
    link: int


def needs_watching(flow: Flow) -> bool:
    """Whether it is this machine's UDP, and another socket could get another verdict."""
    is_udp = flow.transport == "udp" and flow.protocol is None
    return is_udp and flow.is_local and flow.depends_on_socket


class ClosedSockets:
    def __init__(self, on_ended: Callable[[Tracked], None]) -> None:
        self._on_ended = on_ended
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()  # for the flows and for the netlink sockets
        self._flows: dict[int, dict[Ends, _Watched]] = {}  # by the socket's port
        self._count = 0
        # The last datagrams of these flows may yet leave a tunnel's verdict on them.
        self._ended: dict[Ends, None] = {}
        self._unrevoked: set[Ends] = set()
        self._resources = contextlib.ExitStack()
        self._conntrack = self._resources.enter_context(contextlib.closing(Conntrack()))
        self._sockets = self._resources.enter_context(contextlib.closing(ExactSockets()))
        self._reports = self._resources.enter_context(
            socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG)
        )
        self._stopper = os.eventfd(0, os.EFD_CLOEXEC)
        self._resources.callback(os.close, self._stopper)
        self._is_listening = False

    def socket_of(self, flow: Flow) -> Socket | None:
        """The one that has a UDP flow's port now."""
        with self._lock:
            return self._socket_of(_ends_of(flow), flow.link)

    def judged_socket(self, packet: Packet) -> Socket | None:
        """The one that a datagram's flow is watched for."""
        watched = self._watched(Ends(packet.protocol, *packet.ends))
        return watched.socket if watched else None

    def watch(self, flow: Flow, sender: Socket | None) -> None:
        """Call it while a packet of the flow is held, since that delays its socket's report.

        A `sender` that has closed does not displace another, whose verdict may stay on the flow.
        """
        if not self._is_listening:
            self._listen()
        ends = _ends_of(flow)
        with self._lock:
            flows = self._flows.setdefault(ends.source_port, {})
            self._count += ends not in flows
            if sender is not None or ends not in flows:
                flows[ends] = _Watched(sender, flow.route == DIRECT, flow.link)
            if self._count > MAX_WATCHED:
                oldest_port = next(iter(self._flows.values()))
                self._forget(next(iter(oldest_port)))

    def watch_older(self, flow: Flow) -> None:
        """Watches a flow that has left the queue, or revokes it if its socket has gone since."""
        if flow.transport != "udp":
            return
        flow.is_local = flow.is_local or is_ours(flow.client[0])
        if not needs_watching(flow):
            return
        ends, sender = _ends_of(flow), flow.sender
        has_no_owner = flow.owner_keys is not None and flow.owner is None
        if sender is None and not (flow.was_queued or has_no_owner):
            sender = self.socket_of(flow)
        if (watched := self._watched(ends)) is None:
            self.watch(flow, sender)
        with self._lock:
            if watched is not None and watched.socket != sender:
                self._revoke_or_bar(ends)
            elif watched is None and not self._is_open(ends):
                self._forget(ends)

    def sender_of(self, packet: Packet) -> Sender:
        """Compares the port's socket with the judged one, and revokes a stale direct flow."""
        ends = Ends(packet.protocol, *packet.ends)
        with self._lock:
            if watched := self._watched(ends):
                current = self._socket_of(ends, watched.link)
                # One that has closed is not reported while its last datagram is held.
                if current is None and watched.is_direct:
                    self._take_reports()  # which the thread may be late for
                    if self._watched(ends):
                        return Sender.CLOSED
                elif current in (watched.socket, None):
                    return Sender.SAME_AND_DIRECT if watched.is_direct else Sender.SAME
                elif not watched.is_direct:
                    return Sender.UNSURE
                else:
                    self._forget(ends)
            elif ends in self._ended:
                self._revoke_or_bar(ends)
            return Sender.BARRED if ends in self._unrevoked else Sender.OTHER

    def leave_alone(self, flow: Flow) -> None:
        """Keeps a verdict that holds for any socket from being taken for an ended flow's."""
        with self._lock:
            self._ended.pop(_ends_of(flow), None)

    def revoke(self, flow: Flow) -> None:
        """Has the flow's next datagram judged in the queue."""
        with self._lock:
            self._forget(_ends_of(flow))

    def close(self) -> None:
        self._unrevoked.clear()
        self._resources.close()

    def _watched(self, ends: Ends) -> _Watched | None:
        return self._flows.get(ends.source_port, {}).get(ends)

    def _socket_of(self, ends: Ends, link: int) -> Socket | None:
        """One that is bound to the link comes second, as it does in the search for the owner."""
        find = functools.partial(self._sockets.find, "udp", ends[1:3], ends[3:])
        try:
            return find() or (find(link) if link else None)
        except OSError:  # taken for closed, which revokes its verdict
            return None

    def _is_open(self, ends: Ends) -> bool:
        watched = self._watched(ends)
        if watched is None or watched.socket is None:
            return False
        return watched.socket == self._socket_of(ends, watched.link)

    def _listen(self) -> None:
        """Only once it is needed, since it slows the closing of every UDP socket a little."""
        with contextlib.suppress(PermissionError):  # in a user namespace
            self._reports.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        if not self._reports.getsockname()[1]:
            self._reports.bind((0, _UDP_DESTROYED))
        thread = threading.Thread(target=self._read, name="closed sockets", daemon=True)
        thread.start()
        self._is_listening = True
        self._resources.callback(thread.join)
        self._resources.callback(os.eventfd_write, self._stopper, 1)

    def _read(self) -> None:
        poller = select.poll()
        poller.register(self._reports, select.POLLIN)
        poller.register(self._stopper, select.POLLIN)
        while self._stopper not in dict(poller.poll()):
            with self._lock:
                self._take_reports()

    def _take_reports(self) -> None:
        for _ in range(_REPORTS_PER_TURN):
            try:
                ports = list(_PORT.unpack_from(self._reports.recv(4096, socket.MSG_DONTWAIT)))
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    log.warning("cannot tell which UDP sockets have closed: %s", error.strerror)
                ports = list(self._flows)  # reports were lost, so any may have closed
            for port in ports:
                for ends in list(self._flows.get(port, ())):
                    # A newer socket's verdict may be on its way to the kernel, so it stays watched.
                    (self._revoke_or_bar if self._is_open(ends) else self._forget)(ends)

    def _forget(self, ends: Ends) -> None:
        flows = self._flows.get(ends.source_port, {})
        self._count -= flows.pop(ends, None) is not None
        if not flows:
            self._flows.pop(ends.source_port, None)
        self._ended[ends] = self._ended.pop(ends, None)
        if len(self._ended) > MAX_ENDED:
            del self._ended[next(iter(self._ended))]
        self._revoke_or_bar(ends)

    def _revoke_or_bar(self, ends: Ends) -> None:
        try:
            self._revoke(ends)
        except OSError as error:
            if not self._unrevoked:
                log.warning("cannot end the flow of a closed UDP socket: %s", error.strerror)
                self._loop.call_soon_threadsafe(self._loop.call_later, RETRY_SECONDS, self._retry)
            self._unrevoked.add(ends)

    def _retry(self) -> None:
        with self._lock:
            for ends in list(self._unrevoked):
                with contextlib.suppress(OSError):
                    self._revoke(ends)
                    self._unrevoked.remove(ends)
            if self._unrevoked:
                self._loop.call_later(RETRY_SECONDS, self._retry)

    def _revoke(self, ends: Ends) -> None:
        tracked = self._conntrack.get(ends)
        if tracked is None or tracked.mark not in (marks.DIRECT, marks.ASK, *marks.EXITS):
            return
        self._conntrack.revoke(tracked)
        if tracked.mark == marks.DIRECT and not tracked.translated:  # it will have no ending
            self._loop.call_soon_threadsafe(self._on_ended, tracked)


def _ends_of(flow: Flow) -> Ends:
    return Ends(socket.IPPROTO_UDP, *flow.client, flow.host, flow.port)
