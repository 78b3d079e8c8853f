"""The macOS routes, DNS settings and socket binding, against a model of the system's programs."""

import struct

import pytest

from tests.tun.mac_model import FRESH, ModelMac
from turnout.core.errors import Failure
from turnout.dns import services_darwin
from turnout.firewall import pf
from turnout.gateway.darwin.host import is_change
from turnout.tun import routes_darwin
from turnout.tun.addressing import choose_addresses
from turnout.tun.restore_darwin import enter_boot, open_journal, restore
from turnout.tun.routes_darwin import parse_listening_ports, parse_routes
from turnout.upstream.uplinks import Uplinks

OURS, WIRED = "198.19.255.242", "USB 10/100 LAN (2)"
TABLE = """Routing tables

Internet:
Destination        Gateway            Flags               Netif Expire
default            192.168.1.1        UGScg                 en0
default            link#21            UCSIg           bridge100      !
10.8/16            10.8.0.1           UGSc                utun3
127                127.0.0.1          UCS                   lo0
169.254            link#4             UCS                   en0      !
192.168.1          link#4             UCS                   en0      !
192.168.1.1        0:0:5e:0:53:1      UHLWIir               en0   1187
192.168.64         link#21            UC              bridge100      !
224.0.0/4          link#4             UmCS                  en0      !

Internet6:
Destination        Gateway            Flags               Netif Expire
default            fe80::%utun0       UGcIg               utun0
::1                ::1                UHL                   lo0
fe80::%en0/64      link#4             UCI                   en0
"""


@pytest.fixture
def mac(tmp_path):
    return ModelMac(tmp_path)


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setattr(pf, "restore", lambda journal: None)
    return open_journal(tmp_path)


def test_each_destination_is_bound_to_the_link_that_it_would_take():
    survey, uplinks = parse_routes(TABLE), Uplinks()
    assert survey.on_link == ("192.168.1.0/24", "192.168.64.0/24")
    assert uplinks.link_towards("192.0.2.1") == ""
    assert uplinks.use(survey.ways) and not uplinks.use(survey.ways)
    expected = {
        "192.0.2.1": "en0",
        "::ffff:192.0.2.1": "en0",
        "10.8.3.4": "utun3",
        "192.168.64.2": "bridge100",
        "127.0.0.1": "",
        "fe80::1%en0": "",
        "2001:db8::1": "lo0",
    }
    assert {host: uplinks.link_towards(host) for host in expected} == expected


def test_other_output_of_netstat():
    with pytest.raises(Failure, match="unknown form"):
        parse_routes("netstat: sysctl: Operation not permitted")
    rows = "tcp46 0 0 *.22 *.* LISTEN\ntcp6 0 0 ::1.631 *.* LISTEN\ntcp4 0 0 a.5 b.6 ESTABLISHED"
    assert parse_listening_ports(rows) == {22, 631}


def test_only_real_changes_wake_the_watcher():
    def message(kind, flags):
        return struct.pack("=HBBHxxI", 92, 5, kind, 4, flags)

    assert is_change(message(1, 0x803)) and is_change(message(0xE, 0x20400))
    assert not any(map(is_change, (message(1, 0x20405), message(4, 0x803), b"\x01")))


def test_the_halves_come_and_go_and_another_vpn_is_named(mac):
    addresses = choose_addresses([], ipv6=True)
    assert len(routes_darwin.ensure(mac.run, "utun7", addresses, steer=True)) == 6
    assert routes_darwin.ensure(mac.run, "utun7", addresses, steer=False) == []
    assert len(mac["routes"]) == len(FRESH["routes"]) + 2
    mac["routes"] += [["-inet", "0.0.0.0/1", "utun3", "US", "utun3"]]
    with pytest.raises(Failure, match=r"0\.0\.0\.0/1 into utun7.*another VPN"):
        routes_darwin.ensure(mac.run, "utun7", addresses, steer=True)


def test_a_scoped_route_follows_the_router_and_the_systems_own_stays(mac, journal):
    def scope(wanted):
        routes_darwin.scope_defaults(mac.run, journal, routes_darwin.survey(mac.run), wanted)
        return [row[2] for row in mac["routes"] if "I" in row[3]]

    mac["routes"] += [["-inet6", "default", "fe80::1%eth0", "UGcI", "eth0"]]
    assert scope(True) == ["fe80::1%eth0", "192.0.2.1"]
    mac["routes"] = [["-inet", "default", "192.0.2.9", "UGSc", "eth0"], *mac["routes"][1:]]
    assert scope(True) == ["fe80::1%eth0", "192.0.2.9"]
    assert scope(False) == ["fe80::1%eth0"]


def test_dns_is_put_back_after_a_reboot(mac, journal, tmp_path):
    enter_boot(journal, mac)
    journal.remember({"pf.token": "1"})
    for _ in range(2):
        displaced = services_darwin.claim(mac.run, journal, OURS, {"eth0", "en5"})
        assert displaced == ["192.0.2.1", *FRESH["dns"][WIRED]]
    mac["boot"] = "second"
    enter_boot(later := open_journal(tmp_path), mac)
    assert "pf.token" not in later.settings
    restore(later, mac)
    assert mac["dns"] == FRESH["dns"] and not open_journal(tmp_path).exists


def test_the_users_own_changes_to_dns_are_kept(mac, journal):
    services_darwin.claim(mac.run, journal, OURS, set())
    mac["dns"] |= {"Wi-Fi": ["192.0.2.7"]}
    assert services_darwin.claim(mac.run, journal, OURS, {"eth0"}) == ["192.0.2.7"]
    mac["dns"] = {"Wi-Fi": [OURS], WIRED: ["192.0.2.8"], "Renamed": [OURS]}
    restore(journal, mac)
    assert mac["dns"] == {"Wi-Fi": ["192.0.2.7"], WIRED: ["192.0.2.8"], "Renamed": []}


def test_a_service_that_refuses_stays_in_the_journal(mac, journal, tmp_path):
    services_darwin.claim(mac.run, journal, OURS, set())
    mac["broken"] = ["Wi-Fi"]
    with pytest.raises(Failure, match="Wi-Fi"):
        restore(journal, mac)
    assert mac["dns"] == FRESH["dns"] | {"Wi-Fi": [OURS]}
    mac["broken"] = []
    restore(open_journal(tmp_path), mac)
    assert mac["dns"] == FRESH["dns"]
