"""Dialogs that answer while you type: a new rule, and where a target would go."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, cast

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Static

from turnout.config.edits import AddRule
from turnout.control import routes
from turnout.control.messages import ExplainQuery, Proposal, RuleDraft
from turnout.core.errors import BadInput
from turnout.ui.cli.explain import from_program
from turnout.ui.tui import text
from turnout.ui.tui.backend import PROBLEMS, Backend
from turnout.ui.tui.dialogs import FORM_KEYS, Dialog, Field
from turnout.ui.tui.keys import key
from turnout.ui.tui.session import on_thread
from turnout.ui.tui.text import ERROR, FAINT, GOOD, lines, paragraphs, plain, route, warning

TYPING_PAUSE = 0.15
_EXAMPLES = """\
example.com      that name and all below it
10.8.0.0/16      a network
app:firefox      a program, and what it starts
port:53 udp      several conditions must all hold"""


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
        place = "at the end" if before is None else f"before rule {before}"
        super().__init__(f"Add a rule {place}", backend)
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
            self.save(lambda: self._add(AddRule(draft.rule, draft.via, draft.before)))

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
        return RuleDraft(rule, None if "->" in rule else self._routes[self._route], self._before)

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
