"""Keeps the system's resolver asking us, and its caches free of answers from other rules."""

from turnout.dns import resolved_linux
from turnout.router.snapshot import Snapshot
from turnout.tun.device_linux import NAME
from turnout.tun.gateway_linux import Gateway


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
