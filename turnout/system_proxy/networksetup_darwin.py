"""macOS's proxy setting, which each network service has for itself."""

from turnout.control.messages import ProxyTarget
from turnout.core.errors import Failure
from turnout.system_proxy.session import Session
from turnout.system_proxy.store import LOOPBACK, Values

_PROXIES = ("webproxy", "securewebproxy", "socksfirewallproxy")


class NetworkServices:
    """A key is `SERVICE/SETTING`. A proxy's value is `on|off PORT HOST`, so it has no switch."""

    switches = addresses = ()

    def __init__(self, session: Session) -> None:
        self._session = session

    def read(self) -> Values:
        values: Values = {}
        for service in self._services():
            for proxy in _PROXIES:
                found = self._fields(f"-get{proxy}", service)
                state = _state(found.get("Enabled"))
                place = f"{found.get('Port', '0')} {found.get('Server', '')}"
                values[f"{service}/{proxy}"] = f"{state} {place}"
            bypass = self._run("-getproxybypassdomains", service)
            values[f"{service}/bypass"] = "" if bypass.startswith("There aren't any") else bypass
            script = self._fields("-getautoproxyurl", service).get("Enabled")
            values[f"{service}/autoproxystate"] = _state(script)
            discovery = self._fields("-getproxyautodiscovery", service).get("Auto Proxy Discovery")
            values[f"{service}/proxyautodiscovery"] = _state(discovery)
        return values

    def pointing_at(self, target: ProxyTarget) -> Values:
        http = f"on {target.http_port} {target.address}"
        socks = f"on {target.socks_port} {target.address}" if target.socks_port else "off 0 "
        settings = {
            **dict(zip(_PROXIES, (http, http, socks), strict=True)),
            "bypass": "\n".join(LOOPBACK),
            "autoproxystate": "off",
            "proxyautodiscovery": "off",
        }
        return {
            f"{service}/{name}": value
            for service in self._services()
            for name, value in settings.items()
        }

    def write(self, values: Values) -> None:
        for key, value in values.items():
            (service, _, name), text = key.rpartition("/"), value or ""
            if name in _PROXIES:
                state, port, host = text.split(" ", 2)
                self._run(f"-set{name}", service, host, port)  # which also turns it on
                self._run(f"-set{name}state", service, state)
            elif name == "bypass":
                self._run("-setproxybypassdomains", service, *(text.splitlines() or ["Empty"]))
            else:
                self._run(f"-set{name}", service, text)

    def _services(self) -> list[str]:
        """The first line explains the asterisk, which marks a service that is disabled."""
        lines = self._run("-listallnetworkservices").splitlines()[1:]
        return [line.removeprefix("*") for line in lines]

    def _fields(self, *arguments: str) -> dict[str, str]:
        pairs = (line.partition(":") for line in self._run(*arguments).splitlines())
        return {name: value.strip() for name, _, value in pairs}

    def _run(self, *arguments: str) -> str:
        output = self._session.run("/usr/sbin/networksetup", *arguments)
        if "** Error" in output:  # its exit status does not always tell
            raise Failure(f"`networksetup` failed: {output.strip()}")
        return output


def _state(word: str | None) -> str:
    return "on" if word in ("Yes", "On") else "off"
