"""The app picker."""

from collections.abc import Iterable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Static

from turnout.control import routes
from turnout.control.messages import AppEntry, AppRoutes, Apps, Outcome
from turnout.core.rules import default_action, listed_action
from turnout.core.text import folded
from turnout.core.verdict import BLOCK, Mode, kind_of
from turnout.ui.tui.dialogs import Search
from turnout.ui.tui.page import Page
from turnout.ui.tui.session import Session, on_thread
from turnout.ui.tui.text import FAINT, WARNING, lines, outcome, plain, warning
from turnout.ui.tui.widgets import Column, Table, key

_COLUMNS = (
    Column("", 3),
    Column("APP", 22, share=3),
    Column("CATEGORY", 13),
    Column("ROUTE", 22, share=1),
    Column("", 9),
)
_MODES = {
    "inclusive": "Only ticked apps use the VPN. The others go direct.",
    "exclusive": "Ticked apps skip the VPN. The others use it.",
}


class Ticks:
    """A tick sets an application apart from the mode's default, and outlasts a change of mode."""

    def __init__(self, saved: Apps) -> None:
        self.saved = saved
        self._mode: Mode | None = None
        self._chosen: dict[str, bool] = {}

    @property
    def mode(self) -> Mode:
        return self._mode or self.saved.mode

    @property
    def default(self) -> str:
        return default_action(self.mode)

    @property
    def has_changes(self) -> bool:
        return self.mode != self.saved.mode or bool(self._chosen and self.changes().routes)

    def switch_mode(self) -> None:
        self._mode = "inclusive" if self.mode == "exclusive" else "exclusive"

    def is_ticked(self, app: AppEntry) -> bool:
        return self._chosen.get(app.id, self._came_ticked(app))

    def set(self, app: AppEntry, ticked: bool) -> None:
        self._chosen[app.id] = ticked

    def action_of(self, app: AppEntry) -> str | None:
        """Of the rule that it would have. A named node stays, and so does a block left alone."""
        if not self.is_ticked(app):
            return None if self._came_ticked(app) else app.action
        wanted = listed_action(self.mode)
        return app.action if app.action and kind_of(app.action) == wanted else wanted

    def changes(self) -> AppRoutes:
        wanted = ((app, self.action_of(app)) for app in self.saved.apps)
        routes = {app.id: action for app, action in wanted if action != app.action}
        return AppRoutes(
            routes, None if self.mode == self.saved.mode else self.mode, self.saved.revision
        )

    def forget(self, saved: AppRoutes | None = None) -> None:
        """Drops every choice, or all but those made while `saved` was on its way."""
        if saved is None or saved.mode == self._mode:
            self._mode = None
        late = (a for a in self.saved.apps if saved and self.action_of(a) != a.action)
        self._chosen = {app.id: self.is_ticked(app) for app in late}

    def _came_ticked(self, app: AppEntry) -> bool:
        routes = (listed_action(self.saved.mode), listed_action(self.mode))
        return app.action is not None and kind_of(app.action) in routes


def in_bulk(apps: Iterable[AppEntry]) -> list[AppEntry]:
    """Those that a key for many may change: it never lifts a block."""
    return [app for app in apps if app.routable and app.action != BLOCK]


class AppsPage(Page[Apps]):
    LABEL = "Apps"
    IS_POLLED = False
    BINDINGS: ClassVar[list[BindingType]] = [
        key("space", "tick", "tick", "Tick or untick this app"),
        key("s", "save", "save", "Put the ticks and the mode into effect"),
        key("escape", "cancel", "cancel", "Clear the search; without one, drop what is not saved"),
        key("slash", "search", "search", "Search by name, id or category"),
        key("m", "mode", "mode", "Switch whether ticked apps use the VPN or skip it"),
        key("a", "set_shown(True)", "all", "Tick every app shown, except blocked ones"),
        key("n", "set_shown(False)", "none", "Untick every app shown"),
        key("i", "invert", "invert", "Invert the ticks of the apps shown"),
        key("c", "category", "category", "Tick or untick this app's whole category"),
        key("r", "rescan", "rescan", "Look for installed apps again"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._outcomes: dict[str, Outcome] = {}  # by the file, while no daemon runs
        self._ticks = Ticks(Apps(revision="", mode="exclusive", enabled=True, apps=[], presets={}))
        self._search = Search("search by name or category", self.leave_search)
        self._summary, self._detail = Static(classes="summary"), Static(classes="detail")
        self.table = Table[AppEntry](_COLUMNS, self._cells, lambda app: app.id, self._draw_detail)

    def compose(self) -> ComposeResult:
        yield from (self._summary, self._search, self.table, self._detail)

    @property
    def has_unsaved(self) -> bool:
        return self._ticks.has_changes

    def fetch(self) -> Apps:
        if not self.backend.is_live:
            self._outcomes = self.backend.read(routes.OUTLINE, routes.Nothing()).outcomes
        found = self.backend.read(routes.APPS, routes.Nothing())
        # `other` goes last, since it holds every running program that has no menu entry.
        found.apps.sort(
            key=lambda app: (not app.favourite, app.category == "other", app.name.casefold())
        )
        return found

    def draw(self) -> None:
        if self.data is None:
            self._summary.update(Text())
            self.table.show([], self.absence)
            return
        if self.data is not self._ticks.saved:
            if not self.has_unsaved:
                self._ticks.forget()
            self._ticks.saved = self.data
        apps, words = self.data.apps, self._search.words
        for word in words:
            apps = [a for a in apps if word in folded(f"{a.name} {a.id} {a.category}")]
        empty = "No app matches. Esc clears the search." if words else "No apps were found."
        self.table.show(apps, plain(empty, FAINT))
        self._summary.update(self._summarise(self.data))

    def on_input_changed(self) -> None:
        self.draw()

    def action_search(self) -> None:
        self._search.open()

    def action_tick(self) -> None:
        if (app := self.table.current) is None:
            return
        if app.routable:
            self._ticks.set(app, not self._ticks.is_ticked(app))
            self.draw()
        else:
            self.session.say(warning(f"{app.name} cannot be routed: only its launcher is known."))

    def action_set_shown(self, ticked: bool) -> None:
        for app in in_bulk(self.table.rows):
            self._ticks.set(app, ticked)
        self.draw()

    def action_invert(self) -> None:
        for app in in_bulk(self.table.rows):
            self._ticks.set(app, not self._ticks.is_ticked(app))
        self.draw()

    def action_category(self) -> None:
        if current := self.table.current:
            apps = in_bulk(a for a in self._ticks.saved.apps if a.category == current.category)
            ticked = not all(map(self._ticks.is_ticked, apps))
            for app in apps:
                self._ticks.set(app, ticked)
            self.draw()

    def action_mode(self) -> None:
        if self.data:
            self._ticks.switch_mode()
            self.draw()

    def action_cancel(self) -> None:
        if self._search.value:
            self._search.action_drop()
        elif self.has_unsaved:
            self._ticks.forget()
            self.session.say(plain("Dropped the unsaved changes."))
            self.enter()

    def action_save(self) -> None:
        sent: list[AppRoutes] = []

        def build() -> AppRoutes:
            sent.append(self._ticks.changes())
            return sent[0]

        async def save() -> None:
            await self.write(routes.ROUTE_APPS, build, "Saved the apps' routes")
            self._ticks.forget(sent[0])
            self.draw()

        if self.has_unsaved:
            self.session.start(save, is_write=True)
        else:
            self.session.say(plain("There is nothing to save."))

    def action_rescan(self) -> None:
        async def rescan() -> None:
            found = await on_thread(
                lambda: self.backend.read(routes.REFRESH_APPS, routes.Nothing())
            )
            await self.reload()
            self.session.say(plain(f"Apps found: {len(found.apps):,}."))

        self.session.say(plain("Looking for apps…", FAINT))
        self.session.start(rescan)

    def _summarise(self, saved: Apps) -> Text:
        ticked = sum(map(self._ticks.is_ticked, saved.apps))
        tally = plain(f"{ticked:,} of {len(saved.apps):,} ticked.")
        if self.has_unsaved:
            tally += plain(" Not saved yet: s saves, Esc cancels.", WARNING)
        rows = [plain(_MODES[self._ticks.mode], "bold"), tally]
        live = self.session.live
        if not saved.enabled:
            rows.append(
                warning("The rules are off, so ticks do nothing. On page 3, e turns them on.")
            )
        elif live and not live.status.gateway:
            rows.append(
                warning("The gateway is off: only programs set to use the proxy are covered.")
            )
        return lines(rows)

    def _cells(self, app: AppEntry) -> list[Text]:
        ticks = self._ticks
        action = ticks.action_of(app)
        outcomes = live.status.state.outcomes if (live := self.session.live) else self._outcomes
        goes = outcome((app.route if action == app.action else action) or ticks.default, outcomes)
        remark = warning("note") if app.note else plain("running" if app.running else "", FAINT)
        return [
            plain("[x]" if ticks.is_ticked(app) else "[ ]" if app.routable else " - "),
            plain(app.name, "" if app.routable else FAINT),
            plain(app.category, FAINT),
            goes if action else plain(goes.plain, FAINT),
            plain("unsaved", WARNING) if action != app.action else remark,
        ]

    def _draw_detail(self) -> None:
        rows = [warning(each) for each in self.data.warnings] if self.data else []
        if app := self.table.current:
            rows[:0] = [plain(app.id, FAINT), *([warning(app.note)] if app.note else [])]
        self._detail.update(lines(rows), layout=False)
