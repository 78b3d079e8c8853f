"""What the control API needs from the running program, which the daemon implements."""

import asyncio
from collections.abc import Collection
from typing import TYPE_CHECKING, Protocol

from turnout.api.applications import Applications
from turnout.config.edits import EditRequest, SetGateway, SetKillSwitch, UndoRequest
from turnout.config.model import Config
from turnout.control.messages import (
    Applied,
    ExplainQuery,
    Explanation,
    FlowInfo,
    LogEntry,
    NodeTest,
    NodeTestRequest,
    PairedDevices,
    PairingLink,
    Pinned,
    Status,
    SystemProxyStatus,
    Transfer,
    WebLink,
)
from turnout.core.networks import Attachment
from turnout.monitoring.activity import Activity
from turnout.monitoring.history import History
from turnout.monitoring.usage_meter import UsageMeter
from turnout.storage.downloads import Feed

if TYPE_CHECKING:
    from turnout.monitoring.device_list import DeviceLister


class Downloads(Protocol):
    def update(self, names: Collection[str], only_missing: bool) -> list[Transfer]: ...

    async def try_out(self, feed: Feed) -> str | None: ...

    def transfers(self) -> list[Transfer]: ...


class WebAccess(Protocol):
    def link(self, asker: int | None) -> WebLink: ...

    async def pairing_link(self, asker: int | None) -> PairingLink: ...

    async def paired_devices(self, caller: str | None) -> PairedDevices: ...

    def revoke(self, pairing: str) -> None: ...

    def sign_in(self, ticket: str, user: int | None) -> str: ...

    def sign_out(self) -> int: ...


class ProxySwitch(Protocol):
    async def status(self) -> SystemProxyStatus: ...

    async def switch(self, enabled: bool) -> SystemProxyStatus: ...


class Backend(Protocol):
    activity: Activity
    apps: Applications
    history: History
    usage: UsageMeter
    reporting: asyncio.Lock  # one `check` or `doctor` at a time

    @property
    def refresher(self) -> Downloads: ...

    @property
    def web(self) -> WebAccess: ...

    @property
    def devices(self) -> "DeviceLister": ...

    @property
    def system_proxy(self) -> ProxySwitch: ...

    @property
    def config(self) -> Config: ...

    @property
    def attachment(self) -> Attachment: ...

    @property
    def warnings(self) -> list[str]: ...

    def close_off(self, port: int, is_closed: bool = True) -> None:
        """Keeps the proxy's clients away from a port of the API."""

    async def status(self) -> Status: ...

    async def flows(self, owners: bool = False) -> list[FlowInfo]: ...

    def log(self, after: int, limit: int) -> list[LogEntry]: ...

    async def explain(self, query: ExplainQuery) -> Explanation: ...

    async def test_nodes(self, request: NodeTestRequest) -> list[NodeTest]: ...

    async def reload(self) -> Applied: ...

    async def edit(self, request: EditRequest) -> Applied: ...

    async def undo(self, request: UndoRequest, is_owner: bool) -> Applied: ...

    async def rewrite(self, text: str, revision: str) -> Applied: ...

    async def pause(self, seconds: float) -> Applied: ...

    async def resume(self) -> Applied: ...

    async def try_switch(self, switch: SetGateway | SetKillSwitch, seconds: float) -> Applied: ...

    async def confirm(self) -> Applied: ...

    async def revert(self) -> Applied: ...

    async def pin_command(self, pid: int, action: str) -> Pinned: ...

    async def open_portal(self, pid: int, seconds: float) -> Pinned: ...
