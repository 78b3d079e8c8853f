"""Dialogs that several pages use."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from turnout.core.text import printable
from turnout.ui.tui.backend import PROBLEMS
from turnout.ui.tui.keys import KeyBar, key
from turnout.ui.tui.session import session_of
from turnout.ui.tui.text import ERROR, FAINT, STATES, fitted, lines, paragraphs, plain, state

# FOLDED:
# One-line text fields.


class Field(Input):
    """Textual would act on Backspace only after the letters that arrived with it."""

    BINDINGS: ClassVar[list[BindingType]] = [
        dataclasses.replace(each, priority=True) for each in Binding.make_bindings(Input.BINDINGS)
    ]

    def __init__(self, value: str = "", hint: str = "", secret: bool = False) -> None:
        super().__init__(printable(value), hint, password=secret, select_on_focus=False)
        self.cursor_blink = False  # an idle screen then sends nothing over the link

    def take(self, text: str) -> None:
        """What is pasted may hold escape sequences. A secret is drawn as dots anyway."""
        text = text.strip("\r\n")
        self.replace(text if self.password else printable(text), *self.selection)


class Search(Field):
    """Takes no room until it is used."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter,down,tab", "keep", "back to the list"),
        key("escape", "drop", "clear"),
    ]

    def __init__(self, hint: str, left: Callable[[], None]) -> None:
        super().__init__(hint=hint)
        self._left = left
        self.display = False

    @property
    def words(self) -> list[str]:
        return self.value.casefold().split()

    def open(self) -> None:
        self.display = True
        self.screen.set_focus(self)

    def action_keep(self) -> None:
        self.display = bool(self.value)
        self._left()

    def action_drop(self) -> None:
        self.value = ""
        self.action_keep()


FORM_KEYS = (
    key("enter", "submit", ""),
    key("tab,down", "app.focus_next", ""),
    key("shift+tab,up", "app.focus_previous", ""),
)


class Dialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [key("escape,ctrl+c", "close", "")]
    HINTS: ClassVar[Sequence[tuple[str, str]]] = ()

    def __init__(self, heading: str) -> None:
        super().__init__()
        self._heading = heading
        self.hints = self.HINTS
        self._is_saving = False
        self._is_closed = False
        self.feedback = Static(classes="feedback", markup=False)

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._heading, "bold"), classes="heading")
            yield from self.body()
            yield KeyBar(self.hints)

    def on_mount(self) -> None:
        if fields := self.query(Field):
            self.set_focus(fields.first())

    def action_close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.dismiss()

    def save(self, work: Callable[[], Awaitable[object]]) -> None:
        """Closes once it has worked. Otherwise what was typed stays, beside the cause."""
        session = session_of(self)

        async def attempt() -> None:
            try:
                await work()
            except PROBLEMS as error:
                cause = paragraphs(session.backend.describe(error), ERROR)
                (session.say if self._is_closed else self.feedback.update)(cause)
            else:
                self.action_close()
            self._is_saving = False

        if not self._is_saving:
            self._is_saving = True
            self.feedback.update(plain("Working…", FAINT))
            session.start(attempt, is_write=True)


class Confirm(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [key("y", "agree", ""), key("n", "close", "")]
    HINTS = (("y", "yes"), ("n", "no"))

    def __init__(self, question: str, detail: str, agreed: Callable[[], object]) -> None:
        super().__init__(question)
        self._detail, self._agreed = detail, agreed

    def body(self) -> ComposeResult:
        yield Static(plain(self._detail), classes="feedback")

    def action_agree(self) -> None:
        self.action_close()
        self._agreed()


class Form(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [*FORM_KEYS]
    HINTS = (("enter", "confirm"), ("esc", "cancel"))

    def __init__(
        self,
        heading: str,
        note: str,
        fields: dict[str, Field],
        work: Callable[..., Awaitable[object]],
    ) -> None:
        """`work` is called with each field's text."""
        super().__init__(heading)
        self._note, self._fields, self._work = note, fields, work

    def body(self) -> ComposeResult:
        for label, field in self._fields.items():
            yield Static(plain(label))
            yield field
        self.feedback.update(plain(self._note, FAINT))
        yield self.feedback

    def action_submit(self) -> None:
        fields = self._fields.values()
        if empty := next((field for field in fields if not field.value.strip()), None):
            self.set_focus(empty)
        else:
            self.save(lambda: self._work(*(field.value for field in fields)))


class Help(Dialog):
    BINDINGS: ClassVar[list[BindingType]] = [key("q,question_mark,enter", "close", "")]
    HINTS = (("esc", "close"),)

    def __init__(self, page: str, bindings: Sequence[Binding]) -> None:
        super().__init__(f"Keys of the {page} page")
        self._meanings = [(each.key_display or each.key, each.tooltip) for each in bindings]

    def body(self) -> ComposeResult:
        meanings = [*self._meanings, ("↑ ↓", "Move; also j, k, PgUp, PgDn, Home and End")]
        rows = [fitted(plain(name, "bold cyan"), 7) + plain(what) for name, what in meanings]
        with VerticalScroll():
            yield Static(lines([*rows, Text(), Text("   ").join(map(state, STATES))]))
