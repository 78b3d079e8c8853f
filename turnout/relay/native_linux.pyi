import socket
from collections.abc import Callable

from turnout.fastpath.interface import Acceptor

class NativeLink:
    @property
    def sent(self) -> int: ...
    @property
    def received(self) -> int: ...
    def close(self) -> None: ...

class NativeRelay:
    @property
    def acceptor(self) -> Acceptor: ...
    def join(
        self,
        client: socket.socket,
        upstream: socket.socket,
        to_upstream: bytes,
        to_client: bytes,
        done: Callable[[], None],
    ) -> NativeLink: ...
    def close(self) -> None: ...
