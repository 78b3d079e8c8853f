"""Every route of the control API. The server, the client and the OpenAPI description read this."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from msgspec import Struct

from turnout.config.edits import EditRequest
from turnout.control import messages as activity
from turnout.control import messages as apps
from turnout.control import messages as core
from turnout.control import messages as file
from turnout.control import messages as rules
from turnout.control import messages as setup
from turnout.core.usage import Usage

PREFIX = "/v1/"

Takes = TypeVar("Takes")
Gives = TypeVar("Gives")


class Nothing(Struct):
    pass


class Document(NamedTuple):
    """A reply that is not one of the messages."""

    media_type: str
    body: bytes


class EventStream:
    """Server-sent events, each an `Event` as JSON. The server's subclass produces them."""


class Streamed(EventStream):
    """The server's end. The next piece is asked for only once the last has been sent."""

    def __init__(self, pieces: AsyncGenerator[bytes]) -> None:
        self.pieces = pieces


@dataclass(frozen=True, slots=True)
class Route(Generic[Takes, Gives]):
    method: Literal["GET", "POST"]
    path: str
    takes: type[Takes]  # the query of a GET, the body of a POST
    gives: type[Gives]
    summary: str
    for_browsers: bool = True


ALL: list[Route[Any, Any]] = []


def _get(
    path: str, takes: type[Takes], gives: type[Gives], summary: str, for_browsers: bool = True
) -> Route[Takes, Gives]:
    ALL.append(route := Route("GET", PREFIX + path, takes, gives, summary, for_browsers))
    return route


def _post(
    path: str, takes: type[Takes], gives: type[Gives], summary: str, for_browsers: bool = True
) -> Route[Takes, Gives]:
    ALL.append(route := Route("POST", PREFIX + path, takes, gives, summary, for_browsers))
    return route


OPENAPI = _get("openapi.json", Nothing, Document, "This API, described in OpenAPI")
STATUS = _get("status", Nothing, core.Status, "The daemon, its nodes and its protection")
OUTLINE = _get("outline", Nothing, core.Outline, "The profiles and the nodes, with no secret")
SETUP = _get("setup", Nothing, setup.Setup, "What is set up, and what can be")
RELOAD = _post("reload", Nothing, core.Applied, "Read the configuration again")
EDIT = _post("edit", EditRequest, core.Applied, "Make a batch of edits, all or none")
ENCRYPT = _post("encrypt", Nothing, core.Applied, "Encrypt the configuration and the state")
TEST_NODES = _post("nodes/test", core.NodeTestRequest, list[core.NodeTest], "Test nodes")
LISTS = _post("lists", core.ListQuery, list[core.ListInfo], "Describe the lists")
UPDATE = _post("downloads", core.UpdateRequest, list[core.Transfer], "Start downloads")
TRANSFERS = _get("downloads", Nothing, list[core.Transfer], "The latest download of each source")

CONFIG = _get("config", Nothing, file.ConfigText, "The file, without secrets", for_browsers=False)
SAVE_CONFIG = _post("config", file.NewConfigText, core.Applied, "Replace it", for_browsers=False)
KEEP_UNSAVED = _post(
    "config/unsaved", file.UnsavedText, Nothing, "Keep an unfinished edit", for_browsers=False
)
CHECK_CONFIG = _post(
    "config/check", file.CheckRequest, file.CheckReport, "Validate the file", for_browsers=False
)
DOCTOR = _post("doctor", Nothing, file.DoctorReport, "What is in the way", for_browsers=False)
ENCRYPT_WITH_KEY = _post(
    "encrypt/key", file.KeyMessage, core.Applied, "Encrypt with this key", for_browsers=False
)
DECRYPT = _post("decrypt", file.KeyMessage, core.Applied, "Undo encryption", for_browsers=False)

RULES = _get("rules", Nothing, rules.Rules, "The active rules, with their hits and warnings")
CHECK_RULE = _post("rules/check", rules.RuleDraft, rules.RuleCheck, "Try a rule without saving it")
PROPOSE_RULES = _post(
    "rules/propose", core.FlowInfo, list[rules.Proposal], "Conditions that match a flow"
)
EXPLAIN = _post(
    "explain", list[core.ExplainQuery], list[core.ExplainOutcome], "Which rule wins, and why"
)
EXPORT_PROFILE = _get("profiles/export", rules.ProfileQuery, rules.ProfileFile, "Export a profile")
IMPORT_PROFILE = _post("profiles/import", rules.ProfileImport, core.Applied, "Import a profile")

APPS = _get("apps", Nothing, apps.Apps, "The installed and the running applications")
REFRESH_APPS = _post("apps/refresh", Nothing, apps.Apps, "Look for applications again")
APP_ICON = _get("apps/icon", apps.AppQuery, Document, "An application's icon")
ROUTE_APPS = _post("apps/routes", apps.AppRoutes, core.Applied, "Choose applications' routes")
FAVOURITE = _post("apps/favourite", apps.Favourite, Nothing, "Mark or unmark a favourite")
APP_STATUS = _get("apps/status", Nothing, apps.AppStatuses, "Where each application's flows go")
SUGGESTIONS = _get("suggestions", Nothing, list[apps.Suggested], "Rules worth adding")
USAGE = _get("usage", Nothing, Usage, "The stored counts by application and by name")
WIPE_USAGE = _post("usage/wipe", Nothing, Usage, "Forget those counts")

FLOWS = _get("flows", activity.FlowQuery, list[core.FlowInfo], "The open flows, the kernel's too")
CLOSE_FLOWS = _post("flows/close", activity.FlowIds, activity.Closed, "End flows")
LOG = _get("log", core.LogQuery, list[core.LogEntry], "The newest entries, oldest first")
TOTALS = _get("totals", Nothing, activity.Totals, "Bytes by application, name and upstream")
NOTICES = _get("notices", Nothing, list[activity.Notice], "The recent notices, oldest first")
EVENTS = _get("events", activity.EventQuery, EventStream, "Pulses, notices and the log, live")
METRICS = _get("metrics", Nothing, Document, "Counters and gauges for Prometheus")

PAUSE = _post("pause", core.PauseRequest, core.Applied, "Send this machine direct for a while")
RESUME = _post("resume", Nothing, core.Applied, "End a pause")
TRIAL = _post("trial", core.TrialRequest, core.Applied, "Try a switch until it is confirmed")
CONFIRM = _post("confirm", Nothing, core.Applied, "Keep the switches on trial")
EXEC = _post("exec", core.ExecRequest, core.Pinned, "Route the calling process", for_browsers=False)
PORTAL = _post(
    "portal", core.PauseRequest, core.Pinned, "Let the calling process out", for_browsers=False
)
WEB = _post("web", Nothing, setup.WebLink, "A link that signs a browser in", for_browsers=False)
WEB_SESSION = _post("web/session", setup.Ticket, setup.Session, "Trade that link for a token")
WEB_SIGN_OUT = _post("web/sign-out", Nothing, setup.SignedOut, "Sign every browser out")
