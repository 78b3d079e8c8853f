"""Only those whom the config admits can use the proxy ports, and only the daemon its engine."""

import ipaddress
from pathlib import Path

import pytest

from tests.lab.clients import REFUSED, ConnectClient, SocksClient
from tests.lab.plan import HOST, LAN_GATEWAY, LAN_HOST

PROXY_CLIENTS = SocksClient, ConnectClient


def test_by_default_all_is_on_loopback_and_the_engine_serves_only_the_daemon(turnout, lab):
    site = lab.site()
    assert turnout.serve("socks").route(site.v4) == "xray"
    listeners = lab.host.listeners()
    assert all(ipaddress.ip_address(address).is_loopback for address, _ in listeners)
    published = {(entry["address"], entry["port"]) for entry in turnout.status()["listeners"]}
    assert published == {("127.0.0.1", port) for port in (1080, 8080, 1053)}
    for client_type in PROXY_CLIENTS:
        assert client_type(lab.lan, LAN_GATEWAY.v4).route(site.v4) == REFUSED
        for address, port in listeners - published:
            for login in (None, ("xray", "wrong")):
                assert client_type(lab.host, address, port, login).route(site.v4) == REFUSED

    assert turnout.children()
    for pid in turnout.children():
        assert lab.xray.secret not in Path(f"/proc/{pid}/cmdline").read_text()
    reports = turnout("status", "--json") + turnout("node", "list") + turnout("log")
    assert lab.xray.secret not in reports + turnout.output
    sockets = [path for path in turnout.state.rglob("*") if path.is_socket()]
    assert sockets
    for path in sockets:
        assert not path.stat().st_mode & 0o077 or not path.parent.stat().st_mode & 0o077


@pytest.mark.parametrize("address", ["0.0.0.0", "::", LAN_GATEWAY.v4])
def test_an_open_proxy_is_a_config_error(turnout, lab, address):
    turnout.configure(nodes=[], proxy={"address": address})
    result = turnout.attempt("run")
    assert result.returncode == 2
    assert all(word in result.stderr for word in ("config.yaml:", "users", "allow"))


def test_a_password_is_required_once_users_are_set(turnout, lab):
    site, proxy = lab.site(), {"address": "0.0.0.0", "users": {"ann": "open sesame"}}
    turnout.serve("socks", mode="inclusive", nodes=[], proxy=proxy)
    logins = {None: REFUSED, ("ann", "wrong"): REFUSED, ("ann", "open sesame"): "direct"}
    for client_type in PROXY_CLIENTS:
        for machine, address in ((lab.lan, LAN_GATEWAY.v4), (lab.host, "127.0.0.1")):
            for login, route in logins.items():
                assert client_type(machine, address, login=login).route(site.v4) == route


def test_a_source_list_admits_only_its_networks(turnout, lab):
    site, proxy = lab.site(), {"address": "0.0.0.0", "allow": [f"{LAN_HOST.v4}/32"]}
    turnout.serve("socks", mode="inclusive", nodes=[], proxy=proxy)
    for client_type in PROXY_CLIENTS:
        assert client_type(lab.lan, LAN_GATEWAY.v4).route(site.v4) == "direct"
        assert client_type(lab.vpn, HOST.v4).route(site.v4) == REFUSED


def test_the_proxy_ports_can_be_turned_off(turnout, lab):
    proxy = {"socks_port": False, "http_port": False}
    turnout.serve("socks", mode="inclusive", nodes=[], proxy=proxy)
    assert lab.host.listeners() == {("127.0.0.1", 1053)}
