"""Keeps the system's resolver asking us, and its caches free of answers from other rules."""

import asyncio
import logging
import socket
import subprocess
from collections.abc import Iterable
from pathlib import Path

from turnout.dns import resolved_linux
from turnout.router.snapshot import Snapshot
from turnout.tun.device_linux import NAME
from turnout.tun.gateway_linux import Gateway

log = logging.getLogger(__name__)

DEVICE_STATES = Path("/run/NetworkManager/devices")  # a file for each link's number
COMMAND_SECONDS = 60


class SystemResolver:
    def __init__(self) -> None:
        self._claimed: object = None
        self._flushed_for: Snapshot | None = None

    async def keep(self, gateway: Gateway, snapshot: Snapshot) -> None:
        if self._claimed != (now := (gateway, resolved_linux.generation())):
            self._claimed, self._flushed_for = now, None
            # Nothing listens there: port 53 is captured on its way to any address.
            if not await resolved_linux.claim(NAME, gateway.addresses[0].peer):
                self.claim_again()
                return
        if self._flushed_for is not snapshot:
            self._flushed_for = snapshot
            await resolved_linux.flush_caches()

    def claim_again(self) -> None:
        """Makes the next `keep` set the link's server anew."""
        self._claimed = ()

    async def release(self) -> None:
        if self._claimed is not None:
            await resolved_linux.flush_caches()


class NetworkManager:
    """Takes our links back from NetworkManager, which would reset their DNS servers.

    The service has a file that keeps NetworkManager off them from the start. This covers a daemon
    that was run by hand, and leaves nothing behind: the setting goes with the link.
    """

    def __init__(self) -> None:
        self._asked: set[int] = set()

    async def exclude(self, links: Iterable[str]) -> bool:
        """Returns whether it had taken one of them. Cheap enough to call every second."""
        had_taken = False
        for link in links:
            try:
                index = socket.if_nametoindex(link)
                state = (DEVICE_STATES / str(index)).read_bytes()
            except OSError:
                continue
            if b"connection-uuid=" in state and index not in self._asked:
                self._asked.add(index)
                await asyncio.to_thread(_unmanage, link)
                had_taken = True
        return had_taken


def _unmanage(link: str) -> None:
    try:
        subprocess.run(
            ["nmcli", "device", "set", link, "managed", "no"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("NetworkManager may change the link %s: %s", link, error)
