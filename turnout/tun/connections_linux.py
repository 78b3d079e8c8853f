"""Lists, ends and prolongs the connections that the kernel carries. Plain functions block."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from turnout.core import marks
from turnout.firewall.conntrack_linux import Conntrack, Ends, Tracked

_RELAYED_LEASE = 900  # seconds
_CUT_LEASE = 86_400

Digest = TypeVar("Digest")


def forget_all() -> None:
    """Once the steering is gone, drops the connections that only it could carry."""
    with contextlib.closing(Conntrack()) as conntrack:
        for tracked in conntrack.dump():
            if tracked.mark == marks.DNS or tracked.mark in marks.EXITS:
                conntrack.delete(tracked.ends)
            elif tracked.mark in (marks.DIRECT, marks.REVOKED):
                conntrack.clear_mark(tracked.ends)


def forget_uncaptured_queries() -> None:
    """Drops the entries of DNS from just before the steering, which it could not redirect."""
    with contextlib.closing(Conntrack()) as conntrack:
        for tracked in conntrack.dump():
            ends = tracked.ends
            if not tracked.mark and ends.destination_port == 53:
                conntrack.delete(ends)


async def carried() -> list[Tracked]:
    # Side by side, since each walks the kernel's whole table however few flows it holds.
    direct, exits = await asyncio.gather(
        asyncio.to_thread(lambda: list(_direct())), asyncio.to_thread(lambda: list(_tunnelled()))
    )
    return direct + exits


async def digest_carried(digest: Callable[[Iterator[Tracked]], Digest]) -> Digest:
    """On a thread, and one at a time: Python seldom gives back what a whole table took."""
    return await asyncio.to_thread(digest, itertools.chain(_direct(), _tunnelled()))


def _direct() -> Iterator[Tracked]:
    with contextlib.closing(Conntrack()) as conntrack:
        yield from conntrack.stream(marks.DIRECT, marks.DIRECT_MASK)


def _tunnelled() -> Iterator[Tracked]:
    """The daemon's own sockets have the link's address already, and are the relay's flows."""
    with contextlib.closing(Conntrack()) as conntrack:
        exits = conntrack.stream(marks.EXITS[0], marks.EXITS_MASK)
        yield from (each for each in exits if each.translated)


def cut(connections: list[Tracked]) -> None:
    """Ends flows whose verdict stands. Unmarked, TCP would just be let through again."""
    streams = [each for each in connections if each.ends.protocol == socket.IPPROTO_TCP]
    end([each for each in connections if each.ends.protocol != socket.IPPROTO_TCP])
    with contextlib.closing(Conntrack()) as conntrack:
        for tracked in streams:
            if tracked.translated:
                conntrack.delete(tracked.ends)
                conntrack.create(tracked.ends, marks.ASK, _CUT_LEASE)
            else:
                conntrack.set_mark(tracked.ends, marks.ASK)


def end(doomed: list[Tracked]) -> None:
    """The next packet of each comes to the daemon: TCP is reset, and UDP takes its new route."""
    with contextlib.closing(Conntrack()) as conntrack:
        for tracked in doomed:
            conntrack.revoke(tracked)


def prolong(connections: Collection[Ends]) -> None:
    with contextlib.closing(Conntrack()) as conntrack:
        for ends in connections:
            conntrack.prolong(ends, _RELAYED_LEASE)
