"""Text fields and dialogs, including those that check a rule or explain a target as you type."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, cast

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from turnout.config.edits import AddRule
from turnout.control import routes
from turnout.control.messages import ExplainQuery, Proposal, RuleDraft
from turnout.core.errors import BadInput
from turnout.core.text import folded, printable
from turnout.ui.cli.explain import from_program
from turnout.ui.tui import text
from turnout.ui.tui.backend import PROBLEMS, Backend
from turnout.ui.tui.session import on_thread, session_of
from turnout.ui.tui.text import (
    ERROR,
    FAINT,
    GOOD,
    STATES,
    fitted,
    lines,
    paragraphs,
    plain,
    route,
    state,
    warning,
)
from turnout.ui.tui.widgets import KeyBar, key

FORM_KEYS = (
    key("enter", "submit", ""),
    key("tab,down", "app.focus_next", ""),
    key("shift+tab,up", "app.focus_previous", ""),
)

TYPING_PAUSE = 0.15
_EXAMPLES = """\
example.com      that name and all below it
10.8.0.0/16      a network
app:firefox      a program, and what it starts
port:53 udp      several conditions must all hold"""


class Field(Input):
    """Textual would act on Backspace only after the letters that arrived with it."""

    BINDINGS: ClassVar[list[BindingType]] = [
        dataclasses.replace(each, priority=True) for each in Binding.make_bindings(Input.BINDINGS)
    ]

    def __init__(
        self, value: str = "", hint: str = "", secret: bool = False, optional: bool = False
    ) -> None:
        super().__init__(printable(value), hint, password=secret, select_on_focus=False)
        self.optional = optional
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
        return folded(self.value).split()

    def open(self) -> None:
        self.display = True
        self.screen.set_focus(self)

    def action_keep(self) -> None:
        self.display = bool(self.value)
        self._left()

    def action_drop(self) -> None:
        self.value = ""
        self.action_keep()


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
        yield Static(paragraphs(self._detail), classes="feedback")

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
        if empty := next((f for f in fields if not (f.optional or f.value.strip())), None):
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


class _Answering(Dialog):
    def __init__(self, heading: str, backend: Backend) -> None:
        super().__init__(heading)
        self._backend = backend
        self._one_at_a_time = asyncio.Lock()

    def ask(self, answer: Callable[[], Text], wait: float = 0) -> None:
        """Shows `answer`, from a thread, unless a newer question overtakes it."""

        async def work() -> Text:
            try:
                return await on_thread(answer)
            except PROBLEMS as error:
                return paragraphs(self._backend.describe(error), ERROR)
            finally:
                self._one_at_a_time.release()

        async def show() -> None:
            await asyncio.sleep(wait)
            await self._one_at_a_time.acquire()
            self.feedback.update(await asyncio.shield(work()))

        self.run_worker(cast(Any, show), group="answer", exclusive=True)


class RuleDialog(_Answering):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "submit", ""),
        key("tab", "route(1)", ""),
        key("shift+tab", "route(-1)", ""),
        key("down", "propose(1)", ""),
        key("up", "propose(-1)", ""),
    ]
    HINTS = (("enter", "add"), ("tab", "next route"), ("esc", "cancel"))

    def __init__(
        self,
        backend: Backend,
        actions: Sequence[str],
        first_action: str,
        before: int | None,
        add: Callable[[AddRule], Awaitable[object]],
        proposals: Sequence[Proposal] = (),
    ) -> None:
        place = "" if before is None else f" before rule {before}"
        super().__init__(f"Add a rule{place}", backend)
        self._routes, self._route = actions, actions.index(first_action)
        self._before, self._add = before, add
        self._proposals, self._proposal = proposals, 0
        if proposals:
            self.hints = [("↑ ↓", "what it matches"), *self.HINTS]
        self._field = Field(proposals[0].condition if proposals else "", "what it should match")
        self._offers, self._choice = Static(classes="choice"), Static(classes="choice")

    def body(self) -> ComposeResult:
        if self._proposals:
            yield self._offers
        yield from (self._field, self._choice, self.feedback)

    def on_mount(self) -> None:
        self.on_input_changed()

    def on_input_changed(self) -> None:
        draft = self._draft()
        offers = (
            plain(f"> {each.label}", "reverse")
            if each.condition == draft.rule
            else plain(f"  {each.label}")
            for each in self._proposals
        )
        self._offers.update(lines(offers))
        self._choice.update(
            plain("Route: ") + (self._choices() if draft.via else plain("as typed"))
        )
        self.ask(lambda: self._check(draft), TYPING_PAUSE if draft.rule else 0)

    def action_submit(self) -> None:
        if (draft := self._draft()).rule:
            self.workers.cancel_group(self, "answer")
            edit = AddRule(draft.rule, draft.via, draft.before, typed=True, lift=True)
            self.save(lambda: self._add(edit))

    def action_route(self, step: int) -> None:
        self._route = (self._route + step) % len(self._routes)
        self.on_input_changed()

    def action_propose(self, step: int) -> None:
        if self._proposals:
            self._proposal = (self._proposal + step) % len(self._proposals)
            self._field.value = plain(self._proposals[self._proposal].condition).plain
            self._field.action_end()

    def _choices(self) -> Text:
        start = self._route - self._route % 4  # there may be hundreds of nodes
        shown = [
            plain(f"[{route(name).plain}]", "reverse")
            if at == self._route
            else Text(" ") + route(name) + Text(" ")
            for at, name in enumerate(self._routes[start : start + 4], start)
        ]
        return Text(" ").join(shown) + plain(" …" if len(self._routes) > 4 else "")

    def _draft(self) -> RuleDraft:
        rule = self._field.value.strip()
        via = None if "->" in rule else self._routes[self._route]
        return RuleDraft(rule, via, self._before, typed=True, lift=True)

    def _check(self, draft: RuleDraft) -> Text:
        if not draft.rule:
            return paragraphs(_EXAMPLES, FAINT)
        check, shorten = self._backend.read(routes.CHECK_RULE, draft), self._backend.shorten
        if check.error is not None:
            return paragraphs(f"✕ {shorten(check.error)}", ERROR)
        # Where its traffic goes is left out beside a warning, which may say that it has none.
        effects = (plain(s.partition(": ")[0] if check.warnings else s) for s in check.summary)
        warnings = (warning(shorten(each)) for each in check.warnings)
        return lines([plain(f"✓ {check.rule}", GOOD), *warnings, *effects])


class ExplainDialog(_Answering):
    BINDINGS: ClassVar[list[BindingType]] = [*FORM_KEYS]
    HINTS = (("enter", "ask"), ("tab", "next field"), ("esc", "close"))

    def __init__(self, backend: Backend) -> None:
        super().__init__("Where would this go?", backend)
        self._target = Field(hint="a name, an address or a URL")
        self._program = Field(hint="from which program (optional)")

    def body(self) -> ComposeResult:
        yield from (self._target, self._program, self.feedback)

    def action_submit(self) -> None:
        """Not while typing: each half-typed name would be sent to a resolver."""
        target, program = self._target.value.strip(), self._program.value.strip()
        if target:
            self.feedback.update(plain("Asking…", FAINT))
            self.ask(lambda: self._explain(target, program))

    def _explain(self, target: str, program: str) -> Text:
        query = from_program(ExplainQuery(target), program or None)
        (outcome,) = self._backend.read(routes.EXPLAIN, [query])
        if (found := outcome.explanation) is None:
            raise BadInput(outcome.error)
        rows = [
            plain(f"{found.target} → ") + route(found.action, found.node),
            plain(text.decider(found.rule, found.rule_text, found.reason)),
            *([warning(f"refused for now: {found.refused}")] if found.refused else []),
            *(plain(f"list entry: {entry}", FAINT) for entry in found.entries[:2]),
            *([plain(f"address: {found.address}", FAINT)] if found.address else []),
            *(plain(note, FAINT) for note in found.notes),
        ]
        return lines(rows)
