"""The loads of `bench.scaling` that need many sockets or addresses. Run inside a namespace."""

import resource
import socket
import struct
import sys
import threading
from ipaddress import IPv4Address

from bench.network import DNS_PORT, PLAIN_PORT, SITE

ZONE, ZONE_PORT = "learned.example", 5353
_FIRST_ADDRESS = IPv4Address("198.19.0.1")  # of the benchmarking range, and never contacted
_TIMEOUT = 10
_IN_FLIGHT = 16


def _datagram_socket() -> socket.socket:
    made = socket.socket(type=socket.SOCK_DGRAM)
    made.settimeout(_TIMEOUT)
    return made


def hold_mappings(count: int) -> list[socket.socket]:
    """Each socket has one datagram echoed."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    sockets = [_datagram_socket() for _ in range(count)]
    for each in sockets:
        each.sendto(bytes(64), (SITE, PLAIN_PORT))
        each.recv(2048)
    return sockets


def learn_addresses(count: int) -> None:
    """Asks the daemon for as many names, and is the server that gives each its own address."""
    server, client = _datagram_socket(), _datagram_socket()
    server.bind(("127.0.0.1", ZONE_PORT))

    def answer() -> None:
        while True:
            query, asker = server.recvfrom(2048)
            question = query[12 : query.index(0, 12) + 5]
            address = _FIRST_ADDRESS + int(question[1 : 1 + question[0]])
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 3600, 4) + address.packed
            header = query[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0)
            server.sendto(header + question + record, asker)

    threading.Thread(target=answer, daemon=True).start()
    for number in range(count):
        labels = [str(number), *ZONE.split("."), ""]
        name = b"".join(bytes([len(label)]) + label.encode() for label in labels)
        query = struct.pack("!6H", number, 0x100, 1, 0, 0, 0) + name + b"\0\1\0\1"
        client.sendto(query, ("127.0.0.1", DNS_PORT))
        if number >= _IN_FLIGHT:
            client.recv(2048)
    for _ in range(min(count, _IN_FLIGHT)):
        client.recv(2048)


if __name__ == "__main__":
    held = {"udp": hold_mappings, "learn": learn_addresses}[sys.argv[1]](int(sys.argv[2]))
    print("done", flush=True)
    sys.stdin.read()
