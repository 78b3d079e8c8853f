"""The manual's recipe for a censored network, as it is written there."""

import ipaddress
import re
import shlex
from pathlib import Path

from tests.lab.clients import REFUSED, Client
from tests.lab.panel import serve_panel
from tests.lists.test_geodata import field, site

MANUAL = Path(__file__).parents[2] / "docs" / "recipes.md"
DOMAIN = 2  # with the names below it


def test_a_censored_network_with_a_subscription(turnout, lab):
    domains = {"CATEGORY-ADS-ALL": "ads.example", "NETFLIX": "films.example", "CN": "home.example"}
    for name in (*domains.values(), "abroad.example"):
        lab.site(name)
    nearby = lab.site("unlisted.example")
    geosite, geoip = lab.folder / "geosite.dat", lab.folder / "geoip.dat"
    geosite.write_bytes(
        b"".join(
            field(1, field(1, code.encode()) + site(DOMAIN, name.encode()))
            for code, name in domains.items()
        )
    )
    addresses = map(ipaddress.ip_address, (nearby.v4, nearby.v6))
    networks = b"".join(field(2, field(1, a.packed) + field(2, a.max_prefixlen)) for a in addresses)
    geoip.write_bytes(field(1, field(1, b"CN") + networks))
    turnout.configure(nodes=[], geosite=str(geosite), geoip=str(geoip))
    url = serve_panel(lab, f"{lab.socks.link}#日本 01\n{lab.http.link}#US 01\n")

    recipe = MANUAL.read_text().partition("## A censored network")[2]
    set_up, switch = re.findall(r"```sh\n(.*?)```", recipe, re.DOTALL)[:2]

    def run(commands):
        lines = commands.replace("https://provider.example/sub?token=...", url).splitlines()
        return [turnout(*shlex.split(line, comments=True)[1:]) for line in lines][-1]

    run(set_up)
    turnout.start()
    client = Client(lab.host)
    assert client.route("home.example") == client.route("unlisted.example") == "direct"
    assert client.route("ads.example") == REFUSED
    assert client.route("abroad.example") in ("socks", "http")
    assert client.route("films.example") == "socks"
    assert re.search(r"^\* +usa ", run(switch), re.MULTILINE)
    assert client.route("films.example") == "http"
