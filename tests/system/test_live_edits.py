"""A change applies to the running daemon, whole or not at all."""

import pytest

from tests.lab.clients import REFUSED, route_of


@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_an_edit_ends_the_flows_whose_verdict_changed_and_no_others(turnout, lab, ingress):
    bank, news, shop, ads = sites = [lab.site() for _ in range(4)]
    client = turnout.serve(ingress, bank.v4, shop.v4)
    connections = [client.connect(site.v4) for site in sites]
    datagrams = client.datagrams()
    assert list(map(route_of, connections)) == ["direct", "xray", "direct", "xray"]
    assert datagrams.route(shop.v4) == "direct"

    turnout("st", "add", ads.v4, "--via", "block")
    turnout("st", "remove", shop.v4)
    assert list(map(route_of, connections)) == ["direct", "xray", REFUSED, REFUSED]
    lab.wire.forget()
    assert [client.route(site.v4) for site in (news, shop, ads)] == ["xray", "xray", REFUSED]
    assert datagrams.route(shop.v4) == "xray"
    assert not lab.wire.to(shop.v4, ads.v4)


def test_nodes_are_added_and_chosen_live_and_comments_are_kept(turnout, lab):
    news, pinned = lab.site(), lab.site()
    client = turnout.serve("socks", f"{pinned.v4} -> xray")
    turnout.config.write_text("# my own words\n" + turnout.config.read_text())
    turnout.config.chmod(0o644)
    turnout("reload")
    following, staying = client.connect(news.v4), client.connect(pinned.v4)
    assert route_of(following) == route_of(staying) == "xray"

    turnout("node", "add", "twin", "-", stdin=lab.xray.link)
    turnout("node", "add", "spare", "-", stdin=lab.socks.link)
    assert route_of(following) == route_of(staying) == "xray"
    turnout("node", "use", "spare")
    assert (route_of(following), route_of(staying)) == (REFUSED, "xray")
    assert client.route(news.v4) == "socks"
    assert "# my own words" in turnout.config.read_text()
    assert turnout.config.stat().st_mode & 0o777 == 0o600


def test_a_bad_config_is_refused_whole_with_its_line(turnout, lab):
    bank = lab.site("bank.example")
    client = turnout.serve("socks", "bank.example", "shop.example", nodes=["socks"])
    connection = client.connect(bank.name)
    # Each broken file also holds a valid change, which must not apply either.
    changed = turnout.config.read_text().replace("bank.example", "bank.example -> block")
    mistakes = {"shop.example": "shop.example -> nowhere", "mode:": "mood:", "exclusive": "both"}
    for good, bad in mistakes.items():
        turnout.config.write_text(changed.replace(good, bad))
        line = changed[: changed.index(good)].count("\n") + 1
        result = turnout.attempt("reload")
        assert result.returncode == 2 and f"config.yaml:{line}:" in result.stderr
        assert route_of(connection) == client.route(bank.name) == "direct"


@pytest.mark.parametrize("state", ["gone", "empty"])
def test_a_lost_file_is_not_taken_for_the_starter(turnout, lab, state):
    site = lab.site()
    client = turnout.serve("socks")
    if state == "gone":
        turnout.config.unlink()
    else:
        turnout.config.write_text("\n")
    for command in (["reload"], ["st", "add", "bank.example"]):
        refused = turnout.attempt(*command)
        assert refused.returncode == 2 and f"the file is {state}" in refused.stderr
    assert client.route(site.v4) == "xray"
