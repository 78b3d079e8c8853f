"""The pieces that all share links are made of.

`urllib.parse` is no use here: it reads `+` in a key as a space, and finds the wrong host when a
password holds a raw `/`. A mangled link can put a secret in any field, so errors quote only
words from a known vocabulary.
"""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import unquote
from uuid import UUID, uuid5

from turnout.core.addresses import as_address
from turnout.core.names import MAX_NAME_LENGTH

MAX_TEXT_ID_BYTES = 30
MAX_FIELD_NAME = 64

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_ENDPOINT = re.compile(r"(\[[^\]]*\]|[^:]*)(?::(.*))?")
_QUERY_START = re.compile(r"\?(?=[\w-]+=|&|$)")


class LinkError(ValueError):
    """A share link cannot be used. The message quotes no secret."""


@dataclass(frozen=True, slots=True)
class Options:
    """A link's parameters. Names compare without case, hyphens or underscores."""

    values: dict[str, str] = field(repr=False)

    @classmethod
    def from_query(cls, query: str) -> "Options":
        pairs = (pair.partition("=") for pair in query.replace("&amp;", "&").split("&"))
        return cls({re.sub("[-_]", "", key).lower(): unescape(value) for key, _, value in pairs})

    def get(self, *names: str) -> str:
        """The first of these parameters that is not empty."""
        return next(filter(None, (self.values.get(name, "").strip() for name in names)), "")

    def flag(self, *names: str) -> bool:
        return any(self.get(name).lower() in ("1", "true", "yes") for name in names)

    def items(self, name: str) -> tuple[str, ...]:
        return tuple(filter(None, (item.strip() for item in self.get(name).split(","))))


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


def field_name(key: str) -> str:
    """A key as a report may show it. One that is no plain word may be a piece of a secret."""
    plain = len(key) <= MAX_FIELD_NAME and re.fullmatch(r"[A-Za-z][A-Za-z_.-]*[0-9]{0,3}", key)
    return key if plain else "unnamed"
