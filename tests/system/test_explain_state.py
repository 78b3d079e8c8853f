"""`explain` and `status` tell of what holds now, and the traffic bears them out."""

import json

from tests.lab.clients import Client


def test_explain_knows_shared_addresses_unknown_apps_and_the_gateway(turnout, lab):
    bank = lab.site("bank.example")
    lab.dns.set("news.example", "A", bank.v4)
    rules = "app:ghost -> block", "bank.example -> direct"
    client = turnout.serve("gateway", *rules, nodes=["socks"], kill_switch="off")

    def explain(*argv):
        return json.loads(turnout("explain", "--json", *argv))

    assert turnout.status()["state"]["kind"] != "node_down"
    assert client.resolve("bank.example") == client.resolve("news.example")
    assert client.https("bank.example").route == "direct"
    named = explain("bank.example", "--app", "no-such-program")
    assert named["action"] == "direct"
    assert "shared with news.example" in str(named["notes"])
    assert "knows no app called" in str(named["notes"])
    assert client.route("bank.example") == "socks"  # this one shows no name
    assert explain("bank.example", "--protocol", "ssh")["action"] == "tunnel"
    assert turnout.status()["state"]["kind"] == "protected"

    turnout("gateway", "off")
    assert Client(lab.host).route(bank.v4) == "direct"
    assert "does not use the proxy goes direct" in explain("news.example")["notes"][0]
    assert "Only programs set to use the proxy" in turnout("status")
