"""What every page does: fetch on a thread, show, and write one change at a time."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from rich.text import Text
from textual.containers import Vertical

from turnout.config.edits import Edit, EditRequest
from turnout.config.errors import ConfigError
from turnout.control import routes
from turnout.control.messages import Applied
from turnout.ui.tui.backend import PROBLEMS, Stale
from turnout.ui.tui.dialogs import Search
from turnout.ui.tui.session import Session, on_thread
from turnout.ui.tui.text import ERROR, FAINT, paragraphs, plain

Data = TypeVar("Data")

REST_PER_FETCH = 4  # a slow fetch is repeated less often, to spare the daemon


class Page(Vertical, Generic[Data]):
    LABEL: ClassVar[str]
    IS_POLLED: ClassVar[bool] = True  # else it is fetched when shown, and when the file changes

    def __init__(self, session: Session) -> None:
        super().__init__(id=self.LABEL.lower())
        self.session = session
        self.backend = session.backend
        self.data: Data | None = None
        self.absence = plain("Loading…", FAINT)  # why there is no data
        self._lock = asyncio.Lock()
        self._rests_until = 0.0
        self._fetched_at: object = None

    def fetch(self) -> Data:
        """Runs on a thread."""
        raise NotImplementedError

    def draw(self) -> None:
        raise NotImplementedError

    @property
    def revision(self) -> str | None:
        """Of the configuration that is on the screen."""
        return getattr(self.data, "revision", None)

    @property
    def has_unsaved(self) -> bool:
        return False

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not isinstance(self.screen.focused, Search)

    def focus_list(self) -> None:
        self.screen.set_focus(self.query_one("Table, VerticalScroll"))

    def leave_search(self) -> None:
        self.draw()  # now, since the next key acts on a row
        self.focus_list()

    def enter(self) -> None:
        self.draw()
        self._rests_until, self._fetched_at = 0.0, None
        self.tick()

    def tick(self) -> None:
        if self._lock.locked() or self.has_unsaved or time.monotonic() < self._rests_until:
            return
        if self.IS_POLLED or self.data is None or self._fetched_at != self.backend.version:
            self.session.start(self.reload)

    async def reload(self) -> None:
        async with self._lock:
            await self._load()

    def edit(self, build: Callable[[], list[Edit]]) -> None:
        self.session.start(lambda: self.apply(build), is_write=True)

    async def apply(self, build: Callable[[], list[Edit]]) -> Applied:
        return await self.write(routes.EDIT, lambda: EditRequest(build(), self.revision))

    async def write(
        self,
        route: routes.Route[Any, Applied],
        build: Callable[[], Any],
        headline: str = "",
        tip: str = "",
    ) -> Applied:
        """`build` runs once the writes before it are on the screen, so keys may be typed ahead."""
        async with self._lock:
            message, known = build(), self.session.warnings
            self.session.say(plain("Saving…", FAINT))
            try:
                applied = await on_thread(lambda: self.backend.write(route, message))
            except PROBLEMS as error:
                self.session.say(Text())
                if isinstance(error, Stale):
                    await self._load()
                raise
            await self._load()
            self.session.report(applied, known, headline, tip)
            return applied

    async def _load(self) -> None:
        began, self._fetched_at = time.monotonic(), self.backend.version
        try:
            self.data = await on_thread(self.fetch)
        except PROBLEMS as error:
            self.data, self.absence = None, paragraphs(self.backend.describe(error), ERROR)
            if isinstance(error, ConfigError):
                self.absence += paragraphs("\n\nThis page returns once the file can be read.")
        self._rests_until = began + REST_PER_FETCH * min(time.monotonic() - began, 2)
        if self.is_attached:
            self.draw()
