"""Named sets of rules."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Static

from turnout.config.edits import DeleteProfile, SaveProfile, UseProfile
from turnout.control import routes
from turnout.control.messages import Outline
from turnout.core.errors import BadInput
from turnout.core.rules import default_action
from turnout.core.verdict import TUNNEL
from turnout.ui.tui.dialogs import Confirm, Field, Form
from turnout.ui.tui.page import Page
from turnout.ui.tui.session import Session
from turnout.ui.tui.text import FAINT, GOOD, WARNING, outcome, plain
from turnout.ui.tui.widgets import Column, Table, key

PREVIEWED_RULES = 20
_COLUMNS = (
    Column("PROFILE", 20, share=1),
    Column("", 6),
    Column("RULES", 6, right=True),
    Column("MODE", 10),
    Column("ALL ELSE GOES", 16, share=3),
)


class ProfilesPage(Page[Outline]):
    LABEL = "Profiles"
    IS_POLLED = False
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "use", "use", "Switch to this profile"),
        key("s", "save", "save as", "Copy the rules in use to a new profile"),
        key("o", "overwrite", "overwrite", "Replace this profile with the rules in use"),
        key("x,delete", "delete", "delete", "Delete this profile"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._detail = Static(classes="detail")
        self.table = Table[str](_COLUMNS, self._cells, str, self._draw_detail)

    def compose(self) -> ComposeResult:
        yield from (self.table, self._detail)

    def fetch(self) -> Outline:
        return self.backend.read(routes.OUTLINE, routes.Nothing())

    def draw(self) -> None:
        self.table.show(list(self.data.profiles) if self.data else [], self.absence)

    def action_use(self) -> None:
        if name := self.table.current:
            self.edit(lambda: [UseProfile(name)])

    async def action_save(self) -> None:
        async def save(name: str) -> None:
            if (name := name.strip()) in self.table.rows:
                raise BadInput(f"{name} exists already. In the list, o overwrites it.")
            await self.apply(lambda: [SaveProfile(name)])
            self.table.select(name)

        if self.data:
            note = f"It starts as a copy of {self.data.active}, which stays in use."
            fields = {"Name": Field(hint="such as work or travel")}
            await self.app.push_screen(Form("Save as a new profile", note, fields, save))

    async def action_overwrite(self) -> None:
        if self.data and (name := self.table.current):
            detail = f"Its rules are replaced with those of {self.data.active}."
            await self._confirm(f"Overwrite profile {name}?", detail, SaveProfile(name, True))

    async def action_delete(self) -> None:
        if name := self.table.current:
            detail = "Its rules are deleted with it."
            await self._confirm(f"Delete profile {name}?", detail, DeleteProfile(name))

    async def _confirm(self, question: str, detail: str, edit: SaveProfile | DeleteProfile) -> None:
        await self.app.push_screen(Confirm(question, detail, lambda: self.edit(lambda: [edit])))

    def _cells(self, name: str) -> list[Text]:
        assert self.data is not None
        profile, is_active = self.data.profiles[name], name == self.data.active
        return [
            plain(name, "bold" if is_active else ""),
            plain("in use" if is_active else "", GOOD),
            plain(f"{len(profile.rules):,}"),
            plain(profile.mode) if profile.enabled else plain("rules off", WARNING),
            outcome(
                default_action(profile.mode) if profile.enabled else TUNNEL, self.data.outcomes
            ),
        ]

    def _draw_detail(self) -> None:
        name = self.table.current
        rules = self.data.profiles[name].rules[:PREVIEWED_RULES] if self.data and name else []
        self._detail.update(plain(";  ".join(rules), FAINT), layout=False)
