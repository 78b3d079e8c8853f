"""Opens a client's QUIC Initial packets (RFC 9000, 9001 and 9369), whose keys are public."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

MIN_INITIAL_DATAGRAM = 1200
MAX_COALESCED_PACKETS = 8

_MAX_CONNECTION_ID = 20
_LONG_HEADER = 0x80
_SAMPLE_OFFSET, _SAMPLE_SIZE = 4, 16
_PADDING, _PING, _ACK, _ACK_WITH_ECN, _CRYPTO = 0, 1, 2, 3, 6

Fragment = tuple[int, bytes]  # an offset in the handshake stream, and the bytes there


class Kind(Enum):
    INITIAL = auto()
    ZERO_RTT = auto()
    HANDSHAKE = auto()
    RETRY = auto()


class Version(NamedTuple):
    salt: bytes
    label: bytes
    kinds: tuple[Kind, ...]  # by the header's type bits


VERSION_1 = Version(
    bytes.fromhex("38762cf7f55934b34d179ae6a4c80cadccbb7f0a"),
    b"quic",
    (Kind.INITIAL, Kind.ZERO_RTT, Kind.HANDSHAKE, Kind.RETRY),
)
_VERSIONS = {
    bytes.fromhex("00000001"): VERSION_1,
    bytes.fromhex("6b3343cf"): Version(
        bytes.fromhex("0dede3def700a6db819381be6e269dcbf9bd2ed9"),
        b"quicv2",
        (Kind.RETRY, Kind.INITIAL, Kind.ZERO_RTT, Kind.HANDSHAKE),
    ),
}


class Packet(NamedTuple):
    version: Version
    kind: Kind
    connection_id: bytes
    header: bytes  # up to the packet number
    body: bytes


class _Truncated(Exception):
    pass


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.data):
            raise _Truncated
        self.at += size
        return self.data[self.at - size : self.at]

    def byte(self) -> int:
        return self.take(1)[0]

    def varint(self) -> int:
        first = self.byte()
        rest = (1 << (first >> 6)) - 1
        return (first & 0x3F) << 8 * rest | int.from_bytes(self.take(rest))


def packets(datagram: bytes) -> Iterator[Packet]:
    """The long-header packets of a datagram, up to the first thing that is not one."""
    reader = _Reader(datagram)
    with suppress(_Truncated):
        for _ in range(MAX_COALESCED_PACKETS):
            start = reader.at
            first = reader.byte()
            version = _VERSIONS.get(reader.take(4))
            if version is None or not first & _LONG_HEADER:
                return
            kind = version.kinds[first >> 4 & 3]
            destination = reader.take(reader.byte())
            source = reader.take(reader.byte())
            if kind is Kind.RETRY or max(len(destination), len(source)) > _MAX_CONNECTION_ID:
                return
            if kind is Kind.INITIAL:
                reader.take(reader.varint())  # the token
            size = reader.varint()
            if size < _SAMPLE_OFFSET + _SAMPLE_SIZE:
                return
            header = datagram[start : reader.at]
            yield Packet(version, kind, destination, header, reader.take(size))


class InitialKeys:
    """`cryptography` is imported in the methods: it costs start-up time and memory."""

    def __init__(self, version: Version, connection_id: bytes) -> None:
        import hmac

        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

        def expand(secret: bytes, label: bytes, size: int) -> bytes:
            label = b"tls13 " + label
            info = size.to_bytes(2) + bytes([len(label)]) + label + b"\0"
            return HKDFExpand(SHA256(), size, info).derive(secret)

        secret = expand(hmac.digest(version.salt, connection_id, "sha256"), b"client in", 32)
        header_key = algorithms.AES(expand(secret, version.label + b" hp", 16))
        self._header_cipher = Cipher(header_key, modes.ECB()).encryptor()
        self._cipher = AESGCM(expand(secret, version.label + b" key", 16))
        self._iv = int.from_bytes(expand(secret, version.label + b" iv", 12))
        self._largest_number = 0

    def seal_first(self, header: bytes, payload: bytes) -> bytes:
        """Packet number 0. `header` ends before that number, and announces four bytes of it."""
        sealed = self._cipher.encrypt(self._iv.to_bytes(12), payload, header + bytes(4))
        mask = self._header_cipher.update(sealed[:_SAMPLE_SIZE])
        return bytes([header[0] ^ mask[0] & 0x0F]) + header[1:] + mask[1:5] + sealed

    def open(self, packet: Packet) -> bytes | None:
        """The packet's frames, or None if these are not its keys."""
        from cryptography.exceptions import InvalidTag

        sample = packet.body[_SAMPLE_OFFSET : _SAMPLE_OFFSET + _SAMPLE_SIZE]
        mask = self._header_cipher.update(sample)
        first = packet.header[0] ^ mask[0] & 0x0F
        width = (first & 3) + 1
        short = int.from_bytes(packet.body[:width]) ^ int.from_bytes(mask[1 : 1 + width])
        header = bytes([first]) + packet.header[1:] + short.to_bytes(width)
        # Only the number's low bytes are sent. It is near the largest so far, or complete as is.
        window = 1 << 8 * width
        lowest = max(self._largest_number + 2 - window // 2, 0)
        for number in {lowest + (short - lowest) % window, short}:
            with suppress(InvalidTag):
                nonce = (self._iv ^ number).to_bytes(12)
                payload = self._cipher.decrypt(nonce, packet.body[width:], header)
                self._largest_number = max(self._largest_number, number)
                return payload
        return None


def crypto_fragments(payload: bytes) -> list[Fragment]:
    """The CRYPTO frames of an Initial, up to the first frame that ends it or does not belong."""
    fragments = []
    reader = _Reader(payload)
    with suppress(_Truncated):
        while True:
            frame = reader.varint()
            if frame == _CRYPTO:
                offset = reader.varint()
                fragments.append((offset, reader.take(reader.varint())))
            elif frame in (_PADDING, _PING):
                reader.at = len(payload) - len(payload[reader.at :].lstrip(b"\0\1"))
            elif frame in (_ACK, _ACK_WITH_ECN):
                _largest, _delay, ranges = reader.varint(), reader.varint(), reader.varint()
                for _ in range(1 + 2 * ranges + (3 if frame == _ACK_WITH_ECN else 0)):
                    reader.varint()
            else:
                break
    return fragments


def assemble(fragments: Iterable[Fragment]) -> bytes:
    """The stream from its start to its first gap."""
    stream = bytearray()
    for offset, data in sorted(fragments, key=lambda fragment: fragment[0]):
        if offset > len(stream):
            break
        stream += data[len(stream) - offset :]
    return bytes(stream)
