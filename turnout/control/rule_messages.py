"""What the control API says of rules and profiles."""

from msgspec import Struct, field

from turnout.control.messages import RuleInfo
from turnout.core.verdict import Mode


class RuleRow(RuleInfo, kw_only=True):
    hits: int = 0  # flows that it has decided since the daemon started
    warnings: list[str] = field(default_factory=list)  # such as the rule that shadows it


class Rules(Struct, kw_only=True):
    """The active profile."""

    revision: str
    profile: str
    enabled: bool
    mode: Mode
    rules: list[RuleRow]
    default: str  # the action for what no rule matches
    default_hits: int = 0
    actions: list[str]  # direct, block, tunnel, then each node and group


class RuleDraft(Struct, forbid_unknown_fields=True):
    rule: str
    via: str | None = None
    before: int | None = None


class RuleCheck(Struct, kw_only=True):
    """What adding a rule would do. Either `rule` or `error` is set."""

    rule: str | None = None  # as it would be written
    error: str | None = None
    summary: list[str] = []
    warnings: list[str] = []


class Proposal(Struct):
    """A condition that matches a flow."""

    label: str  # in plain words
    condition: str


class ProfileQuery(Struct, forbid_unknown_fields=True):
    name: str


class ProfileFile(Struct, forbid_unknown_fields=True):
    """A profile as `turnout profile export` writes it."""

    name: str
    text: str


class ProfileImport(Struct, forbid_unknown_fields=True):
    text: str
    name: str | None = None  # None: the one in the text
    replace: bool = False
    revision: str | None = None
    renames: dict[str, str] = {}  # the node or action here, for each that the text names
    with_nodes: bool = False  # also add the nodes that the text holds
