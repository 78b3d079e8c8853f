"""Rules follow the clock and the network, and nothing leaks while either changes."""

import json
import os
import signal
import struct
import time
from pathlib import Path

import pytest

from tests.lab.clients import REFUSED, route_of
from tests.lab.neighbours import wait_for_link
from tests.lab.plan import ROUTER
from tests.lab.wire import Wire
from tests.waiting import eventually

GATEWAY = {"offload": True}


def set_local_hour(machine, hour):
    """Gives the machine a time zone in which that hour has just begun."""
    offset = (hour * 3600 - int(time.time()) + 43200) % 86400 - 43200
    path = Path("/etc/netns", machine.name, "localtime")
    before = path.stat().st_mtime if path.exists() else 0
    path.write_bytes(struct.pack("!4s16x6IiBB4s", b"TZif", 0, 0, 0, 0, 1, 4, offset, 0, 0, b"LAB"))
    os.utime(path, (before + 10, before + 10))  # the C library compares whole seconds


def in_force(turnout):
    return [rule["in_force"] for rule in json.loads(turnout("st", "list", "--json"))["rules"]]


def direct_in(lab, table):
    return lab.host.run("nft", "list", "set", "inet", table, "direct4")


def test_a_schedule_follows_the_clock_in_the_kernel_too(turnout, lab):
    games, bank = lab.site(), lab.site("bank.example")
    set_local_hour(lab.host, 12)
    rules = f"{games.v4} time:22:00-07:00 -> block", games.v4, f"{bank.name} time:09:00-17:00"
    client = turnout.serve("gateway", *rules, nodes=["socks"], gateway=GATEWAY)
    connection = client.connect(games.v4)
    assert route_of(connection) == client.route(bank.name) == "direct"
    assert games.v4 in direct_in(lab, "turnout")
    guard = lab.host.run("nft", "list", "table", "inet", "turnout_guard")
    assert games.v4 not in guard and bank.v4 not in guard

    set_local_hour(lab.host, 23)
    eventually(lambda: "flows ended" in turnout.output, "the night begins")
    assert route_of(connection) == client.route(games.v4) == REFUSED
    assert client.route(bank.name) == "socks"
    assert in_force(turnout) == ["yes", None, "no"]

    set_local_hour(lab.host, 8)
    eventually(lambda: games.v4 in direct_in(lab, "turnout"), "the night ends")
    assert client.route(games.v4) == "direct"
    assert "does not hold at this time" in turnout("explain", games.v4)


def test_trust_never_passes_to_another_network(turnout, lab):
    site, other, marker = lab.site(), lab.site(), lab.site()
    client = turnout.serve("gateway", nodes=["socks"], gateway=GATEWAY)
    turnout("network", "name", "home")
    turnout("st", "add", "network:home", "--via", "direct")
    eventually(lambda: "netdev turnout_fence" in lab.host.run("nft", "list", "tables"))
    assert [client.route(address) for address in site.addresses] == ["direct", "direct"]
    assert in_force(turnout) == ["yes"] and not turnout.status()["warnings"]
    assert "is used by" in turnout.attempt("network", "remove", "home").stderr
    home = json.loads(turnout("network", "show", "--json"))["gateway_mac"][0]
    opened = client.datagrams()
    assert opened.route(site.v4) == "direct" and lab.wire.to(site.v4)

    def send_everywhere():
        for address in (*site.addresses, *other.addresses):
            opened.send(address)
            client.datagrams().send(address)

    # A second uplink appears while the daemon cannot react.
    with turnout.frozen():
        lab.host.ip(
            f"link add usb0 type veth peer name isp1 netns {lab.internet.name}",
            "link set usb0 up",
            "address add 10.5.0.2/24 dev usb0",
        )
        lab.internet.ip("link set isp1 up", "address add 10.5.0.1/24 dev isp1")
        wait_for_link(lab.host, "usb0")
        wait_for_link(lab.internet, "isp1")
        lab.host.ip("route prepend default via 10.5.0.1")
        lab.host.ip(f"neighbour replace 10.5.0.1 lladdr {mac_of(lab.internet, 'isp1')} dev usb0")
        hotspot = Wire(lab.internet, "isp1")
        send_everywhere()
    eventually(lambda: "only some" in str(turnout.status()["warnings"]), "it is in doubt")

    def tunnel_uses_hotspot():
        assert client.route(marker.v4) == "socks"
        return hotspot.packets()

    eventually(tunnel_uses_hotspot, "the daemon's own route has followed")
    assert not hotspot.to(site.v4, other.v4)
    lab.host.ip("link delete usb0")
    eventually(lambda: not turnout.status()["warnings"], "it is home again")
    opened = client.datagrams()
    assert opened.route(site.v4) == "direct"

    def change_router(mac):
        lab.internet.ip(f"link set isp0 address {mac}")
        lab.host.ip(*(f"neighbour replace {each} lladdr {mac} dev eth0" for each in ROUTER))

    # Another router answers at the same addresses.
    with turnout.frozen():
        change_router("02:00:00:00:00:99")
        lab.wire.forget()
        send_everywhere()
    eventually(lambda: in_force(turnout) == ["no"], "it has left home")
    assert client.route(other.v4) == "socks"
    assert not lab.wire.to(*site.addresses, *other.addresses)

    change_router(home)
    eventually(lambda: in_force(turnout) == ["yes"], "it is home again")
    assert client.route(other.v4) == "direct"
    turnout.kill()
    lab.wire.forget()
    send_everywhere()
    assert not lab.wire.to(*site.addresses, *other.addresses)
    assert "turnout_fence" not in lab.host.run("nft", "list", "tables")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_fence_survives_a_flush_and_ends_with_the_daemon(turnout, lab, ending):
    site, before = lab.site(), lab.host.state()
    client = turnout.serve("gateway", nodes=["socks"], gateway=GATEWAY, kill_switch="off")
    turnout("network", "name", "home")
    turnout("st", "add", "network:home", "--via", "direct")
    eventually(lambda: "netdev turnout_fence" in lab.host.run("nft", "list", "tables"))
    lab.host.run("nft", "flush", "ruleset")
    assert lab.host.run("nft", "list", "tables").count("turnout_fence") == 2
    assert client.route(site.v4) == "direct"
    turnout.stop(ending)
    assert "turnout_fence" not in lab.host.run("nft", "list", "tables")
    turnout("down")
    assert lab.host.state() == before


def mac_of(machine, link):
    return json.loads(machine.run("ip", "-json", "link", "show", link))[0]["address"]
