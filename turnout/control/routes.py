"""Every route of the control API. The server, the client and the OpenAPI description read this."""

from collections.abc import AsyncGenerator
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from msgspec import Struct

from turnout.config.edits import EditRequest, UndoRequest
from turnout.control import messages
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


class Route(Struct, Generic[Takes, Gives], frozen=True):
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
STATUS = _get("status", Nothing, messages.Status, "The daemon, its nodes and its protection")
OUTLINE = _get("outline", Nothing, messages.Outline, "The profiles and the nodes, with no secret")
NETWORKS = _get("networks", Nothing, messages.Networks, "The present network, and the named ones")
SETUP = _get("setup", Nothing, messages.Setup, "What is set up, and what can be")
RELOAD = _post("reload", Nothing, messages.Applied, "Read the configuration again")
EDIT = _post("edit", EditRequest, messages.Applied, "Make a batch of edits, all or none")
NEXT_UNDO = _get("undo", Nothing, messages.UndoPreview, "What an undo would take back")
UNDO = _post("undo", UndoRequest, messages.Applied, "Take back the last change")
ENCRYPT = _post("encrypt", Nothing, messages.Applied, "Encrypt the configuration and the state")
TEST_NODES = _post("nodes/test", messages.NodeTestRequest, list[messages.NodeTest], "Test nodes")
LISTS = _post("lists", messages.ListQuery, list[messages.ListInfo], "Describe the lists")
ADD_LIST = _post(
    "lists/add", messages.NewList, messages.Applied, "Add or replace a list, if it can be used"
)
UPDATE = _post("downloads", messages.UpdateRequest, list[messages.Transfer], "Start downloads")
TRANSFERS = _get(
    "downloads", Nothing, list[messages.Transfer], "The latest download of each source"
)

CONFIG = _get(
    "config", Nothing, messages.ConfigText, "The file, without secrets", for_browsers=False
)
SAVE_CONFIG = _post(
    "config", messages.NewConfigText, messages.Applied, "Replace it", for_browsers=False
)
KEEP_UNSAVED = _post(
    "config/unsaved", messages.UnsavedText, Nothing, "Keep an unfinished edit", for_browsers=False
)
CHECK_CONFIG = _post(
    "config/check",
    messages.CheckRequest,
    messages.CheckReport,
    "Validate the file",
    for_browsers=False,
)
DOCTOR = _post("doctor", Nothing, messages.DoctorReport, "What is in the way", for_browsers=False)
ENCRYPT_WITH_KEY = _post(
    "encrypt/key",
    messages.KeyMessage,
    messages.Applied,
    "Encrypt with this key",
    for_browsers=False,
)
DECRYPT = _post(
    "decrypt", messages.KeyMessage, messages.Applied, "Undo encryption", for_browsers=False
)

RULES = _get("rules", Nothing, messages.Rules, "The active rules, with their hits and warnings")
CHECK_RULE = _post(
    "rules/check", messages.RuleDraft, messages.RuleCheck, "Try a rule without saving it"
)
PROPOSE_RULES = _post(
    "rules/propose", messages.FlowInfo, list[messages.Proposal], "Conditions that match a flow"
)
EXPLAIN = _post(
    "explain",
    list[messages.ExplainQuery],
    list[messages.ExplainOutcome],
    "Which rule wins, and why",
)
EXPORT_PROFILE = _get(
    "profiles/export", messages.ProfileQuery, messages.ProfileFile, "Export a profile"
)
IMPORT_PROFILE = _post(
    "profiles/import", messages.ProfileImport, messages.Applied, "Import a profile"
)

APPS = _get("apps", Nothing, messages.Apps, "The installed and the running applications")
REFRESH_APPS = _post("apps/refresh", Nothing, messages.Apps, "Look for applications again")
APP_ICON = _get("apps/icon", messages.AppQuery, Document, "An application's icon")
ROUTE_APPS = _post(
    "apps/routes", messages.AppRoutes, messages.Applied, "Choose applications' routes"
)
FAVOURITE = _post("apps/favourite", messages.Favourite, Nothing, "Mark or unmark a favourite")
APP_STATUS = _get("apps/status", Nothing, messages.AppStatuses, "Where each application's flows go")
SUGGESTIONS = _get("suggestions", Nothing, list[messages.Suggested], "Rules worth adding")
USAGE = _get("usage", Nothing, Usage, "The stored counts by application and by name")
USAGE_TOTALS = _get(
    "usage/totals",
    messages.UsageQuery,
    messages.UsageReport,
    "Lasting bytes by device, application, site or node",
)
WIPE_USAGE = _post("usage/wipe", Nothing, Usage, "Forget those counts and totals")

FLOWS = _get(
    "flows", messages.FlowQuery, list[messages.FlowInfo], "The open flows, the kernel's too"
)
CLOSE_FLOWS = _post("flows/close", messages.FlowIds, messages.Closed, "End flows")
DEVICES = _get("devices", Nothing, messages.DeviceList, "The LAN's devices, and their routes")
LOG = _get("log", messages.LogQuery, list[messages.LogEntry], "The newest entries, oldest first")
TOTALS = _get("totals", Nothing, messages.Totals, "Bytes by application, name and upstream")
NOTICES = _get("notices", Nothing, list[messages.Notice], "The recent notices, oldest first")
EVENTS = _get("events", messages.EventQuery, EventStream, "Pulses, notices and the log, live")
METRICS = _get("metrics", Nothing, Document, "Counters and gauges for Prometheus")

PAUSE = _post(
    "pause", messages.PauseRequest, messages.Applied, "Send this machine direct for a while"
)
RESUME = _post("resume", Nothing, messages.Applied, "End a pause")
TRIAL = _post(
    "trial", messages.TrialRequest, messages.Applied, "Try a switch until it is confirmed"
)
CONFIRM = _post("confirm", Nothing, messages.Applied, "Keep the switches on trial")
REVERT = _post("revert", Nothing, messages.Applied, "Undo the switches on trial at once")
SYSTEM_PROXY = _get(
    "system-proxy", Nothing, messages.SystemProxyStatus, "The desktop's proxy setting"
)
SET_SYSTEM_PROXY = _post(
    "system-proxy",
    messages.SystemProxyRequest,
    messages.SystemProxyStatus,
    "Point that setting at Turnout, or put it back",
)
EXEC = _post(
    "exec", messages.ExecRequest, messages.Pinned, "Route the calling process", for_browsers=False
)
PORTAL = _post(
    "portal",
    messages.PauseRequest,
    messages.Pinned,
    "Let the calling process out",
    for_browsers=False,
)
WEB = _post("web", Nothing, messages.WebLink, "A link that signs a browser in", for_browsers=False)
WEB_SESSION = _post("web/session", messages.Ticket, messages.Session, "Trade that link for a token")
WEB_PAIR = _post("web/pair", Nothing, messages.PairingLink, "A link that pairs a LAN device")
WEB_PAIRINGS = _get("web/pairings", Nothing, messages.PairedDevices, "The paired devices")
WEB_REVOKE = _post("web/revoke", messages.Revocation, messages.SignedOut, "End one pairing")
WEB_SIGN_OUT = _post("web/sign-out", Nothing, messages.SignedOut, "Sign every browser out")


def body_limit(path: str) -> int:
    """The most bytes that a request may carry. A list's file travels as base64."""
    upload = messages.MAX_UPLOAD_BYTES * 4 // 3 if path == ADD_LIST.path else 0
    return messages.MAX_REQUEST_BYTES + upload
