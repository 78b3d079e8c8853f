"""The encrypted format: a header, then records of length, nonce and AES-256-GCM ciphertext.

A whole file has one record, and a log has one for each append. The header's checksum tells damage
from a wrong key, and every record authenticates the header.
"""

import binascii
import contextlib
import os
import struct
from collections.abc import Iterator
from enum import IntEnum

from msgspec import Struct

from turnout.core.errors import BadInput

MAGIC = b"\x89TURNOUT-SEALED\n"  # no text starts like this
VERSION = 1
COST = 16  # scrypt's N is 2**COST: 64 MiB
COSTS = range(14, 19)  # what a file may ask for
KEY_PREFIX = b"turnout-key-1:"

_FIELDS = struct.Struct(">16sBBB16s16s")  # magic, version, kind, cost, salt, proof of the key
_NUMBER = struct.Struct(">I")
_NONCE_BYTES, _TAG_BYTES, _KEY_BYTES = 12, 16, 32
HEADER_BYTES = _FIELDS.size + _NUMBER.size
OVERHEAD = HEADER_BYTES + _NUMBER.size + _NONCE_BYTES + _TAG_BYTES


class SealError(BadInput):
    """Why sealed bytes cannot be opened, or a key cannot be had."""


class Kind(IntEnum):
    KEYRING = 1
    PASSPHRASE = 2
    KEY_FILE = 3


class Header(Struct, frozen=True):
    kind: Kind
    cost: int
    salt: bytes
    proof: bytes

    @property
    def key_id(self) -> str:
        return self.salt[:8].hex()

    def encode(self) -> bytes:
        fields = _FIELDS.pack(MAGIC, VERSION, self.kind, self.cost, self.salt, self.proof)
        return fields + _NUMBER.pack(binascii.crc32(fields))


class Key(Struct, frozen=True):
    header: Header
    material: bytes

    def __repr__(self) -> str:
        return f"Key(header={self.header!r})"

    @classmethod
    def new(cls, kind: Kind, secret: bytes) -> "Key":
        salt = os.urandom(16)
        material = _stretch(secret, salt, COST)
        return cls(Header(kind, COST, salt, _proof(material)), material)

    @classmethod
    def fitting(cls, header: Header, secret: bytes) -> "Key | None":
        """`secret` is what the key was made from, or the key as it was exported."""
        if secret.startswith(KEY_PREFIX):
            with contextlib.suppress(ValueError):
                material = binascii.unhexlify(secret.removeprefix(KEY_PREFIX).strip())
                if _proof(material) == header.proof:
                    return cls(header, material)
        material = _stretch(secret, header.salt, header.cost)
        return cls(header, material) if _proof(material) == header.proof else None

    def export(self) -> bytes:
        """Works as a key file, and does not give the passphrase away."""
        return KEY_PREFIX + self.material.hex().encode() + b"\n"

    def seal(self, data: bytes) -> bytes:
        return self.header.encode() + self.record(data)

    def record(self, data: bytes) -> bytes:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(_NONCE_BYTES)
        body = nonce + AESGCM(self.material).encrypt(nonce, data, self.header.encode())
        return _NUMBER.pack(len(body)) + body

    def open(self, sealed: bytes, is_log: bool = False) -> bytes:
        """A log ends at its first bad record, which is what a crash in an append leaves."""
        records = self._records(sealed)
        parts = [next(records)]
        if is_log:
            with contextlib.suppress(SealError):
                parts.extend(records)
        elif len(sealed) != len(parts[0]) + OVERHEAD:
            raise _damaged("something follows its end")
        return b"".join(parts)

    def _records(self, sealed: bytes) -> Iterator[bytes]:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        cipher, header, at = AESGCM(self.material), self.header.encode(), HEADER_BYTES
        while at == HEADER_BYTES or at < len(sealed):
            start = at + _NUMBER.size
            at = start + int.from_bytes(sealed[at:start])
            if at > len(sealed):
                raise _damaged("it is cut short")
            body = sealed[start:at]
            try:
                yield cipher.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], header)
            except (InvalidTag, ValueError):
                raise _damaged("the key is right, but the content was altered") from None


def is_sealed(data: bytes) -> bool:
    """True also of what is left of a sealed file whose start is cut short or has a few flaws."""
    start = data[: len(MAGIC)]
    alike = sum(ours == theirs for ours, theirs in zip(MAGIC, start, strict=False))
    return bool(start) and (alike == len(start) or alike >= len(MAGIC) - 3)


def header_of(sealed: bytes) -> Header:
    if len(sealed) < HEADER_BYTES:
        raise _damaged("it is cut short")
    magic, version, kind, cost, salt, proof = _FIELDS.unpack_from(sealed)
    (checksum,) = _NUMBER.unpack_from(sealed, _FIELDS.size)
    if magic != MAGIC or checksum != binascii.crc32(sealed[: _FIELDS.size]):
        raise _damaged("its header was altered")
    if version != VERSION or cost not in COSTS or kind not in tuple(Kind):
        raise SealError("it is encrypted in a way that this version does not read: upgrade Turnout")
    return Header(Kind(kind), cost, salt, proof)


def _damaged(how: str) -> SealError:
    return SealError(f"the encrypted file is damaged: {how}")


def _stretch(secret: bytes, salt: bytes, cost: int) -> bytes:
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    return Scrypt(salt, _KEY_BYTES, n=2**cost, r=8, p=1).derive(secret)


def _proof(material: bytes) -> bytes:
    import hmac

    return hmac.digest(material, b"turnout key proof", "sha256")[:16]
