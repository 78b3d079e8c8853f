"""Programs that never stop trying to get out, and a view of the kernel's tables."""

import contextlib
import json
import socket
import threading

import dns.message

from tests.lab.clients import family_of
from tests.lab.plan import DIRECT_RESOLVER, ROUTER, ROUTER_LINK_LOCAL, Port
from tests.waiting import eventually

RESOLVERS = (*ROUTER, DIRECT_RESOLVER)
_PINGS = {
    socket.AF_INET: (socket.IPPROTO_ICMP, b"\x08\x00\xf7\xfe\x00\x01\x00\x00"),
    socket.AF_INET6: (socket.IPPROTO_ICMPV6, b"\x80\x00\x00\x00\x00\x01\x00\x00"),
}
_ROUND_SECONDS = 0.03


def _send(address, port, payload=b"?", kind=socket.SOCK_DGRAM, protocol=0, link=None):
    with socket.socket(family_of(address), kind, protocol) as sender, contextlib.suppress(OSError):
        sender.setblocking(False)
        if link:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.encode())
        if kind == socket.SOCK_STREAM:
            sender.connect((address, port))
        else:
            sender.sendto(payload, (address, port))


def knock(machine, *addresses, link=None):
    """One SYN, one datagram and one ping to each address, with no wait for an answer."""
    with machine.entered():
        for address in addresses:
            protocol, ping = _PINGS[family_of(address)]
            _send(address, Port.ECHO, kind=socket.SOCK_STREAM, link=link)
            _send(address, Port.ECHO, link=link)
            _send(address, 0, ping, socket.SOCK_RAW, protocol, link)


def ask_around(machine, name):
    """One query to each resolver, the link-local one among them."""
    query = dns.message.make_query(name, "A").to_wire()
    with machine.entered():
        for resolver in RESOLVERS:
            _send(resolver, 53, query)
        _send(ROUTER_LINK_LOCAL, 53, query, link="eth0")


class Probe:
    """While entered, starts new flows and queries, and keeps sending on the open sockets."""

    def __init__(self, machine, addresses, name, open_sockets=()):
        self._machine, self._addresses, self._name = machine, addresses, name
        self._open_sockets = open_sockets
        self._rounds = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_exception):
        self._stopping.set()
        self._thread.join()

    def sweep(self):
        """Waits until the probe has tried everything a few more times."""
        goal = self._rounds + 4
        eventually(lambda: self._rounds >= goal, "the probe has gone round")

    def _run(self):
        for each in self._open_sockets:
            each.setblocking(False)
        while not self._stopping.wait(_ROUND_SECONDS):
            knock(self._machine, *self._addresses)
            ask_around(self._machine, self._name)
            for each in self._open_sockets:
                with contextlib.suppress(OSError):
                    each.send(b"x")
            self._rounds += 1


def held(machine, name="bypass", table="turnout_guard"):
    """The seconds left to each address in a learned set, as the kernel tells them."""
    listing = json.loads(machine.run("nft", "--json", "list", "table", "inet", table))
    sets = [each["set"] for each in listing["nftables"] if "set" in each]
    return {
        element["elem"]["val"]: element["elem"]["expires"]
        for each in sets
        if each["name"] in (name + "4", name + "6")
        for element in each.get("elem", ())
    }
