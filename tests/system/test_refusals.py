"""What a node cannot carry is refused and logged. It never goes direct."""

import dns.rcode
import pytest

from tests.lab.clients import INGRESSES, REFUSED
from tests.waiting import eventually


def assert_logged(turnout, *addresses):
    eventually(
        lambda: all(map(turnout("log", "--json").__contains__, addresses)), "the log names them"
    )


@pytest.mark.parametrize("ingress", INGRESSES)
def test_a_dead_node_refuses_its_flows(turnout, lab, ingress):
    bank, news = lab.site(), lab.site("news.example")
    sites = {kind: lab.site() for kind in ("socks", "http", "xray")}
    rules = [f"{address} -> {kind}" for kind, site in sites.items() for address in site.addresses]
    client = turnout.serve(ingress, bank.v4, *rules, nodes=list(sites))
    for kind, site in sites.items():
        assert client.route(site.v4) == kind
        getattr(lab, kind).kill()
        assert [client.route(address) for address in site.addresses] == [REFUSED, REFUSED]
    assert client.query(news.name).rcode() == dns.rcode.SERVFAIL
    assert client.route(news.name) == REFUSED
    addresses = [address for site in sites.values() for address in site.addresses]
    if ingress != "connect":
        datagrams = client.datagrams()
        for address in addresses:
            datagrams.send(address)
        assert datagrams.route(bank.v4) == "direct"
    assert client.route(bank.v4) == "direct"
    assert_logged(turnout, *(site.v6 for site in sites.values()))
    assert not lab.wire.to(*addresses, *news.addresses) and not lab.wire.shows(news.name)


@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_a_node_without_udp_refuses_datagrams(turnout, lab, ingress):
    bank, news = lab.site(), lab.site()
    client = turnout.serve(ingress, bank.v4, nodes=["http"])
    datagrams = client.datagrams()
    for address in news.addresses:
        datagrams.send(address)
    assert datagrams.route(bank.v4) == "direct"
    assert_logged(turnout, *news.addresses)
    assert turnout.status()["flows"]["refused"] >= 2
    assert client.route(news.v4) == "http"
    assert not lab.wire.to(*news.addresses)


@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_with_no_node_the_tunnel_refuses_everything(turnout, lab, ingress):
    bank, news = lab.site(), lab.site("news.example")
    client = turnout.serve(ingress, bank.v4, nodes=[])
    datagrams = client.datagrams()
    for address in news.addresses:
        datagrams.send(address)
    assert [client.route(host) for host in news] == [REFUSED] * 3
    assert datagrams.route(bank.v4) == "direct"
    assert_logged(turnout, *news.addresses)
    assert not lab.wire.to(*news.addresses) and not lab.wire.shows(news.name)


def test_ipv6_is_refused_when_the_node_has_none(turnout, lab):
    site = lab.site()
    lab.vpn.ip("route add unreachable " + site.v6)
    client = turnout.serve("gateway", nodes=["socks"])
    assert [client.route(address) for address in site.addresses] == ["socks", REFUSED]
    assert_logged(turnout, site.v6)
    assert not lab.wire.to(*site.addresses)
