"""Changes to the configuration, as values that the control API can carry."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from turnout.core.terms import Mode

MAX_RULE_SECONDS = 366 * 86_400


class _Operation(Struct, frozen=True, forbid_unknown_fields=True, tag=True, tag_field="op"):
    pass


class AddRule(_Operation, frozen=True):
    rule: str
    via: str | None = None
    before: int | None = None  # a rule's number, from 1
    seconds: Annotated[float, Meta(gt=0, le=MAX_RULE_SECONDS)] | None = None  # None: for good
    replaces: str | None = None  # another condition, whose rule this one takes the place of
    typed: bool = False  # by a person, so likely slips are refused
    lift: bool = False  # with no `before`: above the rules for apps and devices that would hide it


class RemoveRule(_Operation, frozen=True):
    rule: str  # any spelling, with or without its action, or its number


class MoveRule(_Operation, frozen=True):
    rule: str
    to: int  # the number that it will have


class EditRule(_Operation, frozen=True):
    """The rule keeps its place, its comments and its end, and stays on or off."""

    rule: str  # as in `RemoveRule`; `off1` is the first rule that is off
    to: str | None = None  # None keeps its conditions
    via: str | None = None  # with no action here or in `to`, it keeps its own


class SwitchRule(_Operation, frozen=True):
    rule: str
    enabled: bool


class ReplaceRules(_Operation, frozen=True):
    """The active profile's whole list. A rule that stays keeps its comments and its end."""

    rules: list[str]


class SetMode(_Operation, frozen=True):
    mode: Mode


class SetEnabled(_Operation, frozen=True):
    enabled: bool


class ClearRules(_Operation, frozen=True):
    pass


class AddNode(_Operation, frozen=True):
    name: str
    link: str = ""
    wg_quick: str | None = None  # instead of a link: the contents of a file, never its path
    via: str | None = None  # the node or group that it is reached through

    def __repr__(self) -> str:
        return f"AddNode(name={self.name!r})"  # the rest is secret


class AddGroup(_Operation, frozen=True):
    name: str
    nodes: list[str]
    pick: Literal["fastest", "failover", "manual", "balance"] = "fastest"
    every: str | None = None
    url: str | None = None
    match: str | None = None
    exclude: str | None = None
    tolerance: str | None = None
    title: str | None = None
    selected: str | None = None


class EditGroup(_Operation, frozen=True):
    """None keeps a setting, and an empty text clears it."""

    name: str
    nodes: list[str] | None = None
    pick: Literal["fastest", "failover", "manual", "balance", ""] | None = None
    every: str | None = None
    url: str | None = None
    match: str | None = None
    exclude: str | None = None
    tolerance: str | None = None
    title: str | None = None
    selected: str | None = None


class ChooseMember(_Operation, frozen=True):
    group: str  # a manual one
    member: str


class AddSubscription(_Operation, frozen=True):
    name: str
    url: str = ""
    every: str | None = None
    via: str | None = None
    user_agent: str | None = None
    headers: dict[str, str] = {}
    match: str | None = None
    exclude: str | None = None
    device_id: str | None = None
    contents: str | None = None  # instead of a URL: the text of a file of links, never its path

    def __repr__(self) -> str:
        return f"AddSubscription(name={self.name!r})"  # the URL is secret


class RemoveNode(_Operation, frozen=True):
    name: str


class UseNode(_Operation, frozen=True):
    name: str


class AddList(_Operation, frozen=True):
    name: str
    url: str | None = None
    contents: bytes | None = None  # instead of a URL: what a file holds, never its path
    format: str | None = None
    every: str | None = None
    via: str | None = None
    replace: bool = False  # a list of that name; a new URL keeps the old one's `every` and `via`

    def __repr__(self) -> str:
        return f"AddList(name={self.name!r})"  # a URL may hold a token


class AddListFile(AddList, frozen=True):
    """For a command that writes the file itself. `Edit` leaves it out, so the API refuses it."""

    path: str = ""


class RemoveList(_Operation, frozen=True):
    name: str


class OfferDns(_Operation, frozen=True):
    """Values for the DNS settings that the file leaves open."""

    direct: list[str] = []
    tunnel: list[str] = []
    names: dict[str, list[str]] = {}  # by suffix, `geosite:NAME` or `list:NAME`
    hosts: dict[str, list[str]] = {}  # addresses, by name or `*.suffix`
    ipv6: bool | None = None

    def __repr__(self) -> str:
        return "OfferDns()"  # a DoH path can be an account's key


class OfferGeodata(_Operation, frozen=True):
    """URLs for the geodata that the file leaves open."""

    geosite: str | None = None
    geoip: str | None = None
    asn: str | None = None

    def __repr__(self) -> str:
        return "OfferGeodata()"  # a URL may hold a licence key


class SetGateway(_Operation, frozen=True):
    enabled: bool


class SetLan(_Operation, frozen=True):
    links: list[str]


class SetKillSwitch(_Operation, frozen=True):
    mode: Literal["off", "on", "lockdown"]


class ProfileContents(Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = True
    mode: Mode = "exclusive"
    rules: list[str] = []  # the permanent ones
    engines: "dict[str, ProfileContents]" = {}
    off: list[tuple[int, str]] = []  # each rule that is off, after how many of `rules`


class UseProfile(_Operation, frozen=True):
    name: str  # `default` is `split_tunnel`


class SaveProfile(_Operation, frozen=True):
    name: str  # for a copy of the active profile
    replace: bool = False


class PutProfile(_Operation, frozen=True):
    name: str
    contents: ProfileContents
    replace: bool = False


class DeleteProfile(_Operation, frozen=True):
    name: str


class SavePreset(_Operation, frozen=True):
    name: str
    categories: list[str]
    replace: bool = False


class DropExpired(_Operation, frozen=True):
    pass


class SetDevice(_Operation, frozen=True):
    name: str
    ids: list[str]  # MACs, addresses or networks
    replaces: str | None = None  # its name until now, which the rules lose too


class RouteDevice(_Operation, frozen=True):
    device: str  # its name, MAC or address
    via: str | None = None  # None: it follows the other rules again


class BlockDevice(_Operation, frozen=True):
    device: str
    blocked: bool = True
    seconds: Annotated[float, Meta(gt=0, le=MAX_RULE_SECONDS)] | None = None  # None: for good


class ScheduleDevice(_Operation, frozen=True):
    """When it is blocked. With neither hours nor days, it has no schedule."""

    device: str
    hours: str | None = None  # as after `time:`
    days: str | None = None  # as after `day:`


class RemoveDevice(_Operation, frozen=True):
    name: str


class SetNetwork(_Operation, frozen=True):
    name: str
    gateway_mac: list[str] = []  # any of them
    ssid: str | None = None
    replace: bool = False


class RemoveNetwork(_Operation, frozen=True):
    name: str


class SetHistory(_Operation, frozen=True):
    enabled: bool


Edit = (
    AddRule
    | RemoveRule
    | MoveRule
    | EditRule
    | SwitchRule
    | ReplaceRules
    | SetMode
    | SetEnabled
    | ClearRules
    | AddNode
    | AddGroup
    | EditGroup
    | ChooseMember
    | AddSubscription
    | RemoveNode
    | UseNode
    | AddList
    | RemoveList
    | OfferDns
    | OfferGeodata
    | SetGateway
    | SetLan
    | SetKillSwitch
    | UseProfile
    | SaveProfile
    | PutProfile
    | DeleteProfile
    | SavePreset
    | DropExpired
    | SetHistory
    | SetDevice
    | RouteDevice
    | BlockDevice
    | ScheduleDevice
    | RemoveDevice
    | SetNetwork
    | RemoveNetwork
)


class EditRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """Edits that happen together or not at all."""

    edits: list[Edit]
    revision: str | None = None  # refuse them unless the file still has this revision


class UndoRequest(Struct, frozen=True, forbid_unknown_fields=True):
    token: str | None = None  # from the preview: refuse if anything has changed since
    force: bool = False  # even if that discards an edit made by hand
    skip: bool = False  # forget the last change, and leave it in effect
