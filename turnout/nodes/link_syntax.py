"""The pieces that all share links are made of.

`urllib.parse` is no use here: it reads `+` in a key as a space, and finds the wrong host when a
password holds a raw `/`. A mangled link can put a secret in any field, so errors quote only
words from a known vocabulary.
"""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote
from uuid import UUID, uuid5

from turnout.core.addresses import as_address
from turnout.core.names import MAX_NAME_LENGTH

MAX_TEXT_ID_BYTES = 30
MAX_FIELD_NAME = 64
MAX_IGNORED = 12

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_ENDPOINT = re.compile(r"(\[[^\]]*\]|[^:]*)(?::(.*))?")
_QUERY_START = re.compile(r"\?(?=[\w-]+=|&|$)")
_LATER_SERVER = re.compile(r"@(\[[\w:.]++\]|[\w.-]++)(:\d[\d,-]*+)?(/?\?[\w-]++=|/?#|/?$)")
# Labels for people, and choices that the server cannot tell from ours.
_HARMLESS = frozenset(("remark", "remarks", "group", "udp", "tfo", "fastopen", "mptcp"))
_UNSET = ("", "0", "false", "none", "null", "{}")


class LinkError(ValueError):
    """A share link cannot be used. The message quotes no secret."""


class WithdrawnLink(LinkError):
    """A link that Turnout 0.1.0 accepted, so a configuration may hold it."""


class Options:
    """A link's parameters. Names compare without case, hyphens or underscores.

    It remembers which were asked for, so that the others can be reported.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._given = {_folded(key): (key, value) for key, value in pairs}
        self._read = {"ignored", *_HARMLESS}
        self._noted: list[str] = []

    @classmethod
    def from_query(cls, query: str) -> "Options":
        pairs = (pair.partition("=") for pair in query.replace("&amp;", "&").split("&"))
        return cls((key, unescape(value)) for key, _, value in pairs)

    def names(self) -> set[str]:
        return {name for name, (_, value) in self._given.items() if value}

    def get(self, *names: str) -> str:
        """The first of these parameters that is not empty."""
        self.skip(*names)
        values = (self._given[name][1].strip() for name in names if name in self._given)
        return next(filter(None, values), "")

    def skip(self, *names: str) -> None:
        """Marks parameters as having no bearing on the node."""
        self._read.update(names)

    def report(self, *names: str) -> None:
        """Notes fields that were read, and cannot be applied."""
        self._noted += names

    def ignored(self) -> tuple[str, ...]:
        """What was given and is not applied. Ask after everything else has been read."""
        unread = (
            key
            for name, (key, value) in self._given.items()
            if name not in self._read and value.strip().lower() not in _UNSET
        )
        names = map(field_name, (*self.items("ignored"), *self._noted, *unread))
        return tuple(dict.fromkeys(names))

    def flag(self, *names: str) -> bool:
        self.skip(*names)
        return any(self.get(name).lower() in ("1", "true", "yes") for name in names)

    def items(self, *names: str) -> tuple[str, ...]:
        return tuple(filter(None, (item.strip() for item in self.get(*names).split(","))))


def _folded(key: str) -> str:
    return re.sub("[-_]", "", key).lower()


def ignoring(names: Sequence[str]) -> list[str]:
    """The words for a node's description."""
    more = " and more" if len(names) > MAX_IGNORED else ""
    return [f"ignores {', '.join(names[:MAX_IGNORED])}{more}"] if names else []


def refuse_split_password(link: str) -> None:
    """Raises if a raw `#` or `?` may belong to the password, with the real server after it."""
    scheme, _, body = link.strip().partition("://")
    head = body.partition("#")[0]
    authority = _QUERY_START.split(head, maxsplit=1)[0]
    login, _, endpoint = authority.rpartition("@")
    if scheme.lower() in ("vless", "vmess") or (login and authority != head):
        return
    if scheme.lower() in ("ss", "socks") and ":" in (decode_base64_text(login or authority) or ""):
        return  # base64 hides the password
    match = _ENDPOINT.fullmatch(endpoint.partition("/")[0].lower())
    host, port = match.groups() if match else ("", "")
    is_address = bool(as_address(host))
    is_plausible = is_address or "." in host or host == "localhost"
    is_whole = port and (login or is_address)
    # A parameter's value may well name a server, so only a doubtful host has those searched.
    if is_plausible and authority != head:
        return
    for later in _LATER_SERVER.finditer(body, len(authority)):
        name, is_certain = later[1].lower(), later[2] or later[3].strip("/")
        if name == host and later[2] in (None, f":{port}"):
            continue
        is_bare_word = not (later[2] or "?" in later[3] or "." in name or ":" in name)
        if is_bare_word and login and port:  # such as a channel's @name
            continue
        if is_certain or (not is_whole and ("." in name or ":" in name)) or not is_plausible:
            may_have_worked = is_plausible or (port or "").isdecimal()
            raise (WithdrawnLink if may_have_worked else LinkError)(
                "the link names two servers: write `#` in a password as %23 and `?` as %3F,"
                " or `@` in the remark as %40"
            )


def split_link(body: str) -> tuple[str, Options]:
    """Splits what follows `scheme://` into its authority and parameters, dropping the remark."""
    authority, *query = _QUERY_START.split(body.partition("#")[0].strip(), maxsplit=1)
    return authority, Options.from_query("".join(query))


def split_authority(authority: str, default_port: int | None = None) -> tuple[str, str, int]:
    """The user part as written, the host and the port."""
    user, _, endpoint = authority.rpartition("@")
    endpoint = endpoint.partition("/")[0]
    match = _ENDPOINT.fullmatch(endpoint)
    if match is None or ":" in (match[2] or ""):
        raise LinkError("the server must be HOST:PORT, with an IPv6 address in brackets")
    host = parse_host(match[1])
    if match[2] is None and default_port is not None:
        return user, host, default_port
    return user, host, parse_port(match[2] or "")


def parse_host(text: str, what: str = "the server") -> str:
    if not text:
        raise LinkError(f"{what} is missing")
    if "%" not in text and (address := as_address(text)):
        return address
    name = text.lower().removesuffix(".")
    if not name.isascii():
        import idna

        try:
            name = idna.encode(name, uts46=True).decode()
        except UnicodeError:
            name = ""
    numeric = name.rpartition(".")[2].isdigit()
    if numeric or len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise LinkError(f"{what} is not a valid host name or address")
    return name


def parse_port(text: str) -> int:
    if not text:
        raise LinkError("the port is missing")
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise LinkError("the port must be a number from 1 to 65535")
    return int(text)


def parse_uuid(text: str) -> str:
    if re.fullmatch(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}", text):
        return str(UUID(text))
    # Xray lets a short text stand for a UUID. One that starts like a UUID was cut short instead.
    if 0 < len(text.encode()) <= MAX_TEXT_ID_BYTES and not re.match("[0-9a-fA-F]{8}-", text):
        return str(uuid5(UUID(int=0), text))
    raise LinkError("the user id is not a valid UUID")


def unescape(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeError:
        raise LinkError("a percent-escape in the link is not UTF-8") from None


def decode_base64(text: str) -> bytes | None:
    """Reads either alphabet, padded or not."""
    bare = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True)
    except ValueError:
        return None


def decode_base64_text(text: str) -> str | None:
    raw = decode_base64(unescape(text))
    try:
        return None if raw is None else raw.decode("utf-8-sig")
    except UnicodeError:
        return None


def json_object(text: str, what: str) -> dict[str, Any]:
    try:
        try:
            value = json.loads(text or "null")
        except ValueError:
            value = json.loads(text.replace("+", " "))  # some panels write spaces as a form does
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        raise LinkError(f"{what} are not valid JSON") from None
    if not isinstance(value, dict | None):
        raise LinkError(f"{what} must be a JSON object")
    return value or {}


def field_name(key: str) -> str:
    """A key as a report may show it. One that is no plain word may be a piece of a secret."""
    plain = len(key) <= MAX_FIELD_NAME and re.fullmatch(r"[A-Za-z][A-Za-z_.-]*[0-9]{0,3}", key)
    return key if plain else "unnamed"
