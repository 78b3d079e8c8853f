"""DNS servers on loopback, and routes whose dialers reach nothing else."""

import asyncio
import contextlib
import datetime
import ipaddress
import socket
import ssl

import dns.message
import dns.rcode
import dns.rrset
import h2.config
import h2.connection
import h2.events
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from turnout.config.model import DnsServer, DnsSettings
from turnout.core.protocols import NameRoute, Refusal, Refused, Stream
from turnout.dns.resolver import NameResolver
from turnout.dns.system import SystemPaths

SOA = "example. 300 SOA ns.example. admin.example. 1 1 1 1 30"


def record(text):
    name, ttl, kind, data = text.split(None, 3)
    return dns.rrset.from_text(name, int(ttl), "IN", kind, data)


def values(reply):
    return [rdata.to_text() for rrset in reply.answer for rdata in rrset]


class Upstream(asyncio.DatagramProtocol):
    """Gives every A query `address`, unless `answers` has records for the name and type."""

    def __init__(self, address):
        self.address = address
        self.answers, self.authority, self.delays = {}, [], {}
        self.rcode = dns.rcode.NOERROR
        self.silent = self.hangs_up = self.old = False
        self.forge, self.age, self.flags = None, 0, 0
        self.queries, self.ports, self.protocols, self.writers = [], [], [], []

    @property
    def names(self):
        return [query.question[0].name.to_text(True) for query in self.queries]

    def server(self, scheme="udp", host="127.0.0.1", **more):
        return DnsServer(scheme, host, self.port, **more)

    def reply(self, wire):
        query = dns.message.from_wire(wire)
        self.queries.append(query)
        reply = dns.message.make_response(query, recursion_available=True)
        reply.set_rcode(dns.rcode.FORMERR if self.old and query.edns >= 0 else self.rcode)
        reply.flags |= self.flags
        name, kind = query.question[0].name.to_text(True), query.question[0].rdtype.name
        default = [f"{name}. 60 A {self.address}"] if kind == "A" and not self.rcode else []
        reply.answer = [record(text) for text in self.answers.get((name, kind), default)]
        reply.authority = [record(text) for text in self.authority]
        return reply

    def datagram_received(self, data, peer):
        self.ports.append(peer[1])
        reply = self.reply(data)
        if self.forge:
            self.forge(data, peer)
        if not self.silent:
            wire = reply.to_wire(max_size=1232, prefer_truncation=True)
            delay = self.delays.get(reply.question[0].rdtype.name, 0)
            asyncio.get_running_loop().call_later(delay, self.send, wire, peer)

    def send(self, wire, peer):
        if not self.udp.is_closing():
            self.udp.sendto(wire, peer)

    async def stream(self, reader, writer):
        tls = writer.get_extra_info("ssl_object")
        protocol = tls.selected_alpn_protocol() if tls else None
        self.protocols.append(protocol)
        self.writers.append(writer)
        serve = {None: self.framed, "h2": self.http2, "http/1.1": self.http1}[protocol]
        with contextlib.suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            await serve(reader, writer)
        writer.close()

    async def framed(self, reader, writer):
        while True:
            query = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
            if not self.silent:
                writer.write(self.reply(query).to_wire(max_size=65535, prepend_length=True))
            if self.hangs_up:
                return

    async def http1(self, reader, writer):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"POST /dns-query ")
            length = int(head.split(b"content-length: ")[1].split()[0])
            body = self.reply(await reader.readexactly(length)).to_wire()
            writer.write(b"HTTP/1.1 200 OK\r\nAge: %d\r\n" % self.age)
            writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    async def http2(self, reader, writer):
        http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        http.initiate_connection()
        while data := await reader.read(65536):
            for event in http.receive_data(data):
                if isinstance(event, h2.events.DataReceived):
                    http.acknowledge_received_data(len(event.data), event.stream_id)
                    http.send_headers(event.stream_id, [(":status", "200"), ("age", f"{self.age}")])
                    http.send_data(event.stream_id, self.reply(event.data).to_wire(), True)
            writer.write(http.data_to_send())


class Link(asyncio.DatagramProtocol):
    def __init__(self, on_datagram):
        self.on_datagram = on_datagram
        self.closed = False

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, peer):
        self.on_datagram(data, *peer)

    def send(self, payload, host, port):
        assert host.startswith("127.")
        self.transport.sendto(payload, (host, port))

    def close(self):
        self.closed = True
        self.transport.close()


class LoopbackDialer:
    def __init__(self):
        self.ipv6 = self.udp = self.up = True
        self.dns_servers = ()
        self.links = self.connections = self.suspicions = 0

    def check(self, host, transport):
        if not self.up:
            raise Refused(Refusal.NODE_DOWN, "the node is down")
        if transport == "udp" and not self.udp:
            raise Refused(Refusal.UNSUPPORTED, "no UDP")

    def suspect(self):
        self.suspicions += 1

    async def connect(self, hosts, port):
        assert hosts[0].startswith("127.")
        self.check(hosts[0], "tcp")
        self.connections += 1
        connected = socket.socket()
        connected.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(connected, (hosts[0], port))
        except OSError as error:
            connected.close()
            raise Refused(Refusal.CONNECTION_REFUSED, "connection refused") from error
        return Stream(connected)

    async def open_datagrams(self, on_datagram):
        self.links += 1
        _, link = await asyncio.get_running_loop().create_datagram_endpoint(
            lambda: Link(on_datagram), local_addr=("127.0.0.1", 0)
        )
        return link


class World:
    """A resolver between a `system`, a `direct` and a `tunnel` server; the node is `home`."""

    def __init__(self, folder):
        self.paths = SystemPaths(
            folder / "resolv.conf", folder / "hosts", folder / "uplinks", (folder / "links",)
        )
        self.dialers = {"direct": LoopbackDialer(), "home": LoopbackDialer()}
        self.rules, self.default = {}, "direct"
        self.observed, self.upstreams = [], []

    async def __aenter__(self):
        self.system = await self.upstream("192.168.1.9")
        self.direct = await self.upstream("192.0.2.1")
        self.tunnel = await self.upstream("192.0.2.2")
        self.paths.resolv_conf.write_text(f"nameserver 127.0.0.1:{self.system.port}\n")
        self.resolver = NameResolver(self, self, self.settings(), self.paths)
        return self

    async def __aexit__(self, *_):
        await self.resolver.close()
        for upstream in self.upstreams:
            upstream.udp.close()
            upstream.tcp.close()
            for writer in upstream.writers:
                writer.transport.abort()
        await asyncio.sleep(0.01)

    async def upstream(self, address, tls=None):
        upstream = Upstream(address)
        while True:
            upstream.tcp = await asyncio.start_server(upstream.stream, "127.0.0.1", 0, ssl=tls)
            upstream.port = upstream.tcp.sockets[0].getsockname()[1]
            try:
                upstream.udp, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                    lambda: upstream, local_addr=("127.0.0.1", upstream.port)
                )
            except OSError:
                upstream.tcp.close()
            else:
                self.upstreams.append(upstream)
                return upstream

    def settings(self, **changes):
        servers = {"direct": (self.direct.server(),), "tunnel": (self.tunnel.server(),)}
        return DnsSettings(**servers | changes)

    def configure(self, **changes):
        self.resolver.configure(self.settings(**changes))

    async def route_name(self, name, asker, transport):
        return NameRoute(self.rules.get(name, self.default), name in self.rules)

    def dialer(self, route):
        if route not in self.dialers:
            raise Refused(Refusal.NODE_DOWN, "no node is selected")
        return self.dialers[route]

    async def observe(self, answer):
        self.observed.append(answer)

    async def send(self, wire, transport="udp", source="127.0.0.1"):
        return await self.resolver.answer(wire, (source, 5000), transport)

    async def ask(self, name, kind="A", transport="udp", source="127.0.0.1", **options):
        query = dns.message.make_query(name, kind, **options)
        reply = dns.message.from_wire(await self.send(query.to_wire(), transport, source))
        assert query.is_response(reply)
        return reply


def server_tls(folder, alpn=None):
    """A context for `dns.example` and 127.0.0.1, whose certificate is `folder/cert.pem`."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dns.example")])
    names = [x509.DNSName("dns.example"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    if alpn:
        context.set_alpn_protocols([alpn])
    return context
