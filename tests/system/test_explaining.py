"""Rules mean what the commands say they mean."""

import pytest

from tests.lab.clients import REFUSED
from tests.lab.plan import DIRECT_RESOLVER, TUNNEL_RESOLVER


@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_explain_agrees_with_real_traffic(turnout, lab, ingress):
    names = "ads.bank", "pinned.bank", "www.bank", "wiki.work", "www.news"
    ads, pinned, bank, work, news = sites = [lab.site(f"{name}.example") for name in names]
    rules = [
        "ads.bank.example -> block",
        f"{pinned.v4} -> tunnel",
        "bank.example udp -> block",
        "bank.example",
        "work.example -> socks",
    ]
    lab.dns.set(pinned.name, "AAAA")
    client = turnout.serve(ingress, *rules, nodes=["xray", "socks"])
    explained = dict(zip(sites, turnout.explain(*(site.name for site in sites)), strict=True))
    assert [entry["rule"] for entry in explained.values()] == [1, 2, 4, 5, None]
    for site, entry in explained.items():
        promised = {"block": REFUSED, "direct": "direct", "tunnel": entry["node"]}[entry["action"]]
        assert client.route(site.name) == promised
    assert explained[ads]["action"] == "block"
    assert DIRECT_RESOLVER in explained[bank]["resolver"]
    assert TUNNEL_RESOLVER in explained[news]["resolver"]
    assert "socks" in explained[work]["upstream"]


def test_a_shadowed_rule_draws_a_warning(turnout):
    turnout.configure("bank.example", "ads.bank.example -> block", mode="inclusive", nodes=[])
    result = turnout.attempt("check")
    assert result.returncode == 0 and "ads.bank.example" in result.stdout + result.stderr
    turnout.start()
    assert any("ads.bank.example" in warning for warning in turnout.status()["warnings"])
