"""The frame: the tabs, the page in view, the message line and the footer."""

import threading
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widgets import ContentSwitcher, Static
from textual.worker import WorkerFailed

from turnout.config.edits import UndoRequest
from turnout.control import routes
from turnout.control.messages import Notice, Pulse
from turnout.ui.tui.apps_page import AppsPage
from turnout.ui.tui.backend import Backend, News
from turnout.ui.tui.devices_page import DevicesPage
from turnout.ui.tui.dialogs import Confirm, Field, Form, Help, Search
from turnout.ui.tui.flows_page import FlowsPage
from turnout.ui.tui.nodes_page import NodesPage
from turnout.ui.tui.page import Page
from turnout.ui.tui.profiles_page import ProfilesPage
from turnout.ui.tui.rules_page import RulesPage
from turnout.ui.tui.session import Session, on_thread
from turnout.ui.tui.status_page import StatusPage
from turnout.ui.tui.text import ERROR, FAINT, GOOD, LEVELS, WARNING, fitted, plain
from turnout.ui.tui.widgets import KeyBar, key, listed

PAGES = (StatusPage, FlowsPage, RulesPage, AppsPage, NodesPage, ProfilesPage, DevicesPage)

_STATES = {
    "paused": ("! paused", ERROR),
    "cut_off": ("✕ cut off", ERROR),
    "node_down": ("✕ node down", ERROR),
    "no_vpn": ("! no VPN", WARNING),
}


class Heard(Message):
    def __init__(self, news: News) -> None:
        super().__init__()
        self.news = news


class Frame(Screen[None]):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        key("U", "unlock", "unlock", "Open the encrypted configuration"),
        key("1", "open(0)", "page", "Go to that page; ← and → go to the one beside", "1-7"),
        *(key(str(at + 1), f"open({at})", "") for at in range(1, len(PAGES))),
        key("left,shift+tab", "turn(-1)", ""),
        key("right,tab", "turn(1)", ""),
        key("z,ctrl+z", "undo", "undo", "Take back the last change of the configuration"),
        key("question_mark", "help", "help", "Show this help"),
        key("q,ctrl+c", "app.quit", "quit", "Leave; the daemon goes on running"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.pages: list[Page[Any]] = [page(session) for page in PAGES]
        self.page = self.pages[0]
        self._tabs, self._banner = Static(id="tabs"), Static(id="banner")
        self._switcher = ContentSwitcher(*self.pages, initial=self.page.id)
        self._footer = KeyBar()

    def compose(self) -> ComposeResult:
        yield from (self._tabs, self._banner, self._switcher, self.session.message, self._footer)

    def on_mount(self) -> None:
        self.action_open(0)

    def on_resize(self) -> None:
        self._draw()

    def on_descendant_focus(self) -> None:
        self._draw()

    def on_heard(self, message: Heard) -> None:
        session, news = self.session, message.news
        if isinstance(news, Notice):
            session.notices.append(news)
            session.say(plain(news.message, LEVELS[news.level]))
        elif isinstance(news, list):
            session.notices.clear()
            session.notices.extend(news)
        elif isinstance(news, Pulse):
            if session.away:
                session.traffic.clear()
            session.away, session.pulse = None, news
            session.traffic.extend(news.traffic)
        else:
            if session.live:
                session.say(Text())
            session.away = news
        self._draw()
        if self.is_active:  # under a dialog, the page keeps the revision that it was opened on
            self.page.tick()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "unlock":
            return bool(self.session.away and self.session.away.is_locked)
        return action not in ("turn", "undo") or not isinstance(self.focused, Search)

    def action_open(self, index: int) -> None:
        self.page = self.pages[index]
        self._switcher.current = self.page.id
        self.session.say(Text())
        self.page.focus_list()
        self.page.enter()
        self._draw()

    def action_turn(self, step: int) -> None:
        self.action_open((self.pages.index(self.page) + step) % len(self.pages))

    async def action_help(self) -> None:
        shared = [b for b in listed(self.BINDINGS) if self.check_action(b.action, ())]
        await self.app.push_screen(Help(self.page.LABEL, listed(self.page.BINDINGS) + shared))

    def action_undo(self) -> None:
        session, page = self.session, self.page

        async def ask() -> None:
            change = await on_thread(
                lambda: session.backend.read(routes.NEXT_UNDO, routes.Nothing())
            )
            if change.token is None:
                session.say(plain("There is no change to take back."))
                return
            request = UndoRequest(change.token, force=change.discards_hand_edit)
            cautions = [*change.cautions]
            if change.discards_hand_edit:
                cautions.append("an edit made by hand since goes too; a copy of the file is kept")
            detail = [*change.summary[:3], *(f"! {each}" for each in cautions)]

            def undo() -> None:
                session.start(lambda: page.write(routes.UNDO, lambda: request), is_write=True)

            if self.is_active:
                await self.app.push_screen(
                    Confirm("Take back this change?", "\n".join(detail), undo)
                )

        if page.has_unsaved:
            session.say(plain("Save or cancel the ticks first.", WARNING))
        else:
            session.start(ask)

    async def action_unlock(self) -> None:
        file = self.session.backend.file

        async def unlock(passphrase: str | None = None) -> None:
            await on_thread(lambda: file.unlock(passphrase))
            await self.page.reload()

        if await on_thread(file.takes_passphrase):
            fields = {"Passphrase": Field(secret=True)}
            note = "The file stays encrypted."
            await self.app.push_screen(Form("Unlock the configuration", note, fields, unlock))
        else:
            self.session.start(unlock)

    def _draw(self) -> None:
        tabs = Text(" ") + Text(" ").join(
            plain(f"{number} {page.LABEL}", "reverse bold" if page is self.page else "")
            for number, page in enumerate(self.pages, 1)
        )
        room = max(1, self.size.width - tabs.cell_len - 1)
        self._tabs.update(tabs + fitted(self._daemon_state(), room, right=True), layout=False)
        banner = self.session.away.advice if self.session.away else ""
        if (text := plain(banner, WARNING)) != self._banner.content:
            self._banner.update(text)
        self._banner.display = bool(banner)
        owners = [self.focused] if isinstance(self.focused, Search) else [self.page, self]
        self._footer.show(
            each
            for owner in owners
            for each in listed(owner.BINDINGS)
            if owner.check_action(each.action, ())
        )

    def _daemon_state(self) -> Text:
        away, live = self.session.away, self.session.live
        if live is None:
            state = away.state if away else ""
            return plain(f"○ {state}", FAINT if state == "looking" else WARNING)
        return plain(*_STATES.get(live.status.state.kind, ("● running", GOOD)))


class TurnoutApp(App[None]):
    TITLE = "Turnout"
    CSS_PATH = "style.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False

    def __init__(self, backend: Backend) -> None:
        super().__init__(ansi_color=True)  # else NO_COLOR draws this theme black on black
        self.theme = "ansi-dark"  # the terminal's own colours, on its own background
        self.animation_level = "none"
        self.session = Session(self, backend)
        self.crash: BaseException | None = None
        self._stopping = threading.Event()

    def get_default_screen(self) -> Frame:
        self.frame = Frame(self.session)
        return self.frame

    def on_mount(self) -> None:
        threading.Thread(target=self._follow, daemon=True).start()

    def on_unmount(self) -> None:
        self._stopping.set()

    async def on_event(self, event: events.Event) -> None:
        """Text enters a field here, so that it keeps its order with the keys that are bound."""
        typed = None
        if isinstance(event, events.Paste):
            typed = event.text
        elif isinstance(event, events.Key) and not event.is_forwarded:
            typed = event.character if event.is_printable else None
            if not self.session.writes:
                self.session.say(Text())
        if typed and isinstance(self.focused, Field):
            self.focused.take(typed)
        else:
            await super().on_event(event)

    async def action_quit(self) -> None:
        if any(page.has_unsaved for page in self.frame.pages):
            detail = "The ticks on the Apps page have not been saved."
        elif self.session.writes:
            detail = "A change is still being saved, and may be lost."
        else:
            return self.exit()
        if not isinstance(self.screen, Confirm):
            await self.push_screen(Confirm("Quit anyway?", detail, self.exit))
        return None

    def _follow(self) -> None:
        try:
            for news in self.session.backend.follow(self._stopping):
                self.frame.post_message(Heard(news))
        except Exception as error:
            if not self._stopping.is_set():
                self.call_from_thread(self._handle_exception, error)

    def _handle_exception(self, error: Exception) -> None:
        self.crash = self.crash or (error.error if isinstance(error, WorkerFailed) else error)
        super()._handle_exception(error)

    def _print_error_renderables(self) -> None:
        """Textual would print each frame's variables, a node's link among them."""
