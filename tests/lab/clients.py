"""The ways in which a program reaches the network, behind one interface."""

import base64
import hashlib
import http.client
import ipaddress
import random
import socket
import ssl
from typing import NamedTuple

import dns.message
import dns.query

from tests.lab.machine import TIMEOUT
from tests.lab.plan import ROUTER, Port, Seen

REFUSED = "refused"


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_address(host):
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def read_exactly(connection, size):
    data = bytearray()
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise ConnectionAbortedError(f"closed after {len(data)} of {size} bytes")
        data += chunk
    return bytes(data)


def read_through(connection, end):
    data = b""
    while not data.endswith(end):
        data += read_exactly(connection, 1)
    return data


def read_seen(connection):
    return Seen.parse(read_through(connection, b"\n"))


def route_of(connection):
    """The route of a connection to the echo port, or REFUSED once it has ended."""
    try:
        connection.sendall(b"\n")
        return read_seen(connection).route
    except ConnectionError:
        return REFUSED


def trusting_tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def http_get(connection, host, target="/"):
    connection.sendall(f"GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        body = response.read()
    if response.status != 200:
        raise ConnectionRefusedError(f"HTTP {response.status}")
    return Seen.parse(body)


def addresses_in(reply):
    return [item.address for rrset in reply.answer for item in rrset if hasattr(item, "address")]


class Echo(NamedTuple):
    sender: str
    seen: Seen
    payload: bytes


class Datagrams:
    """One UDP socket that reaches both families."""

    def __init__(self, machine):
        self.socket = machine.socket(socket.AF_INET6, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)

    def send(self, address, payload=b"?", port=Port.ECHO):
        try:
            self.socket.sendto(payload, (address if ":" in address else f"::ffff:{address}", port))
        except PermissionError:  # how a local firewall's drop looks to the sender
            return

    def receive(self):
        """The next datagram, as (sender's address, sender's port, payload)."""
        payload, (address, port, *_) = self.socket.recvfrom(65535)
        return address.removeprefix("::ffff:"), port, payload

    def echo(self):
        sender, _, data = self.receive()
        line, _, payload = data.partition(b"\n")
        return Echo(sender, Seen.parse(line), payload)

    def resolve(self, name, resolver):
        self.send(resolver, dns.message.make_query(name, "A").to_wire(), 53)
        sender, port, reply = self.receive()
        assert (sender, port) == (resolver, 53)
        return addresses_in(dns.message.from_wire(reply))

    def route(self, address):
        self.send(address)
        echo = self.echo()
        assert echo.sender == echo.seen.destination == address
        return echo.seen.route


class Client:
    """A program that knows of no proxy. Only the gateway can steer it."""

    resolver = ROUTER.v4, 53

    def __init__(self, machine):
        self.machine = machine

    def dial(self, address, port):
        connection = self.machine.socket(family_of(address))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.connect((address, port))
        return connection

    def connect(self, host, port=Port.ECHO):
        if not is_address(host):
            addresses = self.resolve(host)
            if not addresses:
                raise ConnectionRefusedError(f"{host} has no address")
            host = addresses[0]
        return self.dial(host, port)

    def datagrams(self):
        return Datagrams(self.machine)

    def query(self, name, kind="A", *, tcp=False, payload=None):
        """The resolver's reply. `payload` turns EDNS on and advertises that size."""
        query = dns.message.make_query(name, kind, use_edns=payload is not None, payload=payload)
        address, port = self.resolver
        with self.machine.entered():
            return (dns.query.tcp if tcp else dns.query.udp)(query, address, TIMEOUT, port)

    def resolve(self, name, kind="A"):
        return addresses_in(self.query(name, kind))

    def route(self, host):
        """The route of a new TCP connection, or REFUSED. One that hangs is an error."""
        try:
            with self.connect(host) as connection:
                return route_of(connection)
        except TimeoutError:
            raise
        except OSError:
            return REFUSED

    def https(self, host, name=None):
        """Fetches a page from `host`, presenting `name` in the handshake if that differs."""
        connection = self.connect(host, Port.TLS)
        with trusting_tls().wrap_socket(connection, server_hostname=name or host) as secured:
            return http_get(secured, name or host)

    def bulk(self, host, size=4 << 20):
        """Moves `size` bytes each way, checks them, and returns the route."""
        data = random.Random(size).randbytes(size)
        with self.connect(host, Port.BULK) as connection:
            connection.sendall(size.to_bytes(4) + data)
            seen = read_seen(connection)
            uploaded = read_exactly(connection, 32)
            downloaded = hashlib.sha256(read_exactly(connection, size)).digest()
        assert uploaded == downloaded == hashlib.sha256(data).digest()
        return seen.route


class ProxyClient(Client):
    """A program set to use one of Turnout's ports, and Turnout's DNS port."""

    resolver = "127.0.0.1", 1053
    default_port: int

    def __init__(self, machine, address="127.0.0.1", port=None, login=None):
        super().__init__(machine)
        self.proxy = address, port or self.default_port
        self.login = login


class ConnectClient(ProxyClient):
    default_port = 8080

    def connect(self, host, port=Port.ECHO):
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if self.login:
            token = base64.b64encode(":".join(self.login).encode()).decode()
            lines.append(f"Proxy-Authorization: Basic {token}")
        connection = self.dial(*self.proxy)
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        head = read_through(connection, b"\r\n\r\n")
        if head.split()[1] != b"200":
            raise ConnectionRefusedError(head.splitlines()[0].decode())
        return connection


def _counted(text):
    return bytes([len(text)]) + text.encode()


def _socks_address(host, port):
    if not is_address(host):
        return b"\x03" + _counted(host) + port.to_bytes(2)
    packed = ipaddress.ip_address(host).packed
    return (b"\x01" if len(packed) == 4 else b"\x04") + packed + port.to_bytes(2)


_ADDRESS_SIZES = {1: 4, 4: 16}


class SocksClient(ProxyClient):
    default_port = 1080

    def _request(self, command, host, port):
        connection = self.dial(*self.proxy)
        method = 2 if self.login else 0
        connection.sendall(bytes([5, 1, method]))
        if read_exactly(connection, 2) != bytes([5, method]):
            raise ConnectionRefusedError("SOCKS method refused")
        if self.login:
            connection.sendall(b"\x01" + b"".join(map(_counted, self.login)))
            if read_exactly(connection, 2)[1]:
                raise ConnectionRefusedError("SOCKS login refused")
        connection.sendall(bytes([5, command, 0]) + _socks_address(host, port))
        _, code, _, kind = read_exactly(connection, 4)
        if code:
            raise ConnectionRefusedError(f"SOCKS reply {code}")
        bound = str(ipaddress.ip_address(read_exactly(connection, _ADDRESS_SIZES[kind])))
        return connection, (bound, int.from_bytes(read_exactly(connection, 2)))

    def connect(self, host, port=Port.ECHO):
        return self._request(1, host, port)[0]

    def datagrams(self):
        return SocksDatagrams(self.machine, *self._request(3, "0.0.0.0", 0))


class SocksDatagrams(Datagrams):
    def __init__(self, machine, control, relay):
        super().__init__(machine)
        self.control = control
        self.relay = relay

    def send(self, address, payload=b"?", port=Port.ECHO):
        relay_address, relay_port = self.relay
        super().send(relay_address, bytes(3) + _socks_address(address, port) + payload, relay_port)

    def receive(self):
        _, _, data = super().receive()
        end = 4 + _ADDRESS_SIZES[data[3]]
        sender = str(ipaddress.ip_address(data[4:end]))
        return sender, int.from_bytes(data[end : end + 2]), data[end + 2 :]


INGRESSES = {"socks": SocksClient, "connect": ConnectClient, "gateway": Client}
