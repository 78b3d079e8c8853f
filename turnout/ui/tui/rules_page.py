"""The active profile's rules, in the order that they are tried."""

from collections import Counter
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Static

from turnout.config.edits import (
    AddRule,
    Edit,
    EditRule,
    MoveRule,
    RemoveRule,
    SetEnabled,
    SetMode,
    SwitchRule,
)
from turnout.control import routes
from turnout.control.messages import IN_FORCE_WORDS, OffRuleInfo, Outcome, RuleInfo, RuleRow, Rules
from turnout.control.rule_rows import label_of, with_off
from turnout.core.errors import BadInput
from turnout.core.rules import listed_action
from turnout.core.verdict import TUNNEL, Mode
from turnout.ui.cli import output
from turnout.ui.tui import text
from turnout.ui.tui.dialogs import Confirm, ExplainDialog, Field, Form, RuleDialog
from turnout.ui.tui.page import Page
from turnout.ui.tui.session import Session
from turnout.ui.tui.text import FAINT, WARNING, lines, outcome, plain, warning
from turnout.ui.tui.widgets import Column, Table, key

_COLUMNS = (
    Column("#", 5, right=True),
    Column("MATCHES", 24, share=3),
    Column("ROUTE", 14, share=1),
    Column("HITS", 7, right=True),
    Column("", 14),
)


class _Listed(NamedTuple):
    identity: tuple[str, int]  # its text, and which of the rules with that text it is
    rule: RuleRow | OffRuleInfo


class RulesPage(Page[Rules]):
    LABEL = "Rules"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("a", "add", "add", "Add a rule at the end"),
        key("i", "add(True)", "insert", "Add a rule above this one"),
        key("enter", "change", "edit", "Edit this rule"),
        key("space", "switch", "off/on", "Switch this rule off, or on again"),
        key("x,delete", "remove", "remove", "Remove this rule"),
        key("K,shift+up", "move(-1)", "move up", "Try this rule earlier; also Shift+↑"),
        key("J,shift+down", "move(1)", "move down", "Try this rule later; also Shift+↓"),
        key("m", "mode", "mode", "Switch where all that no rule matches goes"),
        key("e", "enable", "all off/on", "Use the rules, or ignore them all"),
        key("w", "explain", "where would this go?", "Ask which rule wins for a name or an address"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._outcomes: dict[str, Outcome] = {}  # by the file, while no daemon runs
        self._summary, self._detail = Static(classes="summary"), Static(classes="detail")
        self.table = Table[_Listed](_COLUMNS, self._cells, lambda r: r.identity, self._draw_detail)

    def compose(self) -> ComposeResult:
        yield from (self._summary, self.table, self._detail)

    def fetch(self) -> Rules:
        if not self.backend.is_live:
            self._outcomes = self.backend.read(routes.OUTLINE, routes.Nothing()).outcomes
        return self.backend.read(routes.RULES, routes.Nothing())

    def _route(self, action: str) -> Text:
        outcomes = live.status.outcomes if (live := self.session.live) else self._outcomes
        return outcome(action, outcomes)

    def draw(self) -> None:
        if (rules := self.data) is None:
            self._summary.update(Text())
            self.table.show([], self.absence)
            return
        head = plain(f"Profile {rules.profile}", "bold") + plain(f", {rules.mode} mode. ")
        if rules.enabled:
            tail = plain("What no rule matches goes ") + self._route(rules.default)
            if self.backend.is_live:
                tail += plain(f" ({output.count(rules.default_hits, 'hit')})", FAINT)
        else:
            head += plain("The rules are off.", WARNING)
            tail = plain("All but private destinations go ") + self._route(TUNNEL)
        self._summary.update(lines([head + plain("The first match wins." * rules.enabled), tail]))
        seen: Counter[str] = Counter()
        rows = []
        for rule in with_off(rules.rules, rules.off):
            seen[rule.rule] += 1
            rows.append(_Listed((rule.rule, seen[rule.rule]), rule))
        self.table.show(rows, plain("No rules yet. Press a to add one.", FAINT))

    async def action_add(self, above: bool = False) -> None:
        if (rules := self.data) is None:
            return

        async def add(edit: AddRule) -> None:
            known = {row.identity for row in self.table.rows}
            await self.apply(lambda: [edit])
            self.table.select(
                next((r.identity for r in self.table.rows if r.identity not in known), None)
            )

        before = None
        if above and (row := self.table.current):
            before = row.rule.after + 1 if isinstance(row.rule, OffRuleInfo) else row.rule.number
        listed = listed_action(rules.mode)
        await self.app.push_screen(RuleDialog(self.backend, rules.actions, listed, before, add))

    async def action_change(self) -> None:
        if (row := self.table.current) is None:
            return

        async def change(typed: str) -> None:
            at = next((i for i, r in enumerate(self.table.rows) if r.identity == row.identity), 0)
            await self.apply(self._by_number(row, lambda rule: EditRule(label_of(rule), typed)))
            if at < len(self.table.rows):
                self.table.select(self.table.rows[at].identity)

        fields = {"Conditions -> route": Field(row.rule.rule)}
        note = "It keeps its place and its comments."
        await self.app.push_screen(Form(f"Edit rule {label_of(row.rule)}", note, fields, change))

    def action_switch(self) -> None:
        def switch(rule: RuleInfo) -> Edit:
            return SwitchRule(label_of(rule), isinstance(rule, OffRuleInfo))

        if row := self.table.current:
            self.edit(self._by_number(row, switch))

    async def action_remove(self) -> None:
        if row := self.table.current:
            remove = self._by_number(row, lambda rule: RemoveRule(label_of(rule)))
            question = f"Remove rule {label_of(row.rule)}?"
            await self.app.push_screen(Confirm(question, row.rule.rule, lambda: self.edit(remove)))

    def action_move(self, step: int) -> None:
        def move(rule: RuleInfo) -> Edit:
            if isinstance(rule, OffRuleInfo):
                raise BadInput("That rule is off. Switch it on to move it.")
            number = rule.number
            if not 1 <= number + step <= len(self.data.rules if self.data else ()):
                raise BadInput(f"That rule is already the {'first' if step < 0 else 'last'}.")
            return MoveRule(str(number), number + step)

        if row := self.table.current:
            self.edit(self._by_number(row, move))

    async def action_mode(self) -> None:
        if (rules := self.data) is None:
            return
        mode: Mode = "inclusive" if rules.mode == "exclusive" else "exclusive"
        rest, bare = "go direct", "take the VPN"
        if mode == "exclusive":
            rest, bare = bare, rest
        detail = f"What no rule matches will {rest}. Rules that name no route will {bare}."
        question = f"Switch to {mode} mode?"
        await self.app.push_screen(
            Confirm(question, detail, lambda: self.edit(lambda: [SetMode(mode)]))
        )

    async def action_enable(self) -> None:
        if (rules := self.data) is None:
            return
        if not rules.enabled:
            self.edit(lambda: [SetEnabled(True)])
            return
        detail = "Nothing will be blocked, and all but private destinations will take the VPN."
        await self.app.push_screen(
            Confirm("Ignore every rule?", detail, lambda: self.edit(lambda: [SetEnabled(False)]))
        )

    async def action_explain(self) -> None:
        await self.app.push_screen(ExplainDialog(self.backend))

    def _by_number(
        self, row: _Listed, edit: Callable[[RuleInfo], Edit]
    ) -> Callable[[], list[Edit]]:
        """Its number is looked up late, since an earlier key may still be moving it."""

        def build() -> list[Edit]:
            for each in self.table.rows:
                if each.identity == row.identity:
                    return [edit(each.rule)]
            raise BadInput(f"The rule {row.rule.rule} is no longer there.")

        return build

    def _cells(self, row: _Listed) -> list[Text]:
        rule = row.rule
        if isinstance(rule, OffRuleInfo):
            return [plain(each, FAINT) for each in ("off", rule.condition, rule.action, "-", "")]
        standing = IN_FORCE_WORDS[rule.in_force] if rule.in_force else ""
        until = plain(f"until {text.clock(rule.until)}" if rule.until else standing, FAINT)
        return [
            plain(str(rule.number), FAINT),
            plain(rule.condition, "" if self.data and self.data.enabled else FAINT),
            self._route(rule.action),
            plain(f"{rule.hits:,}" if self.backend.is_live else "-"),
            warning("warning") if rule.warnings else until,
        ]

    def _draw_detail(self) -> None:
        rule = row.rule if (row := self.table.current) else None
        if isinstance(rule, RuleRow) and rule.warnings:
            self._detail.update(lines(warning(self.backend.shorten(w)) for w in rule.warnings))
        else:
            self._detail.update(plain(f"Line {rule.line}: {rule.rule}" if rule else "", FAINT))
