"""Corners of the DNS RFCs."""

import dns.flags
import dns.message
import dns.opcode
import dns.rdata
import dns.rrset
import pytest
from dns.rcode import FORMERR, NOERROR, NOTIMP, NXDOMAIN, REFUSED, SERVFAIL

from tests.dns.mocks import SOA, record, server_tls, values
from turnout.config.settings import parse_server
from turnout.core.protocols import NameRoute, Refusal, Refused
from turnout.dns import wire as messages


async def test_special_names_are_asked_of_nobody(world):
    assert values(await world.ask("LocalHost")) == ["127.0.0.1"]
    assert values(await world.ask("app.localhost", "AAAA", use_edns=0)) == ["::1"]
    for name, kind, rcode in (
        ("localhost", "MX", NOERROR),
        ("_dns.resolver.arpa", "SVCB", NOERROR),
        ("a.invalid", "A", NXDOMAIN),
        ("a.onion", "A", NXDOMAIN),
    ):
        reply = await world.ask(name, kind)
        assert (reply.rcode(), reply.answer) == (rcode, [])
    assert not any(upstream.queries for upstream in world.upstreams)
    assert values(await world.ask("a.onion.example")) == values(await world.ask("a.bunion"))


async def test_onion_names_can_be_given_to_a_node_or_a_server(world):
    world.rules["a.onion"] = "home"
    assert values(await world.ask("a.onion")) == ["192.0.2.2"]
    world.configure(names={"onion": (world.system.server(),)})
    assert values(await world.ask("b.onion")) == ["192.168.1.9"]


async def test_errors_carry_edns_when_the_query_does(world):
    query = dns.message.make_query("a.example", "A", use_edns=0)
    named_opt = query.to_wire()[:-11] + b"\xc0\x0c" + query.to_wire()[-10:]
    wires = [(named_opt, FORMERR)]
    for questions in (query.question * 2, []):
        query.question = questions
        wires.append((query.to_wire(), FORMERR))
    query.set_opcode(dns.opcode.STATUS)
    for wire, rcode in (*wires, (query.to_wire(), NOTIMP)):
        packed = await world.send(wire)
        reply = dns.message.from_wire(packed)
        assert (reply.rcode(), reply.edns) == (rcode, 0)
        assert len(packed) <= len(wire)
    assert (await world.ask("a.example", "TKEY")).rcode() == REFUSED


async def test_a_truncated_reply_over_tcp_is_no_answer(world):
    world.direct.flags = dns.flags.TC
    assert (await world.ask("a.example")).rcode() == SERVFAIL
    assert world.direct.protocols and not world.observed


async def test_another_zones_soa_does_not_end_a_chain(world):
    world.direct.answers["a.example", "A"] = ["a.example. 60 CNAME b.test."]
    world.direct.authority = [SOA]
    assert not (await world.ask("a.example")).authority
    assert await world.resolver.bootstrap("a.example") == ["192.0.2.1"]


async def test_a_synthesised_cname_comes_with_its_dname(world):
    records = ["old.example. 60 DNAME new.example.", "a.old.example. 60 CNAME a.new.example."]
    world.direct.answers["a.old.example", "CNAME"] = records
    assert values(await world.ask("a.old.example", "CNAME")) == ["new.example.", "a.new.example."]


async def test_unknown_types_pass_and_a_negative_ttl_is_zero(world):
    world.direct.answers["a.example", "TYPE65280"] = [r"a.example. 2147483648 TYPE65280 \# 2 c00c"]
    reply = await world.ask("a.example", "TYPE65280")
    assert (values(reply), reply.answer[0].ttl) == ([r"\# 2 c00c"], 0)


async def test_a_service_target_is_an_alias(world):
    services = ["0 Pool.example.", "1 . alpn=h2", "2 a.example. alpn=h3"]
    world.direct.answers["a.example", "HTTPS"] = [f"a.example. 60 HTTPS {s}" for s in services]
    await world.ask("a.example", "HTTPS")
    assert [answer.aliases for answer in world.observed] == [("pool.example",)]


@pytest.mark.parametrize("alpn", ["h2", "http/1.1"])
async def test_time_in_an_http_cache_comes_off_the_ttl(world, tmp_path, monkeypatch, alpn):
    upstream = await world.upstream("192.0.2.7", server_tls(tmp_path, alpn))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    world.configure(direct=(upstream.server("https"),))
    for upstream.age, ttl in ((45, 15), (100, 0)):
        assert (await world.ask(f"n{ttl}.example")).answer[0].ttl == ttl


@pytest.mark.parametrize("name", ["a.onion", "a.invalid"])
async def test_special_names_of_proxy_clients_and_nodes_are_asked_of_nobody(world, name):
    unclaimed = NameRoute("direct", claimed=False)
    for lookup in (world.resolver.addresses(name, unclaimed), world.resolver.bootstrap(name)):
        with pytest.raises(Refused) as caught:
            await lookup
        assert caught.value.refusal is Refusal.NO_SUCH_NAME
    assert not any(upstream.queries for upstream in world.upstreams)
    assert world.resolver.describe(name, unclaimed).startswith("none: ")
    assert await world.resolver.addresses(name, NameRoute("home", claimed=True)) == ["192.0.2.2"]


@pytest.mark.parametrize(
    ("options", "rcode"),
    [("fde90001ff fdea0000", NOERROR), ("fde90002ff", FORMERR), ("fde900", FORMERR)],
)
async def test_edns_options_must_fill_their_record(world, options, rcode):
    data = bytes.fromhex(options)
    start = dns.message.make_query("a.example", "A", use_edns=0).to_wire()[:-2]
    reply = dns.message.from_wire(await world.send(start + len(data).to_bytes(2) + data))
    assert (reply.rcode(), reply.edns) == (rcode, 0)


async def test_a_query_for_signatures_is_not_repeated_without_edns(world):
    world.direct.old = True
    world.configure(direct=(world.direct.server(), world.tunnel.server()))
    assert values(await world.ask("a.example", want_dnssec=True)) == ["192.0.2.2"]
    assert [query.edns for query in world.direct.queries] == [0]


def add_raw_record(upstream, section, kind, data):
    """Makes it add a record that a strict parser would not take."""
    plain = upstream.reply

    def reply(wire):
        message = plain(wire)
        raw = dns.rdata.GenericRdata("IN", kind, data)
        getattr(message, section).append(dns.rrset.from_rdata(message.question[0].name, 60, raw))
        return message

    upstream.reply = reply


async def test_parameters_of_an_alias_are_ignored(world):
    world.direct.flags = dns.flags.AD
    add_raw_record(world.direct, "answer", "HTTPS", b"\0\0\4pool\7example\0" + b"\0\3\0\2\1\1")
    reply = await world.ask("a.example", "HTTPS", want_dnssec=True)
    assert values(reply) == ["0 pool.example."] and not reply.flags & dns.flags.AD
    assert [answer.aliases for answer in world.observed] == [("pool.example",)]


async def test_unknown_service_keys_are_conveyed(world):
    world.direct.answers["a.example", "HTTPS"] = ['a.example. 60 HTTPS 1 . key65000="x"']
    assert values(await world.ask("a.example", "HTTPS")) == ['1 . key65000="x"']


async def test_a_bad_additional_record_does_not_spoil_the_answer(world):
    add_raw_record(world.direct, "additional", "AAAA", b"short")
    assert values(await world.ask("a.example")) == ["192.0.2.1"]


def test_age_comes_off_a_negative_answers_lifetime():
    reply = dns.message.make_response(dns.message.make_query("a.example", "A"))
    reply.authority = [record(SOA)]
    assert dns.message.from_wire(messages.aged(reply.to_wire(), 20)).authority[0].ttl == 10


def test_a_doh_server_may_be_given_as_a_template():
    assert parse_server("https://dns.example/q{?dns}").path == "/q"
    assert parse_server("https://dns.example/q?id=1{&dns}").path == "/q?id=1"


@pytest.mark.parametrize("text", ["192.0.2.1:853", "tcp://192.0.2.1:853", "tls://192.0.2.1:53"])
def test_plain_dns_and_tls_keep_off_each_others_port(text):
    with pytest.raises(ValueError, match="plain DNS"):
        parse_server(text)
