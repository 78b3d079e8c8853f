"""Keeps the desktop's proxy setting in step with the daemon's ports, and notices if it is not."""

import asyncio
import logging
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from turnout.control.messages import ProxyTarget, SystemProxyState, SystemProxyStatus
from turnout.core.errors import Failure
from turnout.core.tasks import supervise
from turnout.router.local import is_wildcard
from turnout.storage.paths import SYSTEM_STATE
from turnout.system_proxy.journal import Journal
from turnout.system_proxy.session import desktop_state

if TYPE_CHECKING:
    from turnout.system_proxy.setting import ProxySetting

CHECK_SECONDS = 30

_NO_PORT = "the desktop's proxy setting needs `proxy.http_port` or `proxy.mixed_port`"
_NOT_OURS = (
    "Turnout runs as root, and the setting is your desktop's: "
    "run `turnout system-proxy on` in a terminal there"
)
_CHANGED = (
    "the desktop's proxy setting was changed by someone else, so programs may go direct; "
    "`turnout system-proxy on` sets it again"
)

log = logging.getLogger(__name__)


def target_of(listeners: Sequence[tuple[str, str, int]], has_users: bool) -> ProxyTarget | None:
    ports = {kind: port for kind, _, port in listeners}
    if not (http := ports.get("http") or ports.get("mixed")):
        return None
    address = listeners[0][1]
    # A browser asks for an HTTP proxy's password, but not for a SOCKS proxy's.
    socks = None if has_users else ports.get("socks") or ports.get("mixed")
    return ProxyTarget("127.0.0.1" if is_wildcard(address) else address, http, socks, has_users)


class SystemProxy:
    def __init__(self, state: Path, target: Callable[[], ProxyTarget | None]) -> None:
        self._folder, self._target = state, target
        self._journal = Journal(state)
        self._is_ours = sys.platform != "linux" or SYSTEM_STATE != state == desktop_state(state)
        self._lock = asyncio.Lock()
        self._ports_changed = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None
        self._trouble: str | None = None
        self.state: SystemProxyState = "off"

    @cached_property
    def _setting(self) -> "ProxySetting":
        from turnout.system_proxy.setting import ProxySetting

        return ProxySetting.of(self._folder)

    @property
    def warnings(self) -> list[str]:
        return [self._trouble] if self._trouble else []

    async def start(self) -> None:
        await self.check(is_start=True)

    def follow(self) -> None:
        """Call it when the ports may have changed."""
        self._ports_changed.set()

    async def stop(self, put_back: bool) -> None:
        async with self._lock:
            if self._watching:
                self._watching.cancel()
            if not put_back or not self._journal.path.exists():
                return
            try:
                if await asyncio.to_thread(self._setting.put_back, until_next_start=True):
                    log.info("put the desktop's proxy setting back until the next start")
            except (Failure, OSError) as error:
                log.error("the desktop's proxy setting stays, until `turnout down`: %s", error)

    async def status(self) -> SystemProxyStatus:
        from turnout.system_proxy.desktops import desktop_caution
        from turnout.system_proxy.setting import NO_DESKTOP

        await self.check()
        problem = None if self._target() else _NO_PORT
        if not problem and not self._is_ours:
            problem = _NOT_OURS
        if not problem and not await asyncio.to_thread(self._setting.is_available):
            problem = NO_DESKTOP
        return SystemProxyStatus(
            self.state, self._target(), problem, self._trouble or desktop_caution()
        )

    async def switch(self, enabled: bool) -> SystemProxyStatus:
        async with self._lock:
            if not enabled:
                await asyncio.to_thread(self._setting.put_back)
            elif (target := self._target()) and self._is_ours:
                await asyncio.to_thread(self._setting.point_at, target)
            else:
                raise Failure(_NOT_OURS if target else _NO_PORT)
        return await self.status()

    async def check(self, is_start: bool = False) -> None:
        async with self._lock:
            if not self._journal.path.exists():
                self.state, self._trouble = "off", None
                return
            try:
                trouble = await asyncio.to_thread(self._keep_in_step, self._target(), is_start)
            except (Failure, OSError) as error:
                trouble = f"the desktop's proxy setting may not point at Turnout: {error}"
            if trouble and trouble != self._trouble and not is_start:
                log.warning("%s", trouble)
            self.state, self._trouble = "broken" if trouble else "on", trouble
            if self._watching is None or self._watching.done():
                self._watching = supervise("check the desktop's proxy setting", self._watch)

    def _keep_in_step(self, target: ProxyTarget | None, is_start: bool) -> str | None:
        """Returns what is wrong. While the daemon runs, another's change is never overwritten."""
        if (record := self._setting.record()) is None:
            return None
        if is_start and not record.is_put_back:
            log.warning(
                "the last run left the desktop's proxy setting on, so that nothing went direct; "
                "`turnout system-proxy off` puts it back"
            )
        if target is None:
            return _NO_PORT
        if not is_start and record.is_complete and not record.is_put_back:
            if not self._setting.points_at(record.target):
                return _CHANGED
            if record.target == target:
                return None
        self._setting.point_at(target)
        log.info("the desktop's proxy setting points at port %d", target.http_port)
        return None

    async def _watch(self) -> None:
        while self.state != "off":
            try:
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._ports_changed.wait()
            except TimeoutError:
                pass
            self._ports_changed.clear()
            await self.check()
