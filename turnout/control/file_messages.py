"""What the control API says of the configuration file as a whole."""

from typing import Literal

from msgspec import Struct


class ConfigText(Struct, kw_only=True):
    text: str  # as it is on disk, with a placeholder for each secret
    revision: str
    unsaved: str | None = None  # the caller's last edit that was not saved

    def __repr__(self) -> str:
        return "ConfigText()"


class NewConfigText(Struct, forbid_unknown_fields=True):
    text: str
    revision: str

    def __repr__(self) -> str:
        return "NewConfigText()"


class UnsavedText(Struct, forbid_unknown_fields=True):
    text: str | None = None  # None forgets it

    def __repr__(self) -> str:
        return "UnsavedText()"


class CheckRequest(Struct, forbid_unknown_fields=True):
    engine: Literal["xray", "sing-box", "wireguard"] | None = None
    platform: Literal["linux", "macos", "windows", "android", "ios"] | None = None


class CheckReport(Struct, kw_only=True):
    config: str
    valid: bool = False
    errors: list[str] = []
    warnings: list[str] = []
    notes: list[str] = []
    summary: str = ""  # such as "valid: 3 rules, 1 node"


class Finding(Struct, frozen=True):
    """A problem is in the way of this configuration. A warning may be, or would be of another."""

    level: Literal["problem", "warning"]
    check: str
    cause: str
    fix: str


class DoctorReport(Struct):
    ok: bool
    config: str
    findings: list[Finding]


class KeyMessage(Struct, forbid_unknown_fields=True):
    header: bytes  # as it starts each file that the key encrypts
    key: str  # as `turnout config export-key` writes it

    def __repr__(self) -> str:
        return "KeyMessage()"
