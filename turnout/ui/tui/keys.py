"""Keys: each is declared once, for its action, the footer and the help."""

from collections.abc import Iterable

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.widgets import Static

from turnout.ui.tui.text import lines, plain

_NAMES = {"slash": "/", "question_mark": "?", "escape": "esc"}


def key(keys: str, action: str, label: str, meaning: str = "", shown: str | None = None) -> Binding:
    """With priority, so that keys which arrive together, as over SSH, act in their order."""
    first = keys.partition(",")[0]
    shown = shown or _NAMES.get(first, first)
    return Binding(keys, action, label, key_display=shown, priority=True, tooltip=meaning)


def listed(bindings: Iterable[BindingType]) -> list[Binding]:
    return [each for each in bindings if isinstance(each, Binding) and each.description]


class KeyBar(Static):
    """Wraps where Textual's footer would scroll, so that no key is out of sight."""

    def __init__(self, hints: Iterable[tuple[str, str]] = ()) -> None:
        super().__init__(markup=False)
        self._hints = list(hints)

    def show(self, bindings: Iterable[Binding]) -> None:
        hints = [(each.key_display or each.key, each.description) for each in bindings]
        if hints != self._hints:
            self._hints = hints
            self.on_resize()

    def on_resize(self) -> None:
        rows: list[Text] = []
        for name, label in self._hints:
            hint = plain(name, "bold cyan") + plain(f" {label}")
            if rows and rows[-1].cell_len + 2 + hint.cell_len <= self.size.width:
                rows[-1] += Text("  ") + hint
            else:
                rows.append(hint)
        self.update(lines(rows))
