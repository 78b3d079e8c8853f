"""The macOS host, with Linux standing in for its kernel and a model for its programs."""

import shutil
import socket
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest

from tests.first_bytes import HANDSHAKE
from tests.hellos import client_hello, quic_initials
from tests.lab import plan
from tests.lab.clients import REFUSED, Client, addresses_in, read_seen
from tests.lab.machine import need, need_tun
from tests.lab.plan import Port
from tests.system.test_times_and_networks import set_local_hour
from tests.tun.mac_model import FRESH, ModelMac
from tests.waiting import eventually

PEER = "198.19.255.242"
ON = {"enabled": True}
# The shell stays, so that the sender is its child.
SEND_FROM_ONE_PORT = """"$0" -IS -c '
import socket, sys
with socket.socket(type=socket.SOCK_DGRAM) as sender:
    sender.bind(("", 30000))
    sender.settimeout(30)
    sender.sendto(b"", (sys.argv[1], 4000))
    print(sender.recv(999).decode(), end="")
' "$1"; true"""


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


def first_bytes_route(client, address, data):
    with client.connect(address) as connection:
        connection.sendall(data + b"\n")
        return read_seen(connection).route


def quic_route(datagrams, address, name):
    """The route of a connection's last datagram, which has a short header."""
    last = b"\x40" + name.encode()
    for payload in (*quic_initials(name), last):
        datagrams.send(address, payload)
    while (echo := datagrams.echo()).payload != last:
        pass
    return echo.seen.route


def test_nothing_speaks_for_another_name_or_program(lab, turnout, mac):
    shared, listed, bare = lab.site("near.example"), lab.site(), lab.site()
    Path("/etc/netns", lab.host.name, "hosts").write_text(f"{listed.v4} listed.far.example\n")
    programs = {name: shutil.copy(need("bash"), lab.folder / name) for name in ("mail", "game")}
    rules = "far.example", "app:mail"
    turnout.configure(*rules, mode="inclusive", nodes=["socks"], gateway=ON)
    start(lab, turnout)
    client = Client(lab.host)
    assert (client.route(listed.v4), client.route(bare.v4)) == ("socks", "direct")

    assert client.resolve("near.example") == [shared.v4]
    datagrams = client.datagrams()
    for name, route in ("near.example", "direct"), ("far.example", "socks"):
        assert client.https(shared.v4, name).route == route
        assert first_bytes_route(client, shared.v4, client_hello(name)) == route
        assert quic_route(datagrams, shared.v4, name) == route
    direct = b"".join(each.data for each in lab.wire.packets() if each.destination == shared.v4)
    assert b"near.example" in direct and b"far.example" not in direct
    assert read_seen(client.connect(shared.v4, Port.BANNER)).route == "direct"
    with pytest.raises(ConnectionRefusedError):
        client.connect(shared.v4, 9)

    for name, route in ("game", "direct"), ("mail", "socks"), ("game", "direct"):
        reply = lab.host.run(programs[name], "-c", SEND_FROM_ONE_PORT, sys.executable, bare.v4)
        assert plan.Seen.parse(reply.encode()).route == route


def test_groups_protocols_times_and_networks(lab, turnout, mac):
    chosen, timed, trusted, plain = lab.site("near.example"), lab.site(), lab.site(), lab.site()
    set_local_hour(lab.host, 12)
    turnout.configure(
        "far.example",
        f"{chosen.v4} -> video",
        f"{timed.v4} time:22:00-07:00",
        f"{trusted.v4} not network:home",
        f"{plain.v4} protocol:bittorrent",
        mode="inclusive",
        nodes=["socks"],
        groups={"video": {"pick": "manual", "nodes": ["direct", "socks"]}},
        networks={"home": {"gateway_mac": "02:00:00:00:00:01"}},
        gateway=ON,
    )
    start(lab, turnout)
    client = Client(lab.host)
    assert client.https("near.example").route == "direct"
    assert client.https(chosen.v4, "far.example").route == "socks"
    assert first_bytes_route(client, chosen.v4, client_hello("far.example")) == "socks"
    assert first_bytes_route(client, plain.v4, b"in the open") == "direct"
    assert first_bytes_route(client, plain.v4, HANDSHAKE) == "socks"
    assert (client.route(timed.v4), client.route(trusted.v4)) == ("direct", "socks")

    # What pf lets out by itself, as it does after a crash.
    def is_open(address):
        spans = (map(ip_address, each) for each in mac["pf"]["direct"] if "." in each[0])
        return any(low <= ip_address(address) <= high for low, high in spans)

    set_local_hour(lab.host, 23)
    eventually(lambda: client.route(timed.v4) == "socks", "the night begins")

    set_local_hour(lab.host, 12)
    rules = f"{timed.v4} time:22:00-07:00", f"{trusted.v4} not network:home"
    home = {"home": {"gateway_mac": "02:00:00:00:00:01"}}
    turnout.configure(*rules, mode="inclusive", nodes=["socks"], networks=home, gateway=ON)
    turnout("reload")
    assert is_open(plain.v4) and not is_open(timed.v4) and not is_open(trusted.v4)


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
