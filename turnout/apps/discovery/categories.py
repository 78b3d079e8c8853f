"""Maps each system's categories, and some well-known names, onto ours."""

import re
from collections.abc import Iterable

from turnout.apps.model import Category

# The first row that fits wins. Apple's categories are in lower case.
_DECLARED: dict[Category, str] = {
    "browser": "WebBrowser",
    "email": "Email",
    "messaging": "InstantMessaging Chat IRCClient VideoConference Telephony social-networking",
    "file-sharing": "P2P FileTransfer",
    "game": "Game games",
    "development": "Development IDE developer-tools",
    "office": "Office WordProcessor Spreadsheet productivity business finance",
    "media": "AudioVideo Audio Video Player music video entertainment",
    "graphics": "Graphics Photography graphics-design photography",
    "network": "Network RemoteAccess",
    "system": "System Settings Utility TerminalEmulator utilities",
}
# For programs that declare nothing, or something too broad to route by.
_KNOWN: dict[Category, str] = {
    "email": "thunderbird outlook mailspring",
    "browser": "firefox chrome chromium safari msedge brave vivaldi opera librewolf",
    "messaging": "zoom slack discord telegram signal whatsapp teams msteams skype element viber",
    "file-sharing": "qbittorrent transmission deluge dropbox syncthing nextcloud onedrive",
    "game": "steam",
    "media": "spotify vlc",
}
_BROAD = ("office", "network", "other")


def _table(rows: dict[Category, str]) -> list[tuple[Category, set[str]]]:
    return [(category, set(names.split())) for category, names in rows.items()]


_DECLARED_TABLE, _KNOWN_TABLE = _table(_DECLARED), _table(_KNOWN)


def category_of(declared: Iterable[str], identity: str) -> Category:
    category = _first(_DECLARED_TABLE, set(declared)) or "other"
    if category in _BROAD:
        return _first(_KNOWN_TABLE, set(re.split(r"[\W_]+", identity.lower()))) or category
    return category


def _first(table: list[tuple[Category, set[str]]], names: set[str]) -> Category | None:
    return next((category for category, row in table if not row.isdisjoint(names)), None)
