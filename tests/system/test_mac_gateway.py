"""The macOS host, with Linux standing in for its kernel and a model for its programs."""

import socket
import sys
from pathlib import Path

import pytest

from tests.lab import plan
from tests.lab.clients import REFUSED, Client, addresses_in
from tests.lab.machine import need_tun
from tests.tun.mac_model import FRESH, ModelMac
from tests.waiting import eventually

PEER = "198.19.255.242"
ON = {"enabled": True}


@pytest.fixture
def mac(lab):
    need_tun()
    for link in ("all", "default", "eth0"):
        lab.host.sysctl(f"net/ipv4/conf/{link}/rp_filter", 0)
    return ModelMac(lab.folder)


def start(lab, turnout):
    earlier = len(turnout.output)
    turnout.process = lab.host.spawn(
        *(sys.executable, "-m", "tests.tun.mac_on_linux", str(lab.folder), "run"),
        env=turnout.env | {"PYTHONPATH": str(Path(__file__).parents[2])},
        log=lab.folder / "turnout.log",
        ready=lambda: "ready" in turnout.output[earlier:],
    )


def announce_change(lab):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as kernel:
        kernel.sendto(bytes([92, 0, 5, 2]) + bytes(88), str(lab.folder / "routing"))


def test_flows_dns_and_pause_follow_the_rules(lab, turnout, mac):
    far, near, bad = (lab.site(f"{name}.example") for name in ("far", "near", "bad"))
    rules = ["far.example -> tunnel", f"{bad.v4} -> block"]
    turnout.configure(*rules, mode="inclusive", gateway=ON, kill_switch="on")
    start(lab, turnout)
    client = Client(lab.host)
    assert set(map(tuple, mac["dns"].values())) == {(PEER,)}
    assert mac["pf"]["ways"] == [["eth0", address] for address in plan.HOST]
    for server in (PEER, plan.DIRECT_RESOLVER, near.v6):
        client.resolver = server, 53
        for tcp in (False, True):
            assert addresses_in(client.query("far.example", tcp=tcp)) == [far.v4]
            assert addresses_in(client.query("far.example", "AAAA", tcp=tcp)) == [far.v6]
    for site, route in ((far, "xray"), (near, "direct")):
        for address in site.addresses:
            assert client.route(address) == client.datagrams().route(address) == route
        assert client.bulk(site.v4, 1 << 20) == route
    assert client.route(bad.v4) == REFUSED

    flushes = mac["flushes"]
    turnout("pause", "1m")
    assert mac["pf"]["paused"] and mac["flushes"] > flushes
    assert client.route(far.v4) == "direct"
    turnout.stop()
    assert mac["dns"] == FRESH["dns"] and mac["pf"] is None
    assert [row for row in mac["routes"] if row[4] != "utun7"] == FRESH["routes"]
    assert not (turnout.state / "undo.json").exists()


def test_the_engine_follows_the_default_route_and_a_crash_loses_nothing(lab, turnout, mac):
    site, client = lab.site(), Client(lab.host)
    turnout.configure(gateway=ON)
    start(lab, turnout)
    assert client.route(site.v4) == "xray"
    children = turnout.children()
    lab.host.ip("link set eth0 down", "link set eth0 name en5", "link set en5 up")
    lab.host.ip(f"route add default via {plan.ROUTER.v4}")
    lab.host.ip("route del 128.0.0.0/1")
    kept = [row for row in mac["routes"] if "I" not in row[3] and row[1] != "128.0.0.0/1"]
    mac["routes"] = [[word.replace("eth0", "en5") for word in row] for row in kept]
    announce_change(lab)
    eventually(lambda: "the default route changed" in turnout.output, "the change is noticed")
    eventually(lambda: client.route(site.v4) == "xray", "the node is reached by the new link")
    assert turnout.children() != children
    assert "changed from outside: 128.0.0.0/1" in turnout.output

    turnout.kill()
    turnout.configure(gateway=ON | {"lan": ["lan0"]})
    with pytest.raises(BaseException, match=r"gateway\.lan works only on Linux"):
        start(lab, turnout)
    turnout.configure(gateway=ON)
    start(lab, turnout)
    turnout.stop()
    assert mac["dns"] == FRESH["dns"]
    assert not [row for row in mac["routes"] if "I" in row[3]]
