"""The state that the pages and dialogs share, and how they run blocking work."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from rich.text import Text
from textual.app import App
from textual.dom import DOMNode
from textual.widgets import Static

from turnout.control.messages import Applied, Notice, Pulse, Sample
from turnout.ui.cli.output import count
from turnout.ui.tui.backend import PROBLEMS, Away, Backend
from turnout.ui.tui.text import ERROR, GOOD, lines, paragraphs, plain, warning

Result = TypeVar("Result")

KEPT_SAMPLES = 300
KEPT_NOTICES = 20


async def on_thread(work: Callable[[], Result]) -> Result:
    """Unlike with `asyncio.to_thread`, a daemon that never answers cannot hold up the exit."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Session:
    def __init__(self, app: App[Any], backend: Backend) -> None:
        self._app = app
        self.backend = backend
        self.away: Away | None = Away("looking", "")
        self.pulse: Pulse | None = None  # the last one, even when the daemon is away
        self.traffic: deque[Sample] = deque(maxlen=KEPT_SAMPLES)
        self.notices: deque[Notice] = deque(maxlen=KEPT_NOTICES)
        self.writes = 0  # under way
        self.message = Static(id="message", markup=False)
        self.message.display = False

    @property
    def live(self) -> Pulse | None:
        return None if self.away else self.pulse

    def say(self, text: Text) -> None:
        self.message.update(text)
        self.message.display = bool(text)

    @property
    def warnings(self) -> list[str]:
        return self.live.status.warnings if self.live else []

    def report(self, applied: Applied, known: list[str], headline: str = "", tip: str = "") -> None:
        """`known` are the warnings from before the change, which the status page shows."""
        said = f"✓ {(headline or '; '.join(applied.summary) or 'Saved').rstrip('.')}."
        if applied.ended_flows:
            said += f" Ended {count(applied.ended_flows, 'flow')}."
        if not self.backend.is_live:
            said += " In effect at the next `turnout run`."
        warnings = (self.backend.shorten(each) for each in applied.warnings if each not in known)
        self.say(lines([plain(said, GOOD) + plain(tip and f" {tip}"), *map(warning, warnings)]))

    def start(self, work: Callable[[], Awaitable[object]], is_write: bool = False) -> None:
        """Runs it in the background, and shows why if it fails."""

        async def run() -> None:
            try:
                await work()
            except PROBLEMS as error:
                self.say(paragraphs(self.backend.describe(error), ERROR))
            finally:
                self.writes -= is_write

        self.writes += is_write
        self._app.run_worker(cast(Any, run))


def session_of(node: DOMNode) -> Session:
    return cast(Session, cast(Any, node.app).session)
