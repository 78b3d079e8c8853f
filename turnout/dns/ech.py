"""Reads the public names in an ECHConfigList."""

import re

_VERSION = b"\xfe\x0d"
_HOST_NAME = re.compile(rb"[a-z0-9_.-]+")


def public_names(config_list: bytes) -> list[str]:
    """Skips configs that are damaged or of another version, as a TLS client does."""
    names = []
    rest, _ = _vector(config_list, 2)
    while rest:
        version = rest[:2]
        config, rest = _vector(rest[2:], 2)
        _, after_key = _vector(config[3:], 2)  # the config id and the KEM come first
        _, after_suites = _vector(after_key, 2)
        name, _ = _vector(after_suites[1:], 1)  # after the maximum name length
        name = name.lower().rstrip(b".")
        if version == _VERSION and _HOST_NAME.fullmatch(name):
            names.append(name.decode())
    return names


def _vector(data: bytes, length_size: int) -> tuple[bytes, bytes]:
    """A length-prefixed field and what follows it; both are empty if it is cut short."""
    end = length_size + int.from_bytes(data[:length_size])
    return (data[length_size:end], data[end:]) if end <= len(data) else (b"", b"")
