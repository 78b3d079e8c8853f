"""UDP flows of one exchange each, with the load generator's server."""

import contextlib
import socket
from collections import Counter, defaultdict

from tests.lab.clients import SocksClient, read_exactly

IN_FLIGHT = 32
TIMEOUT = 10.0
_PAYLOAD = bytes(64)
_SOURCE = slice(8, 12)  # where the server writes the address that it saw
# Under each target. A port that came round again would be a flow that the kernel still knows.
_unused_ports = defaultdict(lambda: iter(range(1100, 65536)))


def by_gateway(machine, target, source, count):
    def send(exits, sender):
        for port in _unused_ports[target]:
            with contextlib.suppress(OSError):  # it is taken
                sender.bind(("", port))
                break
        sender.sendto(_PAYLOAD, target)

    return _flood(machine, source, count, send)


def by_socks(machine, target, source, count):
    """Each flow has an association of its own."""
    header = b"\0\0\0\1" + socket.inet_aton(target[0]) + target[1].to_bytes(2)

    def send(exits, sender):
        proxy = "127.0.0.1", SocksClient.default_port
        control = exits.enter_context(socket.create_connection(proxy, TIMEOUT))
        control.sendall(b"\5\1\0" + b"\5\3\0\1" + bytes(6))
        port = int.from_bytes(read_exactly(control, 12)[-2:])
        sender.sendto(header + _PAYLOAD, (proxy[0], port))

    return _flood(machine, source, count, send)


def _flood(machine, source, count, send):
    tally = Counter(ok=0, misrouted=0)
    with machine.entered():
        for start in range(0, count, IN_FLIGHT):
            with contextlib.ExitStack() as exits:
                senders = [_fresh_socket(exits) for _ in range(min(IN_FLIGHT, count - start))]
                for sender in senders:
                    send(exits, sender)
                for sender in senders:
                    with contextlib.suppress(TimeoutError):
                        seen = sender.recv(200)[-len(_PAYLOAD) :][_SOURCE]
                        tally["ok" if seen == socket.inet_aton(source) else "misrouted"] += 1
    return tally


def _fresh_socket(exits):
    sender = exits.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    sender.settimeout(TIMEOUT)
    return sender
