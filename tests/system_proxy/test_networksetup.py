"""macOS's proxy setting, against a model of `networksetup`."""

import copy

from turnout.control.messages import ProxyTarget
from turnout.system_proxy.journal import Journal
from turnout.system_proxy.networksetup_darwin import NetworkServices
from turnout.system_proxy.setting import ProxySetting

TARGET = ProxyTarget("127.0.0.1", 8080, 1080)
PROXIES = ("webproxy", "securewebproxy", "socksfirewallproxy")


def service(**changes):
    plain = {name: ["", "0"] for name in PROXIES} | {f"{name}state": ["off"] for name in PROXIES}
    others = {"autoproxystate": ["off"], "proxyautodiscovery": ["off"]}
    return plain | others | {"proxybypassdomains": ["Empty"]} | changes


class Mac:
    def __init__(self, services):
        self.services = services

    def present(self):
        return ["macOS"]

    def store(self, _):
        return NetworkServices(self)

    def run(self, _, option, name=None, *values):
        if option == "-listallnetworkservices":
            return "\n".join(["An asterisk (*) denotes ...", *self.services])
        held, key = self.services[name], option[4:]
        if option.startswith("-set"):
            assert key in held
            held[key] = list(values)
            held |= {f"{key}state": ["on"]} if key in PROXIES else {}
            return ""
        if key == "proxybypassdomains":
            none = f"There aren't any bypass domains set on {name}."
            return none if held[key] == ["Empty"] else "\n".join(held[key])
        if key == "proxyautodiscovery":
            return f"Auto Proxy Discovery: {held[key][0].title()}"
        state = held["autoproxystate" if key == "autoproxyurl" else f"{key}state"]
        enabled = f"Enabled: {'Yes' if state == ['on'] else 'No'}"
        return "{}\nServer: {}\nPort: {}".format(enabled, *held[key]) if key in held else enabled


def test_every_service_is_set_and_put_back(tmp_path):
    office = service(
        webproxy=["office.example", "3128"],
        autoproxystate=["on"],
        proxyautodiscovery=["on"],
        proxybypassdomains=["*.example", "169.254/16"],
    )
    mac = Mac({"Wi-Fi": office, "USB 10/100 LAN": service()})
    before = copy.deepcopy(mac.services)
    setting = ProxySetting(Journal(tmp_path), mac)
    setting.point_at(TARGET)
    for held in mac.services.values():
        assert held["securewebproxy"] == held["webproxy"] == ["127.0.0.1", "8080"]
        assert held["autoproxystate"] == held["proxyautodiscovery"] == ["off"]
        assert held["proxybypassdomains"] == ["localhost", "127.0.0.1", "::1"]
    assert setting.points_at(TARGET)

    mac.services["Phone"], before["Phone"] = service(), service()
    assert not setting.points_at(TARGET)
    setting.point_at(TARGET)
    del mac.services["USB 10/100 LAN"], before["USB 10/100 LAN"]
    setting.put_back()
    assert mac.services == before
