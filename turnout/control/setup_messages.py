"""What the control API says of setting Turnout up, and of signing a browser in."""

from typing import Literal

from msgspec import Struct


class Setup(Struct, kw_only=True):
    fresh: bool  # no node and no rule yet
    encrypted: bool
    # Why each cannot be switched on here and now, with what to do; None if it can.
    gateway_problem: str | None = None
    encryption_problem: str | None = None
    encryption_key: Literal["keyring", "service"] | None = None  # where a new key would be kept


class WebLink(Struct):
    url: str  # signs one browser in, once and soon

    def __repr__(self) -> str:
        return "WebLink()"


class Ticket(Struct, forbid_unknown_fields=True):
    ticket: str


class Session(Struct):
    token: str

    def __repr__(self) -> str:
        return "Session()"


class SignedOut(Struct):
    sessions: int
