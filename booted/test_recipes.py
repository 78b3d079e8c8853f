"""The three recipes of the manual, with programs that ask resolved's stub or use nss-resolve."""

import contextlib
from pathlib import Path

import pytest

from tests.lab.clients import REFUSED, Client
from tests.lab.plan import TUNNEL_RESOLVER

OFFICE = "10.77.0.5"


@pytest.fixture(scope="module", autouse=True)
def installed(guest, package):
    look_up_with(guest, "dns")
    guest.install(package)


def look_up_with(guest, source):
    guest(f"sudo sed -i 's/^hosts:.*/hosts: files {source}/' /etc/nsswitch.conf")


def assert_each_app_has_its_resolver_with_nss_resolve(lab, guest):
    for name in ("team", "private", "bus", "both"):
        lab.site(f"{name}.example")
    look_up_with(guest, "resolve")
    try:
        assert guest.route("private.example") == "direct"
        assert guest.route("team.example", "chat") == "wireguard"
        assert guest.route("both.example") == "direct"
        assert guest.route("both.example", "chat") == "wireguard"
        guest("resolvectl query bus.example")
    finally:
        look_up_with(guest, "dns")
    assert lab.dns.routes("private.example") == {"direct"}
    assert lab.dns.routes("team.example") == lab.dns.routes("bus.example") == {"wireguard"}
    assert lab.dns.routes("both.example") == {"direct", "wireguard"}  # not from resolved's cache
    assert "cannot tell which program" not in guest("sudo journalctl -u turnout -o cat")


@contextlib.contextmanager
def following(guest, recipe):
    """Runs the recipe as a service. Uninstalling that must leave the network as it was."""
    before = guest.network_state()
    guest.write(".config/turnout/config.yaml", f"dns: {{tunnel: [{TUNNEL_RESOLVER}]}}\n", "600")
    guest(f'{recipe}\nsudo "$(command -v turnout)" service install')
    try:
        yield
    finally:
        guest("sudo turnout service uninstall && rm -r ~/.config/turnout")
    assert guest.network_state() == before


def test_a_laptop_with_one_bank_direct(lab, guest):
    lab.site("www.bank.example"), lab.site("video.example")
    recipe = f"""
        turnout node add home '{lab.xray.link}'
        turnout st mode exclusive
        turnout st add bank.example
        turnout gateway on"""
    with following(guest, recipe):
        guest.await_route("video.example", "xray")
        assert guest.route("www.bank.example") == "direct"
        assert lab.dns.routes("video.example") == {"xray"}
        assert lab.dns.routes("www.bank.example") == {"direct"}
    assert guest.route("video.example") == "direct"


def test_a_home_gateway_with_a_country_list(lab, guest):
    home, abroad, host = lab.site("home.example"), lab.site("abroad.example"), Client(lab.lan)
    guest.write("country.txt", f"{home.v4}/32\n{home.v6}/128\n")
    recipe = f"""
        turnout node add home '{lab.xray.link}'
        turnout st mode exclusive
        turnout list add country country.txt
        turnout st add list:country
        turnout gateway on --lan eth1"""
    with following(guest, recipe):
        guest.await_route(abroad.v4, "xray")
        for rebooted in (False, True):
            if rebooted:
                guest.reboot()
                guest.await_route(abroad.v4, "xray")
            assert [host.route(each) for each in (home.name, *home.addresses)] == ["direct"] * 3
            assert [host.route(each) for each in (abroad.name, *abroad.addresses)] == ["xray"] * 3
            assert host.datagrams().route(abroad.v4) == "xray"
        assert not lab.wire.to(*abroad.addresses)


def test_a_work_wireguard_for_two_apps(lab, guest):
    lab.site("chat.example"), lab.site("shop.example")
    lab.internet.ip(f"route add local {OFFICE} dev lo")
    lab.dns.set("wiki.corp.internal", "A", OFFICE)
    settings = Path(lab.wireguard.link).read_text()
    guest.write("wg0.conf", settings.replace("[Peer]", f"DNS = {TUNNEL_RESOLVER}\n[Peer]"), "600")
    for app in ("chat", "mail"):
        entry = f"[Desktop Entry]\nType=Application\nName={app}\nExec=/usr/local/bin/{app}\n"
        guest.write(f"/usr/local/share/applications/com.example.{app}.desktop", entry)
        guest(f"sudo cp /usr/bin/curl /usr/local/bin/{app}")
    recipe = """
        turnout node add work wg0.conf
        turnout st mode inclusive
        turnout st add app:com.example.chat not private
        turnout st add app:com.example.mail not private
        turnout st add 10.77.0.0/24
        turnout st add corp.internal
        turnout gateway on"""
    with following(guest, recipe):
        guest.await_route("chat.example", "wireguard", "chat")
        assert guest("ip -brief link show type wireguard")
        assert guest.route("chat.example", "mail -6") == "wireguard"
        assert guest.route("shop.example") == "direct"
        assert guest.route("wiki.corp.internal") == "wireguard"
        assert lab.dns.routes("chat.example") == {"wireguard"}
        assert lab.dns.routes("shop.example") == {"direct"}
        assert_each_app_has_its_resolver_with_nss_resolve(lab, guest)
        devices = guest("nmcli --terse --fields DEVICE,STATE device").split()
        assert [row.split(":")[1] for row in devices if "turnout" in row] == ["unmanaged"] * 2

        lab.wireguard.kill()
        assert guest.route("chat.example", "chat") == REFUSED
