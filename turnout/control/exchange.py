"""One request to the daemon, and its reply.

It is HTTP/1.0, so a body comes as it is and ends with the connection. `http.client` would load the
`email` and `ssl` packages, which takes longer than all the rest of a command's own work.
"""

import re
import socket
from collections.abc import Mapping
from typing import BinaryIO

MAX_LINE_BYTES = 8192
MAX_HEADERS = 100


def send_request(
    connection: socket.socket, method: str, target: str, headers: Mapping[str, str], body: bytes
) -> None:
    fields = {"Host": "localhost", **headers}
    if body:
        fields |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
    lines = [f"{method} {target} HTTP/1.0", *(f"{name}: {value}" for name, value in fields.items())]
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)


class Reply:
    """Reads the head at once. A reply that is malformed or cut short raises ConnectionError."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        if not (line := stream.readline(MAX_LINE_BYTES)):
            raise ConnectionError("it closed the connection without a reply")
        if not (start := re.match(rb"HTTP/1\.[01] (\d{3})\s", line)):
            raise ConnectionError("its reply is not HTTP")
        self.status = int(start[1])
        self.headers: dict[str, str] = {}  # by their names in lower case
        for _ in range(MAX_HEADERS):
            if (line := stream.readline(MAX_LINE_BYTES)) == b"\r\n":
                return
            name, value = line.decode("latin-1").partition(":")[::2]
            self.headers[name.lower()] = value.strip()
        raise ConnectionError("the head of its reply has no end")

    def read(self) -> bytes:
        length = self.headers.get("content-length", "")
        if not re.fullmatch(r"[0-9]{1,9}", length):
            return self._stream.read()
        if len(body := self._stream.read(int(length))) < int(length):
            raise ConnectionError("its reply was cut short")
        return body

    def readline(self) -> bytes:
        return self._stream.readline()
