"""GNOME's proxy setting, which Cinnamon, Budgie and others share."""

from turnout.control.messages import ProxyTarget
from turnout.system_proxy.session import Session
from turnout.system_proxy.store import LOOPBACK, Values

SCHEMA = "org.gnome.system.proxy"
_PROTOCOLS = ("http", "https", "ftp", "socks")
_KEYS = ("ignore-hosts", "http.use-authentication", "mode")


class Gnome:
    """Values are GVariant text. A protocol's host and port are one value, and change together."""

    switches = ("mode",)
    addresses = _PROTOCOLS

    def __init__(self, session: Session) -> None:
        self._session = session

    def read(self) -> Values:
        found = {}
        for line in self._session.run("gsettings", "list-recursively", SCHEMA).split("\n"):
            schema, key, value = line.split(" ", 2)
            found[f"{schema}.{key}".removeprefix(f"{SCHEMA}.")] = value
        values: Values = {key: found[key] for key in _KEYS}
        for name in _PROTOCOLS:
            values[name] = f"{found[f'{name}.host']} {found[f'{name}.port']}"
        return values

    def pointing_at(self, target: ProxyTarget) -> Values:
        http = f"'{target.address}' {target.http_port}"
        return {
            **dict.fromkeys(("http", "https", "ftp"), http),
            "socks": f"'{target.address}' {target.socks_port}" if target.socks_port else "'' 0",
            "ignore-hosts": str(list(LOOPBACK)),
            "http.use-authentication": "false",  # another proxy's password
            "mode": "'manual'",  # in which no PAC file is read
        }

    def write(self, values: Values) -> None:
        for key, value in values.items():
            if key in _PROTOCOLS:
                host, _, port = (value or "").rpartition(" ")
                self._set(f"{key}.port", port)
                self._set(f"{key}.host", host)
            else:
                self._set(key, value or "")

    def _set(self, path: str, value: str) -> None:
        schema, _, key = f"{SCHEMA}.{path}".rpartition(".")
        self._session.run("gsettings", "set", schema, key, value)
