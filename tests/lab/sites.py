"""The lab's sites. `plan.Port` says what each does."""

import asyncio
import datetime
import hashlib
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.lab.plan import PAUSE, Port


def serve_sites(services, folder):
    tls = _self_signed(folder / "site.pem")
    services.tcp(Port.BANNER, _banner)
    services.tcp(Port.HTTP, _http)
    services.tcp(Port.TLS, _http, tls)
    services.tcp(Port.ECHO, _echo)
    services.tcp(Port.SLOW, _slow)
    services.tcp(Port.BULK, _bulk)
    services.tcp(Port.COVER, _hang_up, tls)
    for port in (Port.ECHO, Port.TLS):
        services.udp(port, lambda seen, payload: seen.line() + payload)


def _self_signed(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=lab.example")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + builder.sign(key, hashes.SHA256()).public_bytes(pem)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


async def _banner(seen, reader, writer):
    writer.write(seen.line())
    await reader.readline()


async def _http(seen, reader, writer):
    body = seen.line()
    while await reader.readuntil(b"\r\n\r\n"):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


async def _echo(seen, reader, writer):
    while await reader.readline():
        writer.write(seen.line())
    await asyncio.sleep(PAUSE)
    writer.write(seen.line())


async def _slow(seen, reader, writer):
    await reader.readline()
    await asyncio.sleep(PAUSE)
    writer.write(seen.line())


async def _bulk(seen, reader, writer):
    data = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
    writer.write(seen.line() + hashlib.sha256(data).digest() + data)
    await reader.readline()


async def _hang_up(seen, reader, writer):
    """Xray's REALITY server serves nobody until its first visit to the cover site has ended."""
