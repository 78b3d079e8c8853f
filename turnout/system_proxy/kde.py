"""KDE's proxy setting, in the file `kioslaverc`."""

import contextlib
import shutil

from turnout.control.messages import ProxyTarget
from turnout.core.errors import Failure
from turnout.system_proxy.session import Session
from turnout.system_proxy.store import LOOPBACK, Values

_PLACE = ("--file", "kioslaverc", "--group", "Proxy Settings", "--key")
_UNSET = "(not set)"


def tools_version() -> str | None:
    return next((each for each in "65" if shutil.which(f"kwriteconfig{each}")), None)


class Kde:
    switches = ("ProxyType",)
    addresses = ("httpProxy", "httpsProxy", "ftpProxy", "socksProxy")

    def __init__(self, session: Session) -> None:
        self._session, self._version = session, tools_version() or "6"

    def read(self) -> Values:
        values: Values = {}
        for key in (*self.addresses, "NoProxyFor", "ReversedException", *self.switches):
            value = self._session.run(
                f"kreadconfig{self._version}", *_PLACE, key, "--default", _UNSET
            )
            values[key] = None if value == _UNSET else value
        return values

    def pointing_at(self, target: ProxyTarget) -> Values:
        host = f"[{target.address}]" if ":" in target.address else target.address
        return {
            **dict.fromkeys(self.addresses, f"http://{host} {target.http_port}"),
            "socksProxy": f"socks://{host} {target.socks_port}" if target.socks_port else "",
            "ReversedException": "false",  # or only the exceptions would use the proxy
            "NoProxyFor": ",".join(LOOPBACK),
            "ProxyType": "1",  # manual, in which no PAC file is read
        }

    def write(self, values: Values) -> None:
        for key, value in values.items():
            change = ("--delete",) if value is None else ("--", value)
            self._session.run(f"kwriteconfig{self._version}", *_PLACE, key, *change)
        # For KDE's programs that are open. With no session bus there is none.
        with contextlib.suppress(Failure):
            signal = "org.kde.KIO.Scheduler.reparseSlaveConfiguration"
            self._session.run("dbus-send", "--type=signal", "/KIO/Scheduler", signal, "string:")
