"""Groups, logins, allow lists, app rules and encrypted DNS, on the real engines."""

import json
import ssl
import sys
from pathlib import Path

import pytest

from tests.convert.exporting.test_differential import start
from tests.lab.clients import REFUSED, SocksClient
from tests.lab.machine import need
from tests.lab.plan import COVER_SITE, HOST, LAN_GATEWAY
from tests.lab.services import Services
from tests.waiting import eventually
from turnout.config.model import DnsServer, DnsSettings
from turnout.convert.exporting import sing_box_export, xray_export
from turnout.convert.exporting.model import Export
from turnout.core.grammar import parse_rule


def serve_dot(lab):
    """Returns the path of the certificate."""
    key, certificate = lab.folder / "dot.key", lab.folder / "dot.pem"
    lab.internet.run(
        *(need("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=dot"),
        *("-addext", "subjectAltName=DNS:dot.example", "-keyout", key, "-out", certificate),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    services = Services(lab.internet)
    lab.exits.callback(services.close)
    services.tcp(853, lab.dns._serve_stream, context)
    return certificate


@pytest.mark.parametrize(("engine", "pick"), [("xray", "failover"), ("sing-box", "fastest")])
def test_a_group_with_dot_behind_a_guarded_port(lab, turnout, engine, pick):
    site, by_app, login = lab.site("news.example"), lab.site(), ("me", "secret")
    turnout.configure(
        f"process:{Path(sys.executable).resolve()} {by_app.v4}",
        nodes=[("dead", f"socks5://{COVER_SITE}:9"), "socks"],
        groups={"auto": {"nodes": ["dead", "socks"], "pick": pick, "url": f"http://{COVER_SITE}/"}},
        selected="auto",
        dns={"tunnel": ["tls://198.51.100.78#dot.example"]},
        proxy={"address": "0.0.0.0", "users": dict([login]), "allow": [f"{HOST.v4}/32"]},
    )
    trust = {"SSL_CERT_FILE": str(serve_dot(lab))}
    start(lab, turnout, engine, env=trust, ready=lambda: len(lab.host.listeners()) == 3)
    client = SocksClient(lab.host, HOST.v4, login=login)
    eventually(lambda: client.route(site.v4) == "socks", "the group has left its dead node")
    assert client.resolve(site.name) == [site.v4]
    assert lab.dns.routes(site.name) == {"socks"}
    assert SocksClient(lab.host, login=login).route(by_app.v4) == "direct"
    assert SocksClient(lab.host).route(site.v4) == REFUSED
    assert SocksClient(lab.lan, LAN_GATEWAY.v4, login=login).route(site.v4) == REFUSED


def export_of(engine, platform, *rules):
    servers = (DnsServer("udp", "192.0.2.53"),)
    return Export(
        engine=engine,
        platform=platform,
        tun=True,
        mode="inclusive",
        rules=tuple(map(parse_rule, rules)),
        dns=DnsSettings(direct=servers, tunnel=servers),
    )


@pytest.mark.parametrize(
    ("platform", "app", "match"),
    [
        ("android", "org.mozilla.firefox", {"package_name": ["org.mozilla.firefox"]}),
        ("windows", "steam", {"process_name": ["steam.exe"]}),
        ("windows", "C:/Games/a.exe", {"process_path": ["C:\\Games\\a.exe"]}),
        ("linux", "/opt/a.b/", {"process_path_regex": [r"^/opt/a\.b/"]}),
    ],
)
def test_programs_are_spelled_for_the_platform(platform, app, match):
    config = json.loads(
        sing_box_export.render(export_of("sing-box", platform, f"app:{app} -> block"))
    )
    assert match | {"action": "reject", "no_drop": True} in config["route"]["rules"]


def test_xray_objects_to_a_regular_expression_joined_with_a_name():
    export = export_of("xray", "linux", "port:25 -> block", "regexp:^cdn a.example -> block")
    assert [each.rule_number for each in xray_export.objections(export)] == [2]
