"""What a replay found, and the sums that lead to it."""

from msgspec import Struct

from turnout.config.model import Config
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, kind_of
from turnout.router.flow import Flow

VERSION = 1
MAX_LISTED_FLOWS = 100_000
MAX_CHANGES = 10_000
MAX_EXAMPLES = 5


class Outcome(Struct, frozen=True):
    action: str
    node: str | None
    rule: int | None
    rule_text: str | None
    reason: str

    @property
    def route(self) -> tuple[str, str | None]:
        return self.action, self.node


class Total(Struct, kw_only=True):
    flows: int = 0
    bytes: int = 0
    nameless: int = 0

    def add(self, size: int, name: str | None) -> None:
        self.flows += 1
        self.bytes += size
        self.nameless += name is None


class RuleTotal(Total):
    outcome: Outcome


class Change(Total):
    before: Outcome
    after: Outcome
    examples: list[str] = []


class FlowRow(Struct):
    time: float
    protocol: str
    source: str
    source_port: int
    address: str
    port: int
    name: str | None
    packets: int
    sent: int
    received: int
    outcome: Outcome
    against: Outcome | None


class Routing(Struct):
    """How one configuration routes the capture."""

    config: str
    total: Total
    actions: dict[str, Total]
    rules: list[RuleTotal]


class Report(Struct, kw_only=True):
    version: int = VERSION
    capture: str
    packets: int
    dns_answers: int
    skipped: dict[str, int]
    seconds: float
    packets_per_second: int
    routing: Routing
    against: Routing | None
    changed: Total | None
    changes: list[Change] | None
    flows: list[FlowRow] | None
    warnings: list[str]


class Tally:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._total = Total()
        self._actions = {action: Total() for action in (DIRECT, TUNNEL, BLOCK)}
        self._rules: dict[Outcome, RuleTotal] = {}

    def add(self, flow: Flow, size: int, name: str | None) -> Outcome:
        kind, number = kind_of(flow.route), flow.verdict.rule
        node = flow.route if kind == TUNNEL != flow.route else None
        text = None if number is None else self._config.active.rules[number - 1].text
        outcome = Outcome(kind, node, number, text, flow.verdict.reason)
        by_rule = self._rules.setdefault(outcome, RuleTotal(outcome=outcome))
        for total in self._total, self._actions[kind], by_rule:
            total.add(size, name)
        return by_rule.outcome

    def routing(self) -> Routing:
        rules = sorted(
            self._rules.values(),
            key=lambda row: (row.outcome.rule is None, row.outcome.rule or 0, -row.bytes),
        )
        return Routing(str(self._config.path), self._total, self._actions, rules)


class Changes:
    def __init__(self) -> None:
        self.total = Total()
        self._groups: dict[tuple[Outcome, Outcome], Change] = {}

    def add(self, row: FlowRow) -> None:
        before, after, size = row.outcome, row.against, row.sent + row.received
        if after is None or before.route == after.route:
            return
        self.total.add(size, row.name)
        if (before, after) not in self._groups and len(self._groups) >= MAX_CHANGES:
            return
        change = self._groups.setdefault((before, after), Change(before=before, after=after))
        change.add(size, row.name)
        example = row.name or row.address
        if len(change.examples) < MAX_EXAMPLES and example not in change.examples:
            change.examples.append(example)

    def groups(self) -> list[Change]:
        return sorted(self._groups.values(), key=lambda change: -change.bytes)

    @property
    def ungrouped(self) -> int:
        return self.total.flows - sum(change.flows for change in self._groups.values())
