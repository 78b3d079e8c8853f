import asyncio
import subprocess
import sys

import pytest
from dns.rcode import NXDOMAIN, SERVFAIL

from tests.dns.mocks import values
from turnout.config.model import DnsServer
from turnout.core.protocols import NameRoute, Refusal, Refused
from turnout.dns import upstreams
from turnout.dns.server import serve_dns
from turnout.router.local import is_ours

DIRECT, HOME = NameRoute("direct", False), NameRoute("home", False)
SYSTEM = (DnsServer("system"),)


def search(world, domains):
    world.paths.resolv_conf.write_text(
        f"nameserver 127.0.0.1:{world.system.port}\nsearch {domains}\n"
    )


async def refusal(lookup):
    with pytest.raises(Refused) as caught:
        await lookup
    return caught.value.refusal


async def test_each_route_has_its_own_servers_and_cache(world):
    for world.default, address in [("direct", "192.0.2.1"), ("home", "192.0.2.2")] * 2:
        assert values(await world.ask("a.example")) == [address]
    assert world.direct.names == world.tunnel.names == ["a.example"]
    world.resolver.configure(world.settings(), ["home"])
    for world.default in ("direct", "home"):
        await world.ask("a.example")
    assert (len(world.direct.names), len(world.tunnel.names)) == (1, 2)
    world.resolver.network_changed()
    for world.default in ("direct", "home"):
        await world.ask("a.example")
    assert (len(world.direct.names), len(world.tunnel.names)) == (2, 2)


@pytest.mark.parametrize("route", ["home", "tunnel"])
async def test_dead_or_missing_node_never_means_direct(world, route):
    world.default, world.dialers["home"].up = route, False
    assert (await world.ask("a.example")).rcode() == SERVFAIL
    lookup = world.resolver.addresses("a.example", NameRoute(route, False))
    assert await refusal(lookup) is Refusal.NODE_DOWN
    assert not any(upstream.queries for upstream in world.upstreams)


async def test_local_names_stay_with_the_system(world):
    search(world, "corp.example . com co.uk")
    world.default, world.rules["mine.lan"] = "home", "home"
    local = ["nas", "a.local", "a.lan", "a.home.arpa", "9.1.168.192.in-addr.arpa", "a.corp.example"]
    public = ["a.com", "a.co.uk", "1.2.0.192.in-addr.arpa", "mine.lan", "@"]
    for name in local + public:
        await world.ask(name.replace("@", "."), "TXT")
    assert world.system.names == local
    assert world.tunnel.names[:-1] == public[:-1]
    assert len(world.tunnel.names) == len(public)
    assert not world.direct.queries


async def test_longest_exception_wins_and_a_private_server_is_asked_directly(world):
    office = await world.upstream("10.0.0.5")
    world.configure(names={"example": (world.direct.server(),), "b.example": (office.server(),)})
    world.default, world.rules["claimed.b.example"] = "home", "home"
    assert values(await world.ask("a.b.example")) == ["10.0.0.5"]
    assert world.dialers["home"].links == 0
    assert values(await world.ask("claimed.b.example")) == ["10.0.0.5"]
    assert world.dialers["home"].links == 1


async def test_resolved_stub_is_replaced_by_what_stands_behind_it(world):
    world.paths.resolv_conf.write_text("nameserver 127.0.0.53\n")
    world.paths.resolved_conf.write_text("nameserver fe80::1%eth0\n")
    (links,) = world.paths.link_folders
    links.mkdir()
    (links / "7").write_text('SERVERS="fe80::7 10.0.0.7:54#name"\nDOMAINS="~work.example ~."\n')
    world.dialers["home"].dns_servers = ["10.8.0.1"]
    describe = world.resolver.describe
    assert describe("nas", HOME).startswith("[fe80::1%eth0] directly (")
    assert describe("a.work.example", HOME).startswith("[fe80::7%7] directly, then 10.0.0.7:54 ")
    assert describe("a.example", HOME).startswith("10.8.0.1 through home")


async def test_resolv_conf_is_read_again(world):
    world.configure(direct=SYSTEM)
    assert values(await world.ask("a.example")) == ["192.168.1.9"]
    world.paths.resolv_conf.write_text(f"# moved\nnameserver 127.0.0.1:{world.direct.port}\n")
    assert values(await world.ask("b.example")) == ["192.0.2.1"]
    assert values(await world.ask("a.example")) == ["192.0.2.1"]


@pytest.mark.parametrize("listener", ["127.0.0.1", "0.0.0.0", "::"])
async def test_own_listener_is_never_asked(world, listener, caplog):
    world.configure(direct=SYSTEM)
    world.resolver.set_own_endpoints([(listener, world.system.port)], is_ours)
    assert (await world.ask("a.example")).rcode() == SERVFAIL
    assert await refusal(world.resolver.bootstrap("a.example")) is Refusal.NETWORK_UNREACHABLE
    assert "other than Turnout itself" in caplog.text
    assert not world.system.queries


async def test_forwarder_that_points_back_is_found_out(world, monkeypatch, caplog):
    monkeypatch.setattr(upstreams, "LOOP_SUSPECTED_SECONDS", 0.05)
    listener = await serve_dns(world.resolver, "127.0.0.1", 0, lambda _: True)
    ours, forwarded = ("127.0.0.1", listener.port), []

    def forward(data, peer):
        if peer != ours:
            forwarded.append(data)
            world.direct.send(data, ours)

    world.direct.datagram_received = forward
    for name in ("a.example", "b.example"):
        assert (await world.ask(name)).rcode() == SERVFAIL
    assert len(forwarded) == 2  # the first query and the probe
    assert "back to Turnout" in caplog.text
    await listener.close()


async def test_addresses_use_hosts_and_search_domains(world):
    world.paths.hosts.write_text("2001:db8::4 Box.example\n192.0.2.4 box.example # mine\n")
    search(world, "corp.example")
    addresses = world.resolver.addresses
    assert await addresses("box.example", HOME) == ["192.0.2.4", "2001:db8::4"]
    assert await addresses("localhost", HOME) == ["127.0.0.1", "::1"]
    assert await addresses("wiki", DIRECT) == ["192.168.1.9"]
    assert set(world.system.names) == {"wiki.corp.example"}
    assert not world.observed


async def test_addresses_do_not_wait_for_a_lost_aaaa(world):
    world.direct.delays["AAAA"] = 3600
    lookup = world.resolver.addresses("a.example", DIRECT)
    assert await asyncio.wait_for(lookup, upstreams.TIMEOUT_SECONDS - 1) == ["192.0.2.1"]


@pytest.mark.parametrize("later", ["A", "AAAA"])
async def test_addresses_follow_a_chain_that_the_server_left(world, later):
    world.direct.delays[later] = 0.02
    world.direct.answers["a.example", "A"] = ["a.example. 60 CNAME b.example."]
    assert await world.resolver.addresses("a.example", DIRECT) == ["192.0.2.1"]


@pytest.mark.parametrize(
    ("rcode", "expected"), [(NXDOMAIN, Refusal.NO_SUCH_NAME), (SERVFAIL, Refusal.HOST_UNREACHABLE)]
)
async def test_only_a_negative_answer_means_no_such_name(world, rcode, expected):
    world.direct.rcode = rcode
    assert await refusal(world.resolver.addresses("a.example", DIRECT)) is expected


async def test_bootstrap_is_direct_whatever_the_rules(world):
    world.rules["node.example"], world.dialers["home"].up = "home", False
    assert await world.resolver.bootstrap("node.example") == ["192.0.2.1"]
    world.direct.address = "192.0.2.77"
    assert await world.resolver.bootstrap("node.example") == ["192.0.2.1"]
    assert await world.resolver.bootstrap("node.example", fresh=True) == ["192.0.2.77"]


def test_describing_does_not_import_dnspython():
    script = (
        "import sys; from turnout.dns.resolver import *;"
        "NameResolver(None, None, DnsSettings()).describe('a.example', NameRoute('direct', True));"
        "sys.exit('dns' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
