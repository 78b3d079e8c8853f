"""Datagrams that a UDP-based server answers without a login. Nothing here does I/O.

They are well-formed, since servers ignore noise and some stop listening after it.
"""

import hashlib
import os
from typing import Final

from turnout.core.quic import VERSION_1, InitialKeys
from turnout.nodes.model import FramedNode, Framing, Hysteria2, Node

_QUIC_PAYLOAD_BYTES: Final = 1162  # makes a datagram of 1,200, the least that is answered
_PING_AND_EMPTY_HELLO: Final = bytes.fromhex("01 060004 01000000")
_KCP_HEADER_BYTES: Final = {"srtp": 4, "utp": 4, "wechat-video": 13, "dtls": 13, "wireguard": 4}
# Data is acknowledged at once, unlike a ping. As number 1 of 0, it is never passed on.
_KCP_DATA: Final = bytes.fromhex("01 00 00000000 00000001 00000000 0001 00")


def greeting(node: Node) -> list[bytes]:
    """Empty when masks hide the protocol in a way that only the engine knows."""
    if isinstance(node, FramedNode):
        if '"udp"' in node.framing.masks:
            return []
        if node.framing.kind == "kcp":
            return _kcp_segment(node.framing)
    packets = [_quic_initial()]
    if isinstance(node, Hysteria2) and node.obfs:
        if node.obfs == "gecko":
            packets = _gecko_halves(packets[0])
        return [_salamander(packet, node.obfs_password) for packet in packets]
    return packets


def _quic_initial() -> bytes:
    """A first packet whose handshake cannot succeed, so that the server closes it at once."""
    server_id = os.urandom(8)
    length = (0x4000 | 4 + _QUIC_PAYLOAD_BYTES + 16).to_bytes(2)
    header = b"\xc3" + (1).to_bytes(4) + b"\x08" + server_id + b"\0\0"  # no source id, no token
    payload = _PING_AND_EMPTY_HELLO.ljust(_QUIC_PAYLOAD_BYTES, b"\0")
    return InitialKeys(VERSION_1, server_id).seal_first(header + length, payload)


def _salamander(packet: bytes, password: str) -> bytes:
    salt = os.urandom(8)
    key = hashlib.blake2b(password.encode() + salt, digest_size=32).digest()
    return salt + bytes(byte ^ key[index % 32] for index, byte in enumerate(packet))


def _gecko_halves(packet: bytes) -> list[bytes]:
    start, half = b"\x80" + os.urandom(1), len(packet) // 2
    return [start + b"\x02\0\0" + packet[:half], start + b"\x12\0\0" + packet[half:]]


def _kcp_segment(framing: Framing) -> list[bytes]:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    segment = os.urandom(2) + _KCP_DATA
    if framing.path:
        nonce, key = os.urandom(12), hashlib.sha256(framing.path.encode()).digest()[:16]
        packet = nonce + AESGCM(key).encrypt(nonce, segment, None)
    else:
        packet = _kcp_scrambled(len(segment).to_bytes(2) + segment)
    if framing.mode == "dns":  # a query for the host; Xray's default one has 13 characters
        return [bytes(18 + (len(framing.host) or 13)) + packet]
    return [bytes(_KCP_HEADER_BYTES.get(framing.mode, 0)) + packet]


def _kcp_scrambled(body: bytes) -> bytes:
    checksum = 0x811C9DC5  # FNV-1a
    for byte in body:
        checksum = (checksum ^ byte) * 0x01000193 & 0xFFFFFFFF
    packet = bytearray(checksum.to_bytes(4) + body)
    for index in range(4, len(packet)):
        packet[index] ^= packet[index - 4]
    return bytes(packet)
