"""Builds the first bytes of TLS and QUIC clients."""

import hmac
import os
import ssl
from contextlib import suppress

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# For each version: its number, salt, key label, and the type bits of an Initial.
_QUIC = {
    1: ("00000001", "38762cf7f55934b34d179ae6a4c80cadccbb7f0a", b"quic", 0),
    2: ("6b3343cf", "0dede3def700a6db819381be6e269dcbf9bd2ed9", b"quicv2", 1),
}


def client_hello(name: str | None) -> bytes:
    """A real ClientHello, in one TLS record."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def prefixed(width: int, data: bytes) -> bytes:
    return len(data).to_bytes(width) + data


def handshake(name: bytes, padding: int = 0) -> bytes:
    """A bare ClientHello that ends with any bytes as its name, after `padding` other bytes."""
    extensions = b"\0\x15" + prefixed(2, bytes(padding))
    extensions += b"\0\0" + prefixed(2, prefixed(2, b"\0" + prefixed(2, name)))
    body = b"\3\3" + os.urandom(32) + b"\0" + prefixed(2, b"\x13\1") + b"\1\0"
    return b"\1" + prefixed(3, body + prefixed(2, extensions))


def records(message: bytes, size: int = 16384) -> bytes:
    pieces = (message[at : at + size] for at in range(0, len(message), size))
    return b"".join(b"\x16\3\1" + prefixed(2, piece) for piece in pieces)


def varint(value: int) -> bytes:
    return (0x4000 | value).to_bytes(2) if value < 0x4000 else (3 << 62 | value).to_bytes(8)


def crypto_frame(offset: int, data: bytes) -> bytes:
    return b"\6" + varint(offset) + varint(len(data)) + data


def _expand(secret: bytes, label: bytes, size: int) -> bytes:
    info = size.to_bytes(2) + prefixed(1, b"tls13 " + label) + b"\0"
    return hmac.digest(secret, info + b"\1", "sha256")[:size]


def quic_initial(
    frames: bytes,
    connection_id: bytes,
    *,
    version: int = 1,
    number: int = 0,
    width: int = 2,
    keys_from: bytes | None = None,
    token: bytes = b"",
    pad_to: int = 1180,
) -> bytes:
    wire_version, salt, label, kind = _QUIC[version]
    secret = hmac.digest(bytes.fromhex(salt), keys_from or connection_id, "sha256")
    secret = _expand(secret, b"client in", 32)
    frames = frames.ljust(pad_to, b"\0")
    first = 0xC0 | kind << 4 | width - 1
    middle = bytes.fromhex(wire_version) + prefixed(1, connection_id) + b"\0"
    middle += varint(len(token)) + token + varint(width + len(frames) + 16)
    short = number.to_bytes(8)[-width:]
    nonce = (int.from_bytes(_expand(secret, label + b" iv", 12)) ^ number).to_bytes(12)
    cipher = AESGCM(_expand(secret, label + b" key", 16))
    sealed = cipher.encrypt(nonce, frames, bytes([first]) + middle + short)
    masker = Cipher(algorithms.AES(_expand(secret, label + b" hp", 16)), modes.ECB()).encryptor()
    mask = masker.update(sealed[4 - width : 20 - width])
    masked = bytes(a ^ b for a, b in zip(short, mask[1:], strict=False))
    return bytes([first ^ mask[0] & 0x0F]) + middle + masked + sealed


def quic_zero_rtt(connection_id: bytes, version: int = 1) -> bytes:
    wire_version, _, _, initial = _QUIC[version]
    header = bytes([0xC0 | initial + 1 << 4]) + bytes.fromhex(wire_version)
    return header + prefixed(1, connection_id) + b"\0" + varint(60) + os.urandom(60)


def quic_initials(name: str, version: int = 1, parts: int = 2) -> list[bytes]:
    """The datagrams of a QUIC hello. The name cannot be read without every one of them."""
    hello = handshake(name.encode(), padding=800 * parts - 400)
    connection_id = os.urandom(8)
    cuts = [len(hello) * part // parts for part in range(parts + 1)]
    frames = [crypto_frame(cuts[n], hello[cuts[n] : cuts[n + 1]]) for n in range(parts)]
    return [
        quic_initial(frame, connection_id, version=version, number=n)
        for n, frame in enumerate(frames)
    ]
