"""Which stores of a proxy setting this machine has."""

import contextlib
import os
import sys

from turnout.core.errors import Failure
from turnout.system_proxy import gnome, kde
from turnout.system_proxy.session import Session
from turnout.system_proxy.store import Store

# Where Chromium reads one of the two settings.
_FOLLOWING = {"GNOME", "KDE", "Unity", "X-Cinnamon", "Pantheon", "Deepin", "UKUI"}


class Desktops:
    def __init__(self, session: Session) -> None:
        self._session = session

    def present(self) -> list[str]:
        """Under KDE both are set, since GTK programs read GNOME's there too."""
        if sys.platform != "linux":
            return ["Windows" if sys.platform == "win32" else "macOS"]
        names, found = _desktop_names(), []
        with contextlib.suppress(Failure):
            if gnome.SCHEMA in self._session.run("gsettings", "list-schemas").split():
                found.append("GNOME")
        if "KDE" in names or (not names and kde.tools_version()):
            found.append("KDE")
        return found

    def store(self, name: str) -> Store:
        if sys.platform == "win32":
            from turnout.system_proxy.registry_windows import InternetSettings

            return InternetSettings()
        if name == "macOS":
            from turnout.system_proxy.networksetup_darwin import NetworkServices

            return NetworkServices(self._session)
        return kde.Kde(self._session) if name == "KDE" else gnome.Gnome(self._session)


def desktop_caution() -> str | None:
    if sys.platform != "linux" or not (names := _desktop_names()) or names & _FOLLOWING:
        return None
    return (
        "This desktop is neither GNOME nor KDE, so browsers may ignore the setting. "
        "Check that yours shows in `turnout flows`."
    )


def _desktop_names() -> set[str]:
    return set(os.environ.get("XDG_CURRENT_DESKTOP", "").split(":")) - {""}
