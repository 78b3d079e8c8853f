"""The widgets that pages share: the key bar, and a table that draws only the rows in view.

Each key is declared once, for its action, the footer and the help. The table keeps its cursor on
a row as others come and go.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.widgets import Static

from turnout.ui.tui.text import FAINT, fitted, lines, plain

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


Row = TypeVar("Row")


class Column(NamedTuple):
    title: str
    width: int  # the least
    share: int = 0  # of the spare width
    right: bool = False
    needs: int = 0  # it is left out of a narrower table


class Table(Widget, Generic[Row], can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(keys, action, show=False, priority=True)
        for keys, action in {
            "up,k": "step(-1)",
            "down,j": "step(1)",
            "pageup": "leap(-1)",
            "pagedown": "leap(1)",
            "home": "first",
            "end": "last",
        }.items()
    ]

    def __init__(
        self,
        columns: Sequence[Column],
        cells: Callable[[Row], Sequence[Text]],
        key: Callable[[Row], Hashable],
        moved: Callable[[], None],
    ) -> None:
        super().__init__()
        self._columns, self._cells, self._key, self._moved = columns, cells, key, moved
        self.rows: Sequence[Row] = ()
        self._when_empty = Text()
        self._cursor = self._top = 0

    @property
    def current(self) -> Row | None:
        return self.rows[self._cursor] if self.rows else None

    def show(self, rows: Sequence[Row], when_empty: Text) -> None:
        before = self.current
        self.rows, self._when_empty = rows, when_empty
        self.set_class(not rows, "-empty")
        found = None if before is None else self._index_of(self._key(before))
        if found is not None and self._top:
            self._top += found - self._cursor
        self._place(self._cursor if found is None else found)

    def select(self, key: Hashable) -> None:
        if (found := self._index_of(key)) is not None:
            self._place(found)

    def action_step(self, rows: int) -> None:
        self._place(self._cursor + rows)

    def action_leap(self, pages: int) -> None:
        self.action_step(pages * self._room)

    def action_first(self) -> None:
        self._place(0)

    def action_last(self) -> None:
        self._place(len(self.rows))

    def render(self) -> Text:
        if not self.rows:
            return self._when_empty
        room, widths = self._room, self._widths()
        self._top = max(0, self._cursor - room + 1, min(self._top, self._cursor))
        self._top = min(self._top, max(0, len(self.rows) - room))
        drawn = [self._line(" ", [plain(each.title, "bold") for each in self._columns], widths)]
        for index, row in enumerate(self.rows[self._top : self._top + room], self._top):
            if index == self._cursor:
                line = self._line(">", self._cells(row), widths)
                drawn.append(plain(line.plain, "reverse"))
            else:
                drawn.append(self._line(" ", self._cells(row), widths))
        if len(self.rows) > room:
            position = plain(f"{self._cursor + 1:,} of {len(self.rows):,} ", FAINT)
            drawn.append(fitted(position, self.size.width, right=True))
        return lines(drawn)

    @property
    def _room(self) -> int:
        """Rows in view, between the titles and the line that tells the position."""
        below_titles = self.size.height - 1
        return max(1, below_titles - (len(self.rows) > below_titles))

    def _index_of(self, key: Hashable) -> int | None:
        return next((at for at, row in enumerate(self.rows) if self._key(row) == key), None)

    def _place(self, index: int) -> None:
        self._cursor = max(0, min(index, len(self.rows) - 1))
        self.refresh()
        self._moved()

    def _widths(self) -> dict[int, int]:
        total = self.size.width
        shown = {at: each for at, each in enumerate(self._columns) if each.needs <= total}
        spare = max(0, total - 1 - sum(each.width + 2 for each in shown.values()))
        shares = sum(each.share for each in shown.values()) or 1
        return {at: each.width + spare * each.share // shares for at, each in shown.items()}

    def _line(self, mark: str, cells: Sequence[Text], widths: dict[int, int]) -> Text:
        parts = (fitted(cells[at], width, self._columns[at].right) for at, width in widths.items())
        return fitted(Text(f"{mark} ") + Text("  ").join(parts), self.size.width)
