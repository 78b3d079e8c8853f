"""The load's payload: fixed-size cells of random bytes, each ending in its checksum."""

import hashlib
import os

from soak.plan import zone

SIZE = 1200
_CHECKSUM = 16


def _checksum(body):
    return hashlib.blake2b(body, digest_size=_CHECKSUM).digest()


def make(route):
    """It names its route, so that the recorder knows it on the wire whatever its address."""
    label = zone(route).encode()
    body = label + os.urandom(SIZE - _CHECKSUM - len(label))
    return body + _checksum(body)


def is_whole(cell):
    return len(cell) == SIZE and _checksum(cell[:-_CHECKSUM]) == cell[-_CHECKSUM:]
