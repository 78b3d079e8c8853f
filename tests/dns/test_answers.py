import asyncio
import base64
import random

import dns.edns
import dns.flags
import dns.message
import dns.opcode
import pytest
from dns.rcode import BADVERS, FORMERR, NOERROR, NOTIMP, NXDOMAIN, REFUSED, SERVFAIL

from tests.dns.mocks import SOA, values
from turnout.core.protocols import Answer, NameRoute
from turnout.dns import cache

ECH_BODY = b"\x01\x00\x20\x00\x02ab\x00\x04\x00\x01\x00\x01\x00\x0dCover.example\x00\x00"
ECH_CONFIG = b"\xfe\x0d" + len(ECH_BODY).to_bytes(2) + ECH_BODY
ECH = base64.b64encode(len(ECH_CONFIG).to_bytes(2) + ECH_CONFIG).decode()
SERVICE = f"1 . mandatory=ipv6hint ipv4hint=192.0.2.8 ech={ECH} ipv6hint=2001:db8::8"


@pytest.fixture
def clock(monkeypatch):
    seconds = [0]
    monkeypatch.setattr(cache, "now", lambda: seconds[0])
    return seconds


async def test_ttl_counts_down_and_ends(world, clock):
    await world.ask("a.example")
    clock[0] = 25
    assert (await world.ask("a.example")).answer[0].ttl == 35
    assert [answer.ttl for answer in world.observed] == [60, 35]
    world.direct.address, clock[0] = "192.0.2.99", 60
    assert values(await world.ask("a.example")) == ["192.0.2.99"]


async def test_a_name_in_use_is_renewed_once_and_by_its_present_route(world, clock):
    world.default = "home"
    for name in ("used.example", "moved.example", "failing.example", "idle.example"):
        await world.ask(name)
    clock[0] = 53
    await world.ask("idle.example")
    world.tunnel.address, world.rules["moved.example"], clock[0] = "192.0.2.99", "direct", 55
    assert values(await world.ask("moved.example")) == ["192.0.2.1"]
    assert values(await world.ask("used.example")) == ["192.0.2.2"]
    await asyncio.wait(world.resolver._lookups._refreshing)
    world.tunnel.rcode = SERVFAIL
    await world.ask("failing.example")
    await asyncio.wait(world.resolver._lookups._refreshing)
    assert values(await world.ask("failing.example")) == ["192.0.2.2"]
    assert not world.resolver._lookups._refreshing
    clock[0] = 70
    assert values(await world.ask("used.example")) == ["192.0.2.99"]
    assert world.tunnel.names[4:] == ["used.example", "failing.example"]
    assert world.direct.names == ["moved.example"]


async def test_both_families_are_asked_at_once_if_address_rules_may_need_them(world):
    async def route_name(*_):
        return NameRoute("home", False, goes_direct=lambda _: False)

    world.route_name, world.tunnel.silent = route_name, True
    asking = asyncio.create_task(world.ask("a.example"))
    while len(kinds := {each.question[0].rdtype.name for each in world.tunnel.queries}) < 2:
        assert not asking.done()
        await asyncio.sleep(0.01)
    asking.cancel()
    assert kinds == {"A", "AAAA"} and not world.direct.queries


@pytest.mark.parametrize(("authority", "asked"), [([SOA], 2), ([], 3)])
async def test_negative_answers_last_as_the_soa_says(world, clock, authority, asked):
    world.direct.rcode, world.direct.authority = NXDOMAIN, authority
    for clock[0] in (0, 29, 30):
        assert (await world.ask("a.example")).rcode() == NXDOMAIN
    assert len(world.direct.queries) == asked


async def test_big_answer_is_truncated_for_udp_and_whole_over_tcp(world):
    world.direct.answers["a.example", "A"] = [f"a.example. 60 A 192.0.2.{n}" for n in range(128)]
    assert (await world.ask("a.example")).flags & dns.flags.TC
    assert (await world.ask("a.example", use_edns=0, payload=1232)).flags & dns.flags.TC
    assert len(values(await world.ask("a.example", use_edns=0, payload=4096))) == 128
    assert len(values(await world.ask("a.example", transport="tcp"))) == 128


async def test_concurrent_askers_share_a_query_and_keep_their_case(world):
    names = ["a.example", "A.eXample", "a.EXAMPLE"] * 10
    replies = await asyncio.gather(*map(world.ask, names))
    assert [reply.answer[0].name.to_text(True) for reply in replies] == names
    assert world.direct.names == ["a.example"]


async def test_only_do_and_cd_reach_the_upstream(world):
    options = [dns.edns.ECSOption("192.0.2.0", 24), dns.edns.GenericOption(10, b"cookie12")]
    assert (await world.ask("a.example", use_edns=0, options=options)).edns == 0
    assert (await world.ask("a.example")).edns == -1
    assert (await world.ask("a.example", want_dnssec=True)).ednsflags & dns.flags.DO
    await world.ask("a.example", flags=dns.flags.CD)
    seen = [(q.options, q.ednsflags, q.flags & dns.flags.CD) for q in world.direct.queries]
    assert seen == [((), 0, 0), ((), dns.flags.DO, 0), ((), 0, dns.flags.CD)]


async def test_signatures_are_kept_for_those_who_ask(world):
    signature = "a.example. 60 RRSIG A 13 2 60 20300101000000 20200101000000 1 example. AAAA"
    world.direct.answers["a.example", "A"] = ["a.example. 60 A 192.0.2.1", signature]
    assert len((await world.ask("a.example", want_dnssec=True)).answer) == 2
    assert len((await world.ask("a.example")).answer) == 1


async def test_queries_that_cannot_be_served(world):
    assert (await world.ask("a.example", use_edns=1)).rcode() == BADVERS
    assert (await world.ask("a.example", "AXFR")).rcode() == REFUSED
    assert (await world.ask("version.bind", "TXT", rdclass="CH")).rcode() == REFUSED
    query = dns.message.make_query("a.example", "A")
    assert dns.message.from_wire(await world.send(query.to_wire()[:-3])).rcode() == FORMERR
    assert await world.send(dns.message.make_response(query).to_wire()) is None
    assert await world.send(b"short") is None
    query.set_opcode(dns.opcode.STATUS)
    assert dns.message.from_wire(await world.send(query.to_wire())).rcode() == NOTIMP
    assert not world.direct.queries


async def test_damaged_queries_get_a_sound_reply_or_none(world):
    world.default, chance = "block", random.Random(1)
    sound = dns.message.make_query("a.example", "A", use_edns=0).to_wire()
    for _ in range(2000):
        wire = bytearray(sound[: chance.randint(12, 60)])
        wire[chance.randrange(3, len(wire))] = chance.randrange(256)
        reply = dns.message.from_wire(await world.send(bytes(wire)))
        assert reply.rcode() in (NXDOMAIN, FORMERR, REFUSED, BADVERS)


async def test_only_the_chain_is_served_and_observed(world):
    world.direct.answers["a.example", "A"] = [
        "c.example. 60 A 192.0.2.3",
        "a.example. 30 CNAME B.example.",
        "bank.example. 60 A 192.0.2.66",
        "b.example. 60 CNAME c.example.",
    ]
    assert values(await world.ask("a.example"))[2:] == ["192.0.2.3"]
    assert world.observed == [Answer("a.example", ("b.example", "c.example"), ("192.0.2.3",), 30)]


async def test_endless_chain_fails(world):
    world.direct.answers["a.example", "A"] = ["a.example. 30 CNAME a.example."]
    assert (await world.ask("a.example")).rcode() == SERVFAIL


@pytest.mark.parametrize("kind", ["A", "AAAA", "HTTPS", "ANY", "MX"])
async def test_blocked_name_is_never_asked(world, kind):
    world.rules["a.example"] = "block"
    assert (await world.ask("a.example", kind)).rcode() == NXDOMAIN
    assert not any(upstream.queries for upstream in world.upstreams)


async def test_hints_and_cover_names_are_observed(world):
    world.direct.answers["a.example", "HTTPS"] = [f"a.example. 60 HTTPS {SERVICE}"]
    assert "ech=" in values(await world.ask("a.example", "HTTPS"))[0]
    addresses = ("192.0.2.8", "2001:db8::8")
    assert world.observed == [Answer("a.example", (), addresses, 60, ("cover.example",))]
    world.configure(strip_ech=True)
    assert "ech=" not in values(await world.ask("a.example", "HTTPS"))[0]


async def test_route_without_ipv6_gives_no_ipv6_address(world):
    world.default, world.dialers["home"].ipv6 = "home", False
    world.tunnel.answers["a.example", "HTTPS"] = [f"a.example. 60 HTTPS {SERVICE}"]
    world.tunnel.answers["a.example", "ANY"] = ["a.example. 60 AAAA 2001:db8::8"]
    for kind in ("AAAA", "ANY"):
        reply = await world.ask("a.example", kind)
        assert (reply.rcode(), reply.answer) == (NOERROR, [])
    assert "ipv6hint" not in values(await world.ask("a.example", "HTTPS"))[0]
    assert world.observed[-1].addresses == ("192.0.2.8",)


async def test_canary(world):
    assert (await world.ask("use-application-dns.net")).rcode() == NXDOMAIN
    world.configure(canary=False)
    assert values(await world.ask("use-application-dns.net")) == ["192.0.2.1"]


async def test_answer_is_withheld_when_the_observer_fails(world, caplog):
    async def observe(answer):
        raise OSError("table is full")

    world.observe = observe
    for _ in range(3):
        assert (await world.ask("a.example")).rcode() == SERVFAIL
    assert caplog.text.count("table is full") == 1


async def test_cache_drops_the_least_recently_used(world, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    for label in "abacab":
        await world.ask(f"{label}.example")
    assert [name[0] for name in world.direct.names] == list("abcb")
