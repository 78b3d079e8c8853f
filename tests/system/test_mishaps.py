"""What goes on the wire when the machine loses its address, its daemon or its configuration."""

import asyncio
import contextlib
import json
import socket
import sys
import time
from unittest.mock import Mock

import pytest

from tests.lab.clients import Client, Datagrams, route_of
from tests.lab.neighbours import load_rules
from tests.lab.plan import HOST, ROUTER, Port
from tests.lab.probe import knock
from tests.waiting import eventually
from turnout.core import marks
from turnout.router.flow import Flow

NEW_ADDRESS = "192.0.2.101"
GATEWAY = {"lan": ["lan0"]}  # so the machine forwards


def change_address(lab):
    lab.host.ip(
        "address flush dev eth0 scope global",
        f"address add {NEW_ADDRESS}/24 dev eth0",
        f"route replace default via {ROUTER.v4}",
    )


@pytest.mark.parametrize("offload", [True, False])
def test_a_tunnels_answer_does_not_follow_a_lost_address_out(turnout, lab, offload):
    news = lab.site()
    far = lab.internet.socket(socket.AF_INET, socket.SOCK_DGRAM)
    far.bind((news.v4, 4500))
    gateway = GATEWAY | {"offload": offload}
    turnout.serve("gateway", nodes=["wireguard"], kill_switch="on", gateway=gateway)
    Datagrams(lab.host).send(news.v4, port=4500)
    _, peer = far.recvfrom(100)
    change_address(lab)
    lab.internet.ip(f"address add {HOST.v4}/24 dev isp0")  # its next owner
    for _ in range(3):
        assert Client(lab.host).route(news.v4) == "wireguard"
        far.sendto(b"private words", peer)
    assert Client(lab.host).route(news.v4) == "wireguard"
    assert lab.wire.to(lab.wireguard.address) and not lab.wire.shows("private words")


def test_a_guests_call_goes_on_from_the_machines_new_address(turnout, lab):
    news = lab.site()
    turnout.serve("gateway", gateway=GATEWAY | {"offload": True})
    call = Datagrams(lab.lan)
    assert call.route(news.v4) == "xray"
    change_address(lab)
    call.socket.settimeout(0.2)

    def is_answered():
        try:
            return call.route(news.v4) == "xray"
        except TimeoutError:
            return False

    eventually(is_answered, "the call goes on")


def test_a_dead_daemons_sockets_send_nothing_out(turnout, lab):
    news = lab.site()
    client = turnout.serve("gateway", nodes=["socks"], kill_switch="on")
    for address in news.addresses:
        assert route_of(client.connect(address, Port.ECHO)) == "socks"
    listing = lab.host.run("ss", "-Htn", "state", "established")
    peers = {row.split()[3].rpartition(":")[0].strip("[]") for row in listing.splitlines()}
    inside = {each for each in peers if each.startswith("fd")}  # private, and so otherwise open
    assert inside
    turnout.kill()
    knock(lab.host, *inside, "10.9.0.1", "fd00:9::1")
    assert lab.wire.to("fd00:9::1") and not lab.wire.to(*inside)


def test_a_lost_configuration_does_not_open_the_kill_switch(turnout, lab):
    news = lab.site()
    turnout.serve("gateway", nodes=[], kill_switch="on")
    turnout.kill()
    for lose, word in (
        (lambda: turnout.config.write_text(""), "empty"),
        (turnout.config.unlink, "gone"),
    ):
        lose()
        result = turnout.attempt("run")
        assert result.returncode == 2 and word in result.stderr and "turnout down" in result.stderr
        knock(lab.host, *news.addresses)
        assert not lab.wire.to(*news.addresses)
    turnout("down")
    knock(lab.host, *news.addresses)
    assert lab.wire.to(*news.addresses)


def test_no_two_udp_sockets_share_a_port_of_xrays(turnout, lab):
    news = lab.site()
    lab.host.sysctl("net/ipv4/ip_local_port_range", "40000 40499")  # so that they would
    turnout.serve("gateway", gateway={"offload": True})
    assert {Datagrams(lab.host).route(news.v4) for _ in range(80)} == {"xray"}


def test_a_listing_that_the_kernel_interrupts_is_read_again(lab, monkeypatch):
    from pyroute2.netlink.exceptions import NetlinkDumpInterrupted

    from turnout.tun import routes_linux, survey_linux

    def interrupt_once(name):
        def interrupted(*_, **__):
            monkeypatch.undo()
            raise NetlinkDumpInterrupted

        monkeypatch.setattr(survey_linux.IPRoute, name, interrupted, raising=False)

    before = lab.host.run("ip", "rule")
    lab.host.ip("rule add priority 4200 fwmark 0x12000000/0xff000000 table 7420")
    with lab.host.entered():
        interrupt_once("get_links")
        assert "eth0" in {link.name for link in survey_linux.survey().links}
        interrupt_once("get_rules")
        routes_linux.remove()
    assert lab.host.run("ip", "rule") == before


def test_flows_that_have_ended_are_not_remembered(lab):
    from turnout.tun import kernel_flows_linux

    known = kernel_flows_linux.KernelFlows(Mock(), Mock())
    flows = [Flow("tun", "udp", (HOST.v4, port), ROUTER.v4, 9) for port in (1001, 1002, 1003)]
    live, _, recent = flows
    recent.started = time.time()
    for flow in flows:
        known.note(flow)
    sender = lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sender.bind(live.client)
    chain = f"type filter hook output priority 0; ct mark set {marks.DIRECT:#x};"
    load_rules(lab.host, f"table inet t {{ chain c {{ {chain} }}; }}\n")
    sender.sendto(b"?", (ROUTER.v4, 9))
    with lab.host.entered():
        asyncio.run(known.forget_ended())
    assert {flow for *_, flow in known._remembered.items()} == {live, recent}


def test_an_answer_with_no_route_is_not_taken_for_a_new_flow(turnout, lab):
    news = lab.site()
    far = lab.internet.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    far.bind((news.v6, 4500))
    client = turnout.serve("gateway", nodes=["wireguard"], gateway=GATEWAY | {"offload": True})
    Datagrams(lab.host).send(news.v6, port=4500)
    _, peer = far.recvfrom(100)
    lab.host.ip(f"route delete default via {ROUTER.v6}", f"address delete {HOST.v6}/64 dev eth0")
    far.sendto(b"private words", peer)
    assert client.datagrams().route(news.v4) == "wireguard"
    log = turnout("log")
    assert news.v6 in log and f"udp [{HOST.v6}]" not in log


NO_DESCRIPTORS = """
import resource
from turnout.firewall.libnftables import FirewallError, Nft

nft = Nft()
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
try:
    nft.run('table inet t { chain c { iif "lo" accept; }; }')
except FirewallError as error:
    print(error)
"""


def test_libnftables_gets_no_chance_to_end_the_daemon(lab):
    assert "Too many open files" in lab.host.run(sys.executable, "-c", NO_DESCRIPTORS)


def test_what_a_dead_daemons_sockets_still_hold_stays_off_private_networks(turnout, lab):
    """Their client's address may be private, and no longer this machine's."""
    turnout.serve("gateway", nodes=["socks"], gateway={"offload": True}, kill_switch="on")
    (link,) = json.loads(lab.host.run("ip", "-json", "-4", "address", "show", "turnout0"))
    turnout.kill()

    def is_seen(source, lost_address):
        sender = lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM)
        sender.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        sender.bind((source, 0))
        with contextlib.suppress(PermissionError):
            sender.sendto(b"from the tunnel", (lost_address, 4000))
        time.sleep(0.2)
        return bool(lab.wire.to(lost_address))

    assert is_seen(HOST.v4, "10.5.0.2")
    assert not is_seen(link["addr_info"][0]["local"], "10.5.0.3")
