"""Puts whole packets back into the kernel, with the mark that says where they go."""

import contextlib
import errno
import socket

from turnout.core import marks
from turnout.core.addresses import family_of
from turnout.tun import fragments

_SO_BINDTOIFINDEX = 62


class Wire:
    def __init__(self) -> None:
        self._sockets: dict[tuple[socket.AddressFamily, int, bool], socket.socket] = {}
        self._socket(socket.AF_INET, marks.REPLY)  # fails now, not later, without CAP_NET_RAW

    def send(self, packet: bytes, destination: str, mark: int, link: int = 0) -> bool:
        """False if there is no route. Any other loss is left to the sender, as on any link.

        With the index of a `link`, the packet leaves by that one.
        """
        try:
            raw = self._socket(family_of(destination), mark, is_bound=bool(link))
            if link:
                raw.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, link)
            try:
                raw.sendto(packet, (destination, 0))
            except OSError as error:
                if error.errno != errno.EMSGSIZE:
                    raise
                for piece in fragments.split(packet):
                    raw.sendto(piece, (destination, 0))
        except OSError as error:
            return error.errno not in (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL)
        return True

    def reply(self, packet: bytes, client: str) -> None:
        self.send(packet, client, marks.REPLY)

    def close(self) -> None:
        for raw in self._sockets.values():
            raw.close()

    def _socket(
        self, family: socket.AddressFamily, mark: int, is_bound: bool = False
    ) -> socket.socket:
        raw = self._sockets.get((family, mark, is_bound))
        if raw is None:
            with contextlib.ExitStack() as on_failure:
                raw = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW)
                on_failure.enter_context(raw)
                raw.setblocking(False)
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
                on_failure.pop_all()
            self._sockets[family, mark, is_bound] = raw
        return raw
