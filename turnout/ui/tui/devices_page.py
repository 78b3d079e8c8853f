"""The LAN's devices."""

from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Static

from turnout.config.edits import BlockDevice, Edit, RouteDevice, ScheduleDevice, SetDevice
from turnout.control import routes
from turnout.control.messages import DeviceInfo, DeviceList
from turnout.ui.cli.output import size
from turnout.ui.tui.dialogs import Field, Form
from turnout.ui.tui.page import Page
from turnout.ui.tui.session import Session
from turnout.ui.tui.text import ERROR, FAINT, WARNING, plain, state
from turnout.ui.tui.widgets import Column, Table, key

_COLUMNS = (
    Column("DEVICE", 18, share=2),
    Column("ROUTE", 16, share=1),
    Column("TRAFFIC", 9, right=True),
    Column("ADDRESS", 15, share=1),
    Column("VENDOR", 12, share=2),
)


class DevicesPage(Page[DeviceList]):
    LABEL = "Devices"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("n", "name", "name", "Give this device a name"),
        key("r", "route", "route", "Send all its traffic one way"),
        key("b", "block", "block", "Block it, or lift its block"),
        key("s", "schedule", "schedule", "Block it during certain hours"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._detail = Static(classes="detail")
        self.table = Table[DeviceInfo](_COLUMNS, _cells, lambda each: each.id, self._draw_detail)

    def compose(self) -> ComposeResult:
        yield from (self.table, self._detail)

    def fetch(self) -> DeviceList:
        return self.backend.read(routes.DEVICES, routes.Nothing())

    def draw(self) -> None:
        if self.data is None:
            self.table.show([], self.absence)
        else:
            nobody = " ".join(["No device has been seen yet.", *self.data.notes])
            self.table.show(self.data.devices, plain(nobody, FAINT))

    def action_block(self) -> None:
        if device := self.table.current:
            self.edit(lambda: [BlockDevice(device.id, not device.blocked)])

    async def action_name(self) -> None:
        if device := self.table.current:
            old = device.id if device.is_named else None
            fields = {"Name": Field(old or "", "such as tablet")}
            note = "Rules can then say from:NAME."
            await self._ask(device, note, fields, lambda name: SetDevice(name, device.ids, old))

    async def action_route(self) -> None:
        if device := self.table.current:
            hint = "direct, tunnel, a node or a group"
            fields = {"Route": Field(device.via or "", hint, optional=True)}
            note = "With no route of its own, it follows the rules."
            await self._ask(device, note, fields, lambda via: RouteDevice(device.id, via or None))

    async def action_schedule(self) -> None:
        if device := self.table.current:
            old = device.schedule
            fields = {
                "Hours": Field((old and old.hours) or "", "such as 22:00-07:00", optional=True),
                "Days": Field((old and old.days) or "", "such as mon-fri", optional=True),
            }
            note = "When it is blocked. Leave both empty for no schedule."
            await self._ask(device, note, fields, lambda *when: ScheduleDevice(device.id, *when))

    async def _ask(
        self, device: DeviceInfo, note: str, fields: dict[str, Field], build: Callable[..., Edit]
    ) -> None:
        async def save(*values: str) -> None:
            await self.apply(lambda: [build(*map(str.strip, values))])

        await self.app.push_screen(Form(device.name, note, fields, save))

    def _draw_detail(self) -> None:
        words = []
        if device := self.table.current:
            words = [device.detail, device.mac or "", *device.addresses]
        self._detail.update(plain("  ".join(words), FAINT), layout=False)


def _cells(device: DeviceInfo) -> list[Text]:
    if device.state in ("vpn", "direct", "blocked"):
        route = state(device.state, device.route)
    else:
        route = plain(device.route, ERROR if device.state == "down" else WARNING)
    return [
        plain(device.name, "" if device.is_present else FAINT),
        route,
        plain(size(device.bytes)),
        plain(next(iter(device.addresses), "")),
        plain("random MAC" if device.is_random_mac else device.vendor or ""),
    ]
