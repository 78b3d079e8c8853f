"""The self-signed certificate that paired devices see. It is made once, and kept."""

import datetime
import hashlib
import ipaddress
import os
import ssl
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from turnout.core.errors import Failure
from turnout.storage.private import read_private, write_private

VERSION = 1
# Not from the clock, which is far off on a router that has just booted.
_VALID = [datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (2020, 2099)]


class Certificate(NamedTuple):
    context: ssl.SSLContext
    fingerprint: str


class _Stored(msgspec.Struct):
    version: int
    key: str
    certificate: str


def load_certificate(path: Path, addresses: Collection[str]) -> Certificate:
    """Reads the certificate, or makes one for these addresses if there is none."""
    try:
        if not path.exists():
            write_private(path, msgspec.json.encode(_new(addresses)))
        stored = msgspec.json.decode(read_private(path), type=_Stored)
        if stored.version != VERSION:
            raise ValueError("it is of a newer Turnout")
        return _certificate(stored)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise Failure(
            f"cannot use the web app's certificate {path}: {error}; without that file a new one "
            "is made"
        ) from None


def _certificate(stored: _Stored) -> Certificate:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # OpenSSL wants a file, and the key of an encrypted state must not touch the disk.
    with open(os.memfd_create("certificate"), "w", encoding="ascii") as file:
        file.write(stored.key + stored.certificate)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(stored.certificate)).digest()
    return Certificate(context, digest.hex(":").upper())


def _new(addresses: Collection[str]) -> _Stored:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=Turnout")
    hosts = [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), _VALID[0], _VALID[1]
        )
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return _Stored(VERSION, private.decode(), certificate.public_bytes(pem).decode())
