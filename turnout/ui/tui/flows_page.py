"""The open flows, and the keys that turn one into a rule."""

import time
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widgets import Static

from turnout.config.edits import AddRule, Edit, EditRequest, MoveRule, RemoveRule
from turnout.control import routes
from turnout.control.messages import FlowIds, FlowInfo, FlowQuery, Proposal, Rules
from turnout.core.addresses import show_endpoint
from turnout.core.errors import Failure
from turnout.core.text import folded
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.ui.cli import output
from turnout.ui.tui import text
from turnout.ui.tui.dialogs import RuleDialog, Search
from turnout.ui.tui.page import Page
from turnout.ui.tui.session import Session, on_thread
from turnout.ui.tui.text import FAINT, GOOD, lines, plain, route
from turnout.ui.tui.widgets import Column, Table, key

_COLUMNS = (
    Column("APP", 10, share=1),
    Column("DESTINATION", 24, share=4),
    Column("ROUTE", 11, share=1),
    Column("RULE", 7, share=3),
    Column("AGE", 6, right=True, needs=100),
    Column("SENT", 8, right=True, needs=100),
    Column("RECEIVED", 8, right=True),
)


class _Listed(NamedTuple):
    flow: FlowInfo
    words: str  # what the filter looks through
    has_ended: bool = False

    @property
    def identity(self) -> tuple[int, int]:
        return self.flow.id, self.flow.port


class FlowsPage(Page[list[_Listed]]):
    LABEL = "Flows"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("v", "send('tunnel')", "via VPN", "Add a rule: this destination takes the VPN"),
        key("d", "send('direct')", "direct", "Add a rule: this destination goes direct"),
        key("b", "send('block')", "block", "Add a rule: this destination is blocked"),
        key("r,enter", "compose", "other rule", "Choose the rule's condition and route yourself"),
        key("u", "undo", "undo", "Take back the rule that v, d or b last added"),
        key("x,delete", "close", "close", "End this flow"),
        key("slash", "search", "filter", "Show only flows with all these words; Esc clears it"),
        key("escape", "clear", ""),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._search = Search("filter by app, destination, route or rule", self.leave_search)
        self._detail = Static(classes="detail")
        self._is_composing = False  # what is typed meanwhile is meant for the dialog
        self._undo: EditRequest | None = None
        self.table = Table[_Listed](_COLUMNS, _cells, lambda row: row.identity, self._draw_detail)

    def compose(self) -> ComposeResult:
        yield from (self._search, self.table, self._detail)

    def fetch(self) -> list[_Listed]:
        if not self.backend.is_live:
            return []
        flows = self.backend.read(routes.FLOWS, FlowQuery(owners=True))
        flows.sort(key=lambda flow: (flow.started, flow.id), reverse=True)
        return [_Listed(flow, _words(flow)) for flow in flows]

    def draw(self) -> None:
        rows, current, words = self.data or [], self.table.current, self._search.words
        if current and self.backend.is_live and all(r.flow.id != current.flow.id for r in rows):
            # It stays while the cursor is on it, or a key meant for it would hit its neighbour.
            at = sum(row.flow.started >= current.flow.started for row in rows)
            rows = [*rows[:at], current._replace(has_ended=True), *rows[at:]]
        for word in words:
            rows = [row for row in rows if word in row.words]
        empty = "No flow matches. Esc clears the filter." if words else "No open flows."
        if not self.backend.is_live:
            empty = "Flows appear here while the daemon runs."
        self.table.show(rows, self.absence if self.data is None else plain(empty, FAINT))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self._is_composing and super().check_action(action, parameters)

    def on_input_changed(self) -> None:
        self.draw()

    def action_search(self) -> None:
        self._search.open()

    def action_clear(self) -> None:
        self._search.action_drop()

    def action_close(self) -> None:
        async def close(flow: FlowInfo) -> None:
            done = await on_thread(
                lambda: self.backend.read(routes.CLOSE_FLOWS, FlowIds([flow.id]))
            )
            await self.reload()
            what = "Closed the flow to {}." if done.closed else "The flow to {} had already ended."
            self.session.say(plain(what.format(_destination(flow)), GOOD))

        if row := self.table.current:
            self.session.start(lambda: close(row.flow))

    def action_send(self, action: str) -> None:
        async def send(flow: FlowInfo) -> None:
            rules, proposals = await on_thread(lambda: self._options(flow))
            edit = AddRule(proposals[0].condition, action, _place_for(flow, rules))
            applied = await self.write(
                routes.EDIT, lambda: EditRequest([edit], rules.revision), tip="u undoes it."
            )
            self._undo = EditRequest(_reversal(edit, rules), applied.revision)

        if row := self.table.current:
            self.session.start(lambda: send(row.flow), is_write=True)

    def action_undo(self) -> None:
        request, self._undo = self._undo, None
        if request is None:
            self.session.say(plain("There is nothing to undo."))
        else:
            self.session.start(lambda: self.write(routes.EDIT, lambda: request), is_write=True)

    def action_compose(self) -> None:
        async def offer(flow: FlowInfo) -> None:
            try:
                rules, proposals = await on_thread(lambda: self._options(flow))
            finally:
                self._is_composing = False
            revisions = [rules.revision]

            async def add(edit: AddRule) -> None:
                # After a refusal that the user has read, a second try is for the file as it is.
                if not revisions:
                    revisions.append((await on_thread(self._rules)).revision)
                revision = revisions.pop()
                await self.write(routes.EDIT, lambda: EditRequest([edit], revision))

            other = DIRECT if flow.action == TUNNEL else TUNNEL
            place = _place_for(flow, rules)
            if self.screen.is_active and self.display:
                self.app.push_screen(
                    RuleDialog(self.backend, rules.actions, other, place, add, proposals)
                )

        if row := self.table.current:
            self._is_composing = True
            self.session.start(lambda: offer(row.flow))

    def _options(self, flow: FlowInfo) -> tuple[Rules, list[Proposal]]:
        if not (proposals := self.backend.read(routes.PROPOSE_RULES, flow)):
            raise Failure("No rule can be written for this flow.")
        return self._rules(), proposals

    def _rules(self) -> Rules:
        return self.backend.read(routes.RULES, routes.Nothing())

    def _draw_detail(self) -> None:
        if (row := self.table.current) is None:
            self._detail.update(Text())
            return
        flow = row.flow
        way = f"{flow.transport} by {flow.ingress} from {flow.client}"
        address = f" at {flow.address}" if flow.name and flow.address else ""
        kernel = ", in the kernel" if flow.carrier == "kernel" else ""
        why = text.decider(flow.rule, flow.rule_text, flow.reason)
        rows = [
            route(flow.action, flow.node) + plain(f"  {why}"),
            plain(f"{_destination(flow)}{address}; {way}{kernel}", FAINT),
        ]
        self._detail.update(lines(rows), layout=False)


def _place_for(flow: FlowInfo, rules: Rules) -> int | None:
    """Just above the rule that decided it, where a new rule wins and overrides the least."""
    if flow.rule is None:
        return None
    return next((each.number for each in rules.rules if each.rule == flow.rule_text), 1)


def _reversal(edit: AddRule, rules: Rules) -> list[Edit]:
    """A rule with the same condition is changed, not added again."""
    old = next((r for r in rules.rules if r.condition == edit.rule and r.until is None), None)
    if old is None:
        return [RemoveRule(str(edit.before or len(rules.rules) + 1))]
    now = old.number if edit.before is None else edit.before - (old.number < edit.before)
    return [AddRule(old.rule), *([MoveRule(str(now), old.number)] if now != old.number else [])]


def _destination(flow: FlowInfo) -> str:
    return show_endpoint(flow.name or flow.address or "?", flow.port)


def _program(flow: FlowInfo) -> str:
    return (flow.app or flow.app_id or "").rpartition("/")[2]


def _words(flow: FlowInfo) -> str:
    action = "tunnel vpn" if flow.action == TUNNEL else flow.action
    known = (flow.address, flow.app, flow.app_id, flow.node, flow.rule_text or flow.reason)
    rest = (_destination(flow), action, flow.transport, flow.ingress, flow.client)
    return folded(" ".join((*filter(None, known), *rest)))


def _cells(row: _Listed) -> list[Text]:
    flow = row.flow
    rule = f"{flow.rule} {(flow.rule_text or '').partition(' -> ')[0]}"
    return [
        plain(_program(flow) or "-"),
        plain(_destination(flow)),
        plain("○ ended", FAINT) if row.has_ended else route(flow.action, flow.node),
        plain(flow.reason, FAINT) if flow.rule is None else plain(rule),
        plain("" if row.has_ended else output.span(time.time() - flow.started)),
        plain(output.size(flow.sent)),
        plain(output.size(flow.received)),
    ]
