"""One-line text fields."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input

from turnout.core.text import printable
from turnout.ui.tui.keys import key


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
