"""Asks a UDP-based server whether it is there."""

import asyncio
import errno
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from turnout.core.addresses import family_of, show_endpoint
from turnout.core.protocols import Refusal, Refused
from turnout.core.readiness import readable
from turnout.upstream.sockets import (
    ATTEMPT_DELAY,
    MAX_ATTEMPTS,
    open_socket,
    refusal_for,
    socket_address,
)
from turnout.upstream.uplinks import uplinks

RESEND_INTERVAL: Final = 0.7


async def first_to_answer(
    hosts: Sequence[str], port: int, greeting: Sequence[bytes], mark: int | None, timeout: float
) -> str:
    """With no greeting, the first address that has a route."""

    async def ask(place: int, host: str) -> str:
        await asyncio.sleep(place * ATTEMPT_DELAY)  # the address in use gets a head start
        with open_socket(family_of(host), socket.SOCK_DGRAM, mark) as sock:
            try:
                uplinks.aim(sock, host)
                sock.connect(socket_address(host, port))
                while greeting and not await _answered(sock, greeting):
                    pass
            except OSError as error:
                raise refusal_for(error.errno, f"{show_endpoint(host, port)} (UDP)") from None
        return host

    attempts = [asyncio.create_task(ask(*each)) for each in enumerate(hosts[:MAX_ATTEMPTS])]
    failure = Refused(Refusal.NO_SUCH_NAME, "there is no address to connect to")
    try:
        pending = set(attempts)
        async with asyncio.timeout(timeout):
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for attempt in done:
                    try:
                        return attempt.result()
                    except Refused as refused:
                        failure = refused
        raise failure
    except TimeoutError:
        raise refusal_for(errno.ETIMEDOUT, f"{show_endpoint(hosts[0], port)} (UDP)") from None
    finally:
        for attempt in attempts:
            attempt.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)


async def _answered(sock: socket.socket, greeting: Sequence[bytes]) -> bool:
    with suppress(TimeoutError, BlockingIOError):
        for packet in greeting:
            sock.send(packet)
        async with asyncio.timeout(RESEND_INTERVAL):
            await readable(sock.fileno())
        sock.recv(2048)
        return True
    return False
