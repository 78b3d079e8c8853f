"""Reads what a provider says about an account: its quota, expiry and update interval."""

import re
from collections.abc import Mapping
from typing import Final

import msgspec

from turnout.core.text import decode_text
from turnout.nodes.link_syntax import decode_base64

MIN_EVERY: Final = 60.0
MAX_EVERY: Final = 30 * 86_400.0
_LAST_SECOND: Final = 32_503_680_000  # the year 3000; a later date is in milliseconds, or "never"

_NUMBER = r"\d{1,19}(?:\.\d{1,19})?(?:e\+?\d{1,2})?(?![\d.])"
_FIGURE = re.compile(rf"\b(upload|download|total|expire)\s*=\s*({_NUMBER})")


class Account(msgspec.Struct, frozen=True):
    """None stands for what the provider did not say, and for no limit."""

    used: int | None = None  # in bytes
    total: int | None = None
    expires: float | None = None
    every: float | None = None  # seconds between updates
    notices: tuple[str, ...] = ()
    updated: float | None = None  # when the provider last sent nodes


def read_account(headers: Mapping[str, str]) -> Account:
    """Takes header names in lower case. What cannot be read counts as not said."""
    # Object stores put a prefix of their own before a header's name.
    info = next((text for name, text in headers.items() if name.endswith("-userinfo")), "")
    figures = {key: min(int(float(text)), 1 << 61) for key, text in _FIGURE.findall(info.lower())}
    moved = [figures[key] for key in ("upload", "download") if key in figures]
    expires = figures.get("expire", 0)
    if expires > _LAST_SECOND * 30:
        expires //= 1000
    hours = re.fullmatch(_NUMBER, headers.get("profile-update-interval", "").strip())
    every = float(hours[0]) * 3600 if hours else 0
    announced = headers.get("announce", "").strip()
    if announced.startswith("base64:"):
        announced = decode_text(decode_base64(announced.removeprefix("base64:")) or b"", "replace")
    return Account(
        used=sum(moved) if moved else None,
        total=figures.get("total") or None,
        expires=expires if 0 < expires < _LAST_SECOND else None,
        every=min(max(every, MIN_EVERY), MAX_EVERY) if every else None,
        notices=(announced,) if announced else (),
    )
