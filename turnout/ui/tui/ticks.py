"""What the app picker's ticks mean, until they are saved."""

from collections.abc import Iterable

from turnout.control.app_messages import AppEntry, AppRoutes, Apps
from turnout.core.rules import default_action, listed_action
from turnout.core.verdict import BLOCK, Mode, kind_of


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
