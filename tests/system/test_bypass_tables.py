"""DNS answers feed the kernel's tables, and names that disagree go to the sniffer."""

import base64
import socket
import time

import dns.rcode
import pytest

from tests.hellos import quic_initials
from tests.lab.clients import REFUSED, family_of, read_seen, route_of
from tests.lab.plan import Port
from tests.lab.probe import held
from tests.waiting import eventually
from turnout.gateway.firewall_sync import MAX_ADDITIONS_AT_ONCE
from turnout.router.observed import GRACE
from turnout.storage.learned import LearnedStore

ON = {"nodes": ["socks"], "kill_switch": "on", "gateway": {"offload": True}}


def learn(client, *names):
    for name in names:
        assert client.resolve(name) and client.resolve(name, "AAAA")


def share(lab, site, name):
    lab.dns.set(name, "A", site.v4)
    lab.dns.set(name, "AAAA", site.v6)


def ech_config(cover):
    def vector(data, size=2):
        return len(data).to_bytes(size) + data

    body = b"\x01\x00\x20" + vector(bytes(32)) + vector(b"\x00\x01\x00\x01") + b"\x00"
    body += vector(cover.encode(), 1) + vector(b"")
    return base64.b64encode(vector(b"\xfe\x0d" + vector(body))).decode()


def test_a_thousand_fresh_names_each_pass_at_the_first_try(turnout, lab):
    """With the gateway off nothing stands behind the table, so a miss fails the first packet."""
    client = turnout.serve("gateway", "bank.example", **ON | {"gateway": {"enabled": False}})
    for run in range(1000):
        name, kind = f"host{run}.bank.example", "AAAA" if run % 5 else "A"
        address = f"2001:db8:c::1:{run}" if run % 5 else lab.site().v4
        lab.dns.set(name, kind, address)
        assert client.resolve(name, kind) == [address]
        with lab.host.socket(family_of(address), socket.SOCK_DGRAM) as first:
            first.sendto(b"?", (address, Port.ECHO))
        assert client.route(address) == "direct"
    assert len(held(lab.host)) == turnout.status()["kernel"]["bypass_addresses"] == 1000


def test_entries_outlast_their_answers_and_a_crash_and_leave_with_their_rule(turnout, lab):
    brief, long = lab.site("brief.example", ttl=1), lab.site("long.example", ttl=20_000)
    both, hinted, ad = lab.site("a.brief.example"), lab.site(), lab.site("ads.example")
    share(lab, both, "b.long.example")
    for name, site in (("h.long.example", hinted), (ad.name, ad)):
        lab.dns.set(name, "HTTPS", f"1 . ipv4hint={site.v4} ipv6hint={site.v6}")
    rules = "brief.example", "long.example", "ads.example -> block"
    client = turnout.serve("gateway", *rules, **ON)
    learn(client, brief.name, long.name, "b.long.example")
    assert client.query("h.long.example", "HTTPS").answer
    assert not any(client.query(ad.name, kind).answer for kind in ("A", "AAAA", "HTTPS", "SVCB"))

    def check_timeouts():
        for table in ("turnout", "turnout_guard"):
            left = held(lab.host, table=table)
            assert set(left) == {a for site in (brief, long, both, hinted) for a in site.addresses}
            assert min(left.values()) > GRACE
            assert min(left[address] for address in long.addresses) > 20_000 + GRACE

    check_timeouts()
    turnout.kill()
    turnout.start()
    check_timeouts()
    assert {client.route(a) for a in (*brief.addresses, *hinted.addresses)} == {"direct"}

    # An open flow needs no entry, and a longer answer renews one.
    connection = client.connect(brief.v4)
    assert route_of(connection) == "direct"
    lab.dns.set("c.long.example", "A", brief.v4, ttl=40_000)
    client.resolve("c.long.example")
    assert held(lab.host)[brief.v4] > 40_000 + GRACE
    lab.dns.set("news.example", "A", brief.v4)
    client.resolve("news.example")
    assert brief.v4 not in held(lab.host) and route_of(connection) == "direct"

    doomed = client.connect(long.v4)
    assert route_of(doomed) == "direct"
    kept = client.connect(brief.v6)
    turnout("st", "remove", "long.example")
    assert set(held(lab.host)) == set(held(lab.host, table="turnout")) == {brief.v6}
    lab.wire.forget()
    assert (route_of(doomed), route_of(kept)) == (REFUSED, "direct")
    assert client.route(long.v4) == "socks" and not lab.wire.to(long.v4)


def test_an_edit_of_many_addresses_removes_them_before_it_returns(turnout, lab):
    many = {f"2001:db8:c::2:{number + 1:x}" for number in range(5 * MAX_ADDITIONS_AT_ONCE)}
    shop, store = lab.site("shop.example"), LearnedStore(turnout.state)
    client = turnout.serve("gateway", "bank.example", shop.name, **ON)
    turnout.kill()
    store.rewrite(("address", each, "bank.example", time.time() + GRACE) for each in many)
    store.close()
    turnout.start()
    learn(client, shop.name)

    def check(expected):
        for table in ("turnout", "turnout_guard"):
            assert set(held(lab.host, table=table)) == {*expected, *shop.addresses}

    check(many)
    turnout("st", "remove", "bank.example")
    check(())
    turnout("st", "add", "bank.example")
    turnout("st", "remove", "bank.example")
    check(())
    turnout("st", "add", "bank.example")
    eventually(lambda: turnout.status()["kernel"]["bypass_addresses"] > len(many) + 1, "the refill")
    check(many)


def test_names_that_share_an_address_each_take_their_own_route(turnout, lab):
    client = turnout.serve("gateway", "bank.example", "ads.example -> block", **ON)
    for turn, order in enumerate((("bank", "news"), ("news", "bank"))):
        site, names = lab.site(), {each: f"n{turn}.{each}.example" for each in order}
        for name in names.values():
            share(lab, site, name)
            learn(client, name)
        assert not held(lab.host)
        for address in site.addresses:
            assert client.route(address) == "socks" and not lab.wire.to(address)
            assert client.https(address, names["bank"]).route == "direct"
            assert client.https(address, names["news"]).route == "socks"
        assert set(site.addresses) <= set(turnout.status()["kernel"]["contested"])
    assert "names with different routes share" in turnout("log")


def test_a_browser_with_its_own_resolver_still_meets_the_rules(turnout, lab):
    client = turnout.serve("gateway", "bank.example", **ON)
    for address in lab.site().addresses:
        assert client.https(address, "www.bank.example").route == "direct"
        datagrams = client.datagrams()
        for packet in quic_initials("www.bank.example"):
            datagrams.send(address, packet, Port.TLS)
        assert datagrams.echo().seen.route == "direct"
        assert client.route(address) == "socks"
    assert not held(lab.host) and turnout.status()["flows"]["nameless"] == 2

    canary = lab.site("use-application-dns.net")
    assert client.query(canary.name).rcode() == dns.rcode.NXDOMAIN
    turnout.configure(nodes=["socks"], dns={"canary": False}, gateway={"enabled": True})
    turnout("reload")
    assert client.resolve(canary.name) == [canary.v4]


def test_strict_lets_no_address_stand_in_for_a_name(turnout, lab):
    bank = lab.site("bank.example")
    gateway = {"offload": True, "strict": True}
    client = turnout.serve("gateway", "bank.example", **ON | {"gateway": gateway})
    learn(client, bank.name)
    assert not held(lab.host)
    for address in bank.addresses:
        assert client.https(address, "unseen.example").route == "socks"
        assert read_seen(client.connect(address, Port.BANNER)).route == "socks"
        assert not lab.wire.to(address)
        assert client.https(address, bank.name).route == "direct"


@pytest.mark.parametrize("strict", [False, True], ids=["shared", "strict"])
def test_a_cover_name_yields_to_the_name_from_dns_even_after_a_crash(turnout, lab, strict):
    site, target = lab.site("secret.example"), lab.site("edge.example")
    lab.dns.set(site.name, "HTTPS", f"1 . ech={ech_config('cover.example')}")
    lab.dns.alias("www.secret.example", target.name)
    share(lab, site, "news.example")
    gateway = {"offload": True, "strict": strict}
    client = turnout.serve(
        "gateway", "secret.example", mode="inclusive", **ON | {"gateway": gateway}
    )
    assert "ech=" in client.query(site.name, "HTTPS").answer[0].to_text()
    learn(client, site.name, "www.secret.example", *([] if strict else ["news.example"]))
    for step in (lambda: None, lambda: (turnout.kill(), turnout.start())):
        step()
        assert {client.https(a, "cover.example").route for a in site.addresses} == {"socks"}
    assert not lab.wire.to(*site.addresses)
    assert client.https(site.v4, "news.example").route == "direct"
    # The client kept the CNAME, and now asks for its target alone.
    moved = lab.site(target.name)
    assert read_seen(client.connect(target.name, Port.BANNER)).route == "socks"
    assert not lab.wire.to(moved.v4)


def test_a_name_asked_during_a_pause_is_tunnelled_after_it(turnout, lab):
    site = lab.site("secret.example")
    client = turnout.serve("gateway", "secret.example", mode="inclusive", **ON)
    turnout("pause", "5m")
    assert client.route(site.name) == "direct" and not held(lab.host)
    turnout("resume")
    assert client.route(site.v4) == "socks"
