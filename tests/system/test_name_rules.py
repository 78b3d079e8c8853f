"""A rule on a name follows the name, wherever its records lead."""

import time

import pytest

from tests.lab.clients import INGRESSES, REFUSED


@pytest.mark.parametrize("ingress", INGRESSES)
def test_a_suffix_covers_new_names_and_new_addresses_on_the_first_connection(turnout, lab, ingress):
    client = turnout.serve(ingress, "bank.example", nodes=["socks"])
    login = lab.site("login.eu.bank.example", ttl=1)
    lookalike = lab.site("notbank.example")
    assert client.route(login.name) == "direct"
    assert client.route(lookalike.name) == "socks"
    moved = lab.site(login.name)
    time.sleep(1.1)
    assert client.route(login.name) == "direct"
    assert lab.wire.to(*moved.addresses) and not lab.wire.to(*lookalike.addresses)


def test_a_rule_follows_a_chain_of_aliases(turnout, lab):
    edge = lab.site("edge.cdn.example")
    lab.dns.alias("www.bank.example", "bank.balancer.example")
    lab.dns.alias("bank.balancer.example", edge.name)
    client = turnout.serve("gateway", "bank.example", nodes=["socks"])
    assert client.resolve("www.bank.example") == [edge.v4]
    assert client.route(edge.v4) == "direct"
    assert client.datagrams().route(edge.v4) == "direct"

    # Some clients send their next query for the end of the chain.
    assert client.resolve(edge.name, "AAAA") == [edge.v6]
    assert lab.dns.routes(edge.name) <= {"direct"}
    assert [client.route(address) for address in edge.addresses] == ["direct", "direct"]


@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_two_aliases_of_one_target_take_their_own_routes(turnout, lab, ingress):
    edge = lab.site("edge.cdn.example")
    routes = {"www.bank.example": "direct", "www.news.example": "socks"}
    for name in routes:
        lab.dns.alias(name, edge.name)
    client = turnout.serve(ingress, "bank.example", nodes=["socks"])
    for name in (*routes, *routes):
        assert client.https(name).route == routes[name]


def test_a_record_outside_the_chain_teaches_nothing(turnout, lab):
    bank, stray = lab.site("www.bank.example"), lab.site("stray.bank.example")
    lab.dns.add_to_every_answer(stray.name, "A")
    client = turnout.serve("gateway", "bank.example", nodes=["socks"])
    assert bank.v4 in client.resolve(bank.name)
    assert [client.route(bank.v4), client.route(stray.v4)] == ["direct", "socks"]


def test_a_name_that_its_own_node_cannot_resolve_is_not_given_to_another(turnout, lab):
    site, other = lab.site("wiki.corp.example"), lab.site()
    rules = f"{other.v4} -> xray", "corp.example -> socks"
    client = turnout.serve("socks", *rules, nodes=["xray", "socks"])
    lab.socks.kill()
    assert client.route(site.name) == REFUSED
    assert not lab.dns.routes(site.name)


def test_a_direct_name_that_cannot_be_resolved_is_not_given_to_a_node(turnout, lab):
    site, other = lab.site("www.bank.example"), lab.site()
    rules = f"{other.v4} -> socks", "bank.example -> direct"
    client = turnout.serve("socks", *rules, nodes=["socks"], dns={"direct": ["127.0.0.1:9"]})
    assert client.route(site.name) == REFUSED
    assert not lab.dns.routes(site.name)
