"""Controls: with no Turnout running, the lab's instruments show what really happened."""

import socket
from pathlib import Path

import dns.flags
import dns.rcode
import pytest

from tests.lab import plan
from tests.lab.clients import Client, ConnectClient, SocksClient, addresses_in, read_seen
from tests.lab.machine import need
from tests.lab.network import open_lab
from tests.lab.plan import Port


def test_the_recorder_sees_a_leak(lab):
    client = Client(lab.host)
    by_tcp, by_udp, untouched = lab.site(), lab.site(), lab.site("untouched.example")
    for address in by_tcp.addresses:
        assert client.https(address, "in-a-hello.example").route == "direct"
        assert (address, Port.TLS) in lab.wire.to(address)
    for address in by_udp.addresses:
        assert client.datagrams().route(address) == "direct"
        assert lab.wire.to(address) == [(address, Port.ECHO)]
    client.query("In-A-Query.example")
    assert lab.wire.shows("in-a-hello.example") and lab.wire.shows("in-a-query.example")
    assert not lab.wire.to(*untouched.addresses) and not lab.wire.shows(untouched.name)
    lab.wire.forget()
    assert not lab.wire.to(*by_udp.addresses)


def test_the_nameserver_answers_and_records_who_asked(lab):
    client, site = Client(lab.host), lab.site("www.example")
    lab.dns.alias("alias.example", site.name)
    lab.dns.set("big.example", "A", *(f"198.51.100.{n}" for n in range(128)))
    assert site.v6 in lab.host.run("getent", "ahostsv6", "alias.example")
    assert lab.dns.routes("alias.example") == {"direct"}
    assert client.query("big.example").flags & dns.flags.TC
    assert len(addresses_in(client.query("big.example", tcp=True))) == 128
    assert client.query("missing.example").rcode() == dns.rcode.NXDOMAIN
    lab.host.set_resolvers(f"{plan.ROUTER_LINK_LOCAL}%eth0")
    assert site.v4 in lab.host.run("getent", "ahostsv4", site.name)
    assert lab.dns.resolvers(site.name) == {plan.ROUTER_LINK_LOCAL}


@pytest.mark.parametrize(("kind", "client_type"), [("socks", SocksClient), ("http", ConnectClient)])
def test_a_proxy_node_is_a_route_of_its_own(lab, kind, client_type):
    node, site = getattr(lab, kind), lab.site("www.example")
    client = client_type(lab.host, node.address, 3128, ("lab", node.secret))
    assert [client.bulk(host, 1 << 16) for host in site] == [kind] * 3
    assert lab.dns.routes(site.name) == {kind}
    if kind == "socks":
        assert [client.datagrams().route(address) for address in site.addresses] == [kind] * 2
    connection = client.connect(site.v4)
    connection.shutdown(socket.SHUT_WR)
    assert read_seen(connection).route == kind
    assert not lab.wire.to(*site.addresses)


def test_the_wireguard_file_works_with_wireguards_own_tools(lab):
    site, link = lab.site(), f"wc-{lab.tag}"
    lines = Path(lab.wireguard.link).read_text().splitlines(keepends=True)
    (addresses,) = (line for line in lines if line.startswith("Address"))
    stripped = lab.folder / "stripped.conf"
    stripped.write_text("".join(line for line in lines if line != addresses))
    control = Path(f"/var/run/wireguard/{link}.sock")
    lab.exits.callback(control.unlink, missing_ok=True)
    program = need("wireguard-go", "wireguard")
    lab.host.spawn(program, "-f", link, log=lab.folder / "client.log", ready=control.exists)
    lab.host.run("wg", "setconf", link, stripped)
    lab.host.ip(
        *(f"address add {own.strip()} dev {link}" for own in addresses.split("=")[1].split(",")),
        f"link set {link} up",
        *(f"route add {address} dev {link}" for address in site.addresses),
    )
    assert [Client(lab.host).route(address) for address in site.addresses] == ["wireguard"] * 2
    assert not lab.wire.to(*site.addresses)


def test_the_snapshot_notices_each_kind_of_change(lab):
    host = lab.host
    changes = [
        lambda: host.run("nft", "add table inet extra"),
        lambda: host.ip("rule add fwmark 7 table 7"),
        lambda: host.ip("route add 2001:db8:f::/64 dev eth0 table 7"),
        lambda: host.ip("link set lan0 mtu 1400"),
        lambda: host.sysctl("net/ipv4/conf/eth0/arp_ignore", 2),
        lambda: host.set_resolvers(plan.DIRECT_RESOLVER),
    ]
    before = host.state()
    assert host.state() == before
    for change in changes:
        change()
        before, earlier = host.state(), before
        assert before != earlier


def test_a_closed_lab_leaves_nothing_behind():
    with open_lab() as lab:
        nodes = lab.xray, lab.wireguard
    assert all(node.process.poll() is not None for node in nodes)
    assert not lab.folder.exists()
    for folder in ("/run/netns", "/etc/netns", "/var/run/wireguard"):
        assert not list(Path(folder).glob(f"*{lab.tag}*"))
