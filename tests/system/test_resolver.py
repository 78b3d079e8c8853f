"""The DNS server is correct, asks through the right route, and never depends on itself."""

import time

import dns.flags
import dns.rcode
import pytest

from tests.lab.clients import REFUSED, addresses_in, read_seen
from tests.lab.machine import need
from tests.lab.plan import DIRECT_RESOLVER, ROUTER, ROUTER_LINK_LOCAL, TUNNEL_RESOLVER
from tests.list_server import list_server
from tests.waiting import eventually

both_listeners = pytest.mark.parametrize("ingress", ["socks", "gateway"])
SYSTEM_RESOLVERS = {ROUTER.v4, ROUTER_LINK_LOCAL}


@both_listeners
def test_a_name_is_asked_through_the_route_that_its_traffic_takes(turnout, lab, ingress):
    bank, news, work, ads = (lab.site(f"www.{n}.example") for n in ("bank", "news", "work", "ads"))
    rules = "bank.example", "work.example -> socks", "ads.example -> block"
    client = turnout.serve(ingress, *rules, nodes=["xray", "socks"])
    for site, route in ((bank, "direct"), (news, "xray"), (work, "socks")):
        assert client.resolve(site.name) == [site.v4]
        assert addresses_in(client.query(site.name, "AAAA", tcp=True)) == [site.v6]
        assert client.route(site.name) == route
        assert lab.dns.routes(site.name) == {route}
    assert lab.dns.resolvers(bank.name) == {DIRECT_RESOLVER}
    assert lab.dns.resolvers(news.name) == {TUNNEL_RESOLVER}
    assert not lab.wire.shows(news.name)
    assert {packet.destination for packet in lab.wire.packets() if packet.port == 53} == {
        DIRECT_RESOLVER
    }

    lab.dns.set(ads.name, "HTTPS", f"1 . ipv4hint={ads.v4}")
    for kind in ("A", "AAAA", "HTTPS", "ANY"):
        assert not client.query(ads.name, kind).answer
    assert not lab.dns.routes(ads.name)


def test_an_answer_cached_for_one_route_is_not_served_for_another(turnout, lab):
    name, near = "cdn.example", {route: lab.site().v4 for route in ("xray", "socks", "direct")}
    for route, address in near.items():
        lab.dns.set(name, "A", address, ttl=3600, route=route)
    client = turnout.serve("socks", nodes=["xray", "socks"])
    assert client.resolve(name) == [near["xray"]]
    turnout("node", "use", "socks")
    assert client.resolve(name) == [near["socks"]]
    turnout("st", "add", name)
    assert client.resolve(name) == [near["direct"]]


@both_listeners
def test_big_answers_are_truncated_over_udp_and_whole_over_tcp(turnout, lab, ingress):
    addresses = {f"198.51.100.{n}" for n in range(1, 129)}
    client = turnout.serve(ingress, "direct.example")
    for name in ("big.direct.example", "big.tunnel.example"):
        lab.dns.set(name, "A", *addresses)
        for payload in (None, 1232):
            reply = client.query(name, payload=payload)
            assert reply.flags & dns.flags.TC and len(reply.wire) <= (payload or 512)
        whole = client.query(name, tcp=True)
        assert not whole.flags & dns.flags.TC and set(addresses_in(whole)) == addresses


def test_cached_answers_count_down_and_end_with_their_ttl(turnout, lab):
    steady, moving = lab.site("steady.example", ttl=300), lab.site("moving.example", ttl=2)
    client = turnout.serve("socks", nodes=["socks"])
    first_ttl = client.query(steady.name).answer[0].ttl
    assert client.resolve(moving.name) == [moving.v4]
    assert client.query("missing.example").rcode() == dns.rcode.NXDOMAIN

    def questions():  # without the node's health checks
        return [each for each in lab.dns.questions if each.name.endswith(".example")]

    moved, asked = lab.site(moving.name), questions()
    time.sleep(2.1)
    assert 0 < client.query(steady.name).answer[0].ttl < first_ttl <= 300
    assert client.query("missing.example").rcode() == dns.rcode.NXDOMAIN
    assert questions() == asked
    assert client.resolve(moving.name) == [moved.v4]


@both_listeners
def test_local_names_stay_with_the_systems_resolver(turnout, lab, ingress):
    lab.host.set_resolvers(ROUTER.v4, search="office.example")
    client = turnout.serve(ingress, nodes=["socks"])
    reverse = "2.50.168.192.in-addr.arpa"
    lab.dns.set(reverse, "PTR", "laptop.lan.")
    assert client.query(reverse, "PTR").answer[0][0].to_text() == "laptop.lan."
    assert lab.dns.resolvers(reverse) == {ROUTER.v4}
    for name in ("printer", "tv.local", "nas.lan", "hub.home.arpa", "wiki.office.example"):
        lab.dns.set(name, "A", "192.168.50.9")
        assert client.resolve(name) == ["192.168.50.9"]
        assert (name, lab.dns.resolvers(name)) == (name, {ROUTER.v4})
    assert lab.wire.to(DIRECT_RESOLVER, TUNNEL_RESOLVER) == []


def test_the_gateway_captures_queries_to_any_resolver(turnout, lab):
    bank = lab.site("bank.example")
    client = turnout.serve("gateway", "bank.example", dns={"direct": ["system"]})
    for number, address in enumerate((*ROUTER, DIRECT_RESOLVER)):
        client.resolver = address, 53
        for tcp in (False, True):
            site = lab.site(f"{number}-{int(tcp)}.news.example")
            assert addresses_in(client.query(site.name, tcp=tcp)) == [site.v4]
    site = lab.site("libc.news.example")
    assert site.v4 in lab.host.run("getent", "ahostsv4", site.name)
    assert not lab.wire.shows("news.example")
    assert bank.v4 in lab.host.run("getent", "ahostsv4", bank.name)
    assert lab.dns.resolvers(bank.name) <= SYSTEM_RESOLVERS


@pytest.mark.parametrize("others", [[ROUTER.v4], []], ids=["among others", "alone"])
def test_it_never_asks_itself_when_resolv_conf_names_it(turnout, lab, others):
    site = lab.site("bank.example")
    lab.host.set_resolvers("127.0.0.1", *others)
    settings = {"port": 53, "direct": ["system"]}
    client = turnout.serve("socks", mode="inclusive", nodes=[], dns=settings)
    client.resolver = "127.0.0.1", 53
    reply = client.query(site.name)
    assert reply.rcode() == (dns.rcode.NOERROR if others else dns.rcode.SERVFAIL)
    assert lab.dns.resolvers(site.name) == set(others)
    assert datagrams_received(lab.host) < 10


def datagrams_received(machine):
    counters = machine.run("cat", "/proc/net/snmp", "/proc/net/snmp6").splitlines()
    _, v4 = (line.split()[1] for line in counters if line.startswith("Udp:"))
    (v6,) = (line.split()[1] for line in counters if line.startswith("Udp6InDatagrams"))
    return int(v4) + int(v6)


@both_listeners
def test_a_nodes_name_is_resolved_directly_while_the_tunnel_is_down(turnout, lab, ingress):
    nodes = [("dead", f"socks5://{lab.socks.address}:9")]
    sites = {"xray": lab.site(), "socks": lab.site()}
    for kind in sites:
        node, name = getattr(lab, kind), f"{kind}.provider.example"
        lab.dns.set(name, "A", node.address)
        nodes.append((kind, node.link.replace(node.address, name)))
    rules = [f"{site.v4} -> {kind}" for kind, site in sites.items()]
    client = turnout.serve(ingress, *rules, nodes=nodes)
    assert client.route(lab.site().v4) == REFUSED
    for kind, site in sites.items():
        assert client.route(site.v4) == kind
        assert lab.dns.routes(f"{kind}.provider.example") == {"direct"}


def test_a_forwarder_on_this_machine_serves_as_the_systems_resolver(turnout, lab):
    bank, news = lab.site("www.bank.example"), lab.site("www.news.example")
    lab.host.spawn(
        need("dnsmasq"),
        *("--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--bind-interfaces"),
        *("--listen-address=127.0.0.1", f"--server={ROUTER.v4}", "--host-record=nas.lan,10.1.2.3"),
        log=lab.folder / "dnsmasq.log",
        ready=lambda: ("127.0.0.1", 53) in lab.host.listeners(),
    )
    lab.host.set_resolvers("127.0.0.1")
    client = turnout.serve("gateway", "bank.example", dns={"direct": ["system"]}, kill_switch="on")
    client.resolver = "127.0.0.1", 53
    answers = [client.resolve(name) for name in (bank.name, news.name, "nas.lan")]
    assert answers == [[bank.v4], [news.v4], ["10.1.2.3"]]
    assert (lab.dns.routes(bank.name), lab.dns.routes(news.name)) == ({"direct"}, {"xray"})


@both_listeners
def test_fixed_answers_and_servers_by_list(turnout, lab, ingress):
    fixed, other, listed = lab.site(), lab.site(), lab.site("www.work.example")
    (turnout.config.parent / "work.txt").write_text("work.example\n")
    settings = {
        "hosts": {"*.corp.example": fixed.v4, "other.example": other.v4},
        "names": {"list:work": DIRECT_RESOLVER},
    }
    rules = "corp.example", "work.example"
    lists = {"work": "work.txt"}
    client = turnout.serve(ingress, *rules, mode="inclusive", dns=settings, lists=lists)
    with client.connect("db.corp.example") as connection:
        connection.sendall(b"\n")
        seen = read_seen(connection)
    assert (seen.route, seen.destination) == ("xray", fixed.v4)
    assert client.route("other.example") == "direct"
    assert not lab.dns.routes("db.corp.example") | lab.dns.routes("other.example")

    assert client.resolve(listed.name) == [listed.v4]
    assert lab.dns.resolvers(listed.name) == {DIRECT_RESOLVER}
    assert lab.dns.routes(listed.name) == {"xray"}
    assert "dns.hosts" in turnout.attempt("export", "xray").stderr


@both_listeners
def test_a_name_that_goes_direct_by_address_gets_the_nearby_server(turnout, lab, ingress):
    near, far, abroad = lab.site(), lab.site(), lab.site("abroad.example")
    lab.dns.set("cdn.example", "A", near.v4, route="direct")
    lab.dns.set("cdn.example", "A", far.v4, route="xray")
    client = turnout.serve(ingress, near.v4, far.v4)
    with client.connect("cdn.example") as connection:
        connection.sendall(b"\n")
        seen = read_seen(connection)
    assert (seen.route, seen.destination) == ("direct", near.v4)
    assert client.resolve("cdn.example") == [near.v4]
    assert client.route(abroad.name) == "xray"
    assert lab.dns.routes(abroad.name) == {"xray"}


def test_a_list_that_only_dns_names_uses_is_downloaded_and_followed(turnout, lab):
    site, home = lab.site("www.work.example"), lab.site()
    with lab.internet.entered():
        web = lab.exits.enter_context(list_server(address=home.v4))
    lists = {"work": f"http://{home.v4}:{web.port}/x"}
    client = turnout.serve("socks", lists=lists, dns={"names": {"list:work": DIRECT_RESOLVER}})
    assert client.resolve(site.name) == [site.v4]
    assert lab.dns.resolvers(site.name) == {TUNNEL_RESOLVER}
    assert any("usual servers" in warning for warning in turnout.status()["warnings"])

    web.pages["/x"] = b"work.example\n"
    # An update may join a download that began before the page was there.
    eventually(lambda: turnout.attempt("list", "update").returncode == 0, "the list arrives")
    eventually(
        lambda: client.resolve(site.name) and DIRECT_RESOLVER in lab.dns.resolvers(site.name),
        "the list's server is asked",
    )
    assert lab.dns.routes(site.name) == {"xray"}
