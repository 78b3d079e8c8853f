"""Addresses as canonical text, which is what sockets give and take."""

import socket

Endpoint = tuple[str, int]

MAPPED_PREFIX = bytes(10) + b"\xff\xff"
WIREGUARD_PORT = 51820  # by custom


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def pack(address: str) -> bytes:
    return socket.inet_pton(family_of(address), address)


def unpack(packed: bytes) -> str:
    if len(packed) == 4 or packed.startswith(MAPPED_PREFIX):
        return socket.inet_ntop(socket.AF_INET, packed[-4:])
    return socket.inet_ntop(socket.AF_INET6, packed)


def as_address(host: str) -> str | None:
    """The canonical form of an address, without brackets or zone; None for anything else."""
    try:
        return unpack(pack(host.removeprefix("[").removesuffix("]").partition("%")[0]))
    except (OSError, ValueError):
        return None


def show_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
