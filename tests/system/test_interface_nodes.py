"""`interface:` nodes: links that wireguard-go, or nobody, keeps up beside the daemon."""

import re
import socket
import sys
from pathlib import Path

from tests.lab import plan
from tests.lab.clients import REFUSED, Client, SocksClient, route_of
from tests.lab.machine import need
from tests.waiting import eventually

SERVER = plan.NODES["wireguard"].v4
CLIENT_PORT = 40_000
NEAR = plan.Pair("10.99.0.2", "fd00:99::2")
# Holds a TUN link, and keeps making short connections to its server.
HOLDER = """
import contextlib, fcntl, socket, struct, sys, time
device = open("/dev/net/tun", "r+b", buffering=0)
fcntl.ioctl(device, 0x400454CA, struct.pack("16sH22x", b"tun7", 1))
while True:
    with contextlib.suppress(OSError), socket.create_connection(sys.argv[1:], 5) as server:
        server.sendall(b"?\\n")
        print(server.recv(100))
    time.sleep(0.1)
"""


def start_client(lab, link):
    """Somebody else's VPN client, which adds no route."""
    control = Path(f"/var/run/wireguard/{link}.sock")
    control.unlink(missing_ok=True)
    lab.exits.callback(control.unlink, missing_ok=True)
    program, log = need("wireguard-go", "wireguard"), lab.folder / "client.log"
    process = lab.host.spawn(program, "--foreground", link, log=log, ready=control.exists)
    text = Path(lab.wireguard.link).read_text()
    settings = lab.folder / "client.conf"
    settings.write_text(re.sub("Address = .*", f"ListenPort = {CLIENT_PORT}", text))
    lab.host.run("wg", "setconf", link, settings)
    lab.host.ip(
        f"address add 10.64.0.2/32 dev {link}",
        f"address add fd00:64::2/128 dev {link} nodad",
        f"link set {link} up",
    )
    return process


def add_wire(lab, near=NEAR):
    """A link with a next hop, whose routes are in a table that no rule names."""
    lab.host.ip(f"link add corp0 type veth peer name corp1 netns {lab.internet.name}")
    lab.internet.ip(
        "address add 10.99.0.1/24 dev corp1",
        "address add fd00:99::1/64 dev corp1 nodad",
        "link set corp1 up",
    )
    lab.internet.sysctl("net/ipv4/conf/corp1/arp_ignore", 1)  # so that only the next hop works
    lab.host.ip(
        "link set corp0 up",
        "route add 10.99.0.0/24 dev corp0 table 52",
        "route add 10.200.0.0/16 via 10.99.0.1 dev corp0 table 52",
        "route add fd00:200::/64 via fd00:99::1 dev corp0 onlink table 52",
        f"address add {near.v4}/24 dev corp0",
        f"address add {near.v6}/64 dev corp0 nodad",
    )


def problem(turnout):
    return turnout.status()["nodes"][0]["problem"]


def wait_for_route(client, address, route):
    def arrives():
        try:
            return client.route(address) == route
        except OSError:
            return False

    eventually(arrives, f"{address} goes by {route}")


def test_another_clients_tunnel_carries_everything_but_its_own_packets(turnout, lab):
    site, before, link = lab.site("corp.example"), lab.host.state(), f"c-{lab.tag}"
    client = turnout.serve(
        "gateway",
        nodes=[("corp", f"interface:{link}")],
        gateway={"offload": True, "lan": ["lan0"]},
    )
    assert problem(turnout) == f"there is no link {link}"
    assert client.route(site.v4) == REFUSED
    assert f"there is no link {link}" in turnout.attempt("doctor").stdout
    for _ in range(2):  # the link comes late, and then comes back with another index
        process = start_client(lab, link)
        for each in (client, Client(lab.lan), SocksClient(lab.host)):
            for address in site.addresses:
                wait_for_route(each, address, "wireguard")
                assert each.datagrams().route(address) == "wireguard"
        for address in site.addresses:
            lab.host.run(need("ping"), "-c1", "-W10", address)
        assert client.resolve("corp.example") == [site.v4]
        connection = client.connect(site.v4)
        with turnout.frozen():
            assert route_of(connection) == "wireguard"
        assert lab.wire.to(SERVER)  # the control: the client's own packets are on the wire
        with lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM) as other:
            other.sendto(b"not the client", (SERVER, 51820))
        assert client.route(site.v4) == "wireguard"
        assert not lab.wire.shows("not the client")
        process.kill()
        process.wait()
        eventually(lambda: problem(turnout), "the node is down")
        assert {client.route(address) for address in site.addresses} == {REFUSED}
    assert not lab.wire.to(*site.addresses)
    turnout.stop()
    assert lab.host.state() == before


def test_a_link_with_a_next_hop_fails_closed_after_a_crash(turnout, lab):
    site, elsewhere = lab.site(), lab.site()
    lab.host.sysctl("net/ipv4/conf/all/rp_filter", 1)
    before = lab.host.state()
    add_wire(lab)
    client = turnout.serve(
        "gateway",
        *site.addresses,
        mode="inclusive",
        nodes=[("corp", "interface:corp0")],
        gateway={"offload": True},
    )
    for address, source in zip(site.addresses, NEAR, strict=True):
        wait_for_route(client, address, source)
    assert client.route(elsewhere.v4) == "direct" and lab.wire.to(elsewhere.v4)
    lab.host.ip("link del corp0")
    moved = plan.Pair("10.99.0.3", "fd00:99::3")
    add_wire(lab, moved)
    for address, source in zip(site.addresses, moved, strict=True):
        wait_for_route(client, address, source)
    turnout.kill()
    lab.host.ip("link del corp0")
    for address in site.addresses:
        client.datagrams().send(address)
    assert not lab.wire.to(*site.addresses)
    turnout("down")
    assert lab.host.state() == before


def test_only_the_holder_of_the_link_reaches_its_tcp_server(turnout, lab):
    server = lab.site()
    client = turnout.serve("gateway", nodes=[("corp", "interface:tun7")], gateway={"offload": True})
    log = lab.folder / "holder.log"
    lab.host.spawn(
        *(sys.executable, "-uc", HOLDER, server.v4, str(plan.Port.ECHO.value)),
        log=log,
        ready=lambda: log.read_text().count(plan.HOST.v4) >= 3,
    )
    assert client.route(server.v4) == REFUSED
