"""Each kind of node, and each form that panels write, carries traffic to a real server."""

import base64
import json
import os
import sys
from contextlib import closing
from urllib.parse import quote

import dns.message
import dns.rcode
import pytest
import uvloop

from tests.sing_box_server import _quiet_ports, folder_with_sing_box, running
from tests.upstream.peers import (
    LOCAL,
    datagrams,
    echoes,
    refusal_of,
    tcp_server,
    to_loopback,
    udp_server,
    upstreams,
)
from tests.upstream.test_xray import for_each
from tests.xray_server import NAME, USER_ID, _running, _write_certificate
from turnout.config.model import DnsServer
from turnout.core.protocols import Refusal, Refused
from turnout.dns.plain_client import PlainClient
from turnout.dns.stream_client import StreamClient
from turnout.nodes.clash import link_from_clash
from turnout.nodes.sing_box import link_from_sing_box

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's engines")


@pytest.fixture(autouse=True)
def sing_box_on_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(folder_with_sing_box(tmp_path)), prepend=os.pathsep)


def packed(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


def fm(**masks):
    return "fm=" + quote(json.dumps(masks))


def carries(links, without_udp=()):
    async def scenario():
        async with upstreams(links) as manager, tcp_server() as site:

            async def check(name):
                dialer = manager.dialer(name)
                assert await echoes(dialer, LOCAL, site)
                if name in without_udp:
                    await asks_dns_over_tcp(dialer)
                    return True
                with udp_server() as port:
                    async with datagrams(dialer) as (_, ask):
                        assert await ask(b"one", LOCAL, port) == (b"one", LOCAL, port)
                return True

            assert await for_each(links, check) == {}

    uvloop.run(scenario())


async def asks_dns_over_tcp(dialer):
    with pytest.raises(Refused) as caught:
        dialer.check(LOCAL, "udp")
    opening = await refusal_of(dialer.open_datagrams(print))
    assert caught.value.refusal is opening.refusal is Refusal.UNSUPPORTED

    async def answer(reader, writer):
        size = int.from_bytes(await reader.readexactly(2))
        reply = dns.message.make_response(dns.message.from_wire(await reader.readexactly(size)))
        reply.set_rcode(dns.rcode.NXDOMAIN)
        writer.write(reply.to_wire(prepend_length=True))
        await reader.read()

    async with tcp_server(answer) as port:
        server = DnsServer("udp", LOCAL, port)
        with closing(PlainClient(server, StreamClient(server, None, to_loopback), True)) as client:
            reply = await client.exchange(dialer, dns.message.make_query("a.test", "A").to_wire())
    assert dns.message.from_wire(reply).rcode() == dns.rcode.NXDOMAIN


def test_on_a_sing_box_server(tmp_path):
    certificate, pin = _write_certificate(tmp_path)
    tls = {"enabled": True, "certificate_path": str(certificate), "key_path": str(certificate)}
    quic, users = tls | {"alpn": ["h3"]}, [{"password": "se#cret"}]
    hysteria = {"type": "hysteria", "users": [{"auth_str": "se#cret"}], "tls": tls}
    hysteria |= {"up_mbps": 100, "down_mbps": 100}
    inbounds = {
        "anytls": {"type": "anytls", "users": users, "tls": tls},
        "hysteria": hysteria,
        "xplus": hysteria | {"obfs": "cloak"},
        "gecko": {"type": "hysteria2", "users": users, "tls": quic}
        | {"obfs": {"type": "gecko", "password": "cloak"}},
        "tuic": {"type": "tuic", "users": [users[0] | {"uuid": USER_ID}], "tls": quic},
        "http": {"type": "http", "users": [{"username": "me", "password": "se#cret"}]},
        "https": {"type": "http", "users": [{"username": "me", "password": "se#cret"}], "tls": tls},
        "ss": {"type": "shadowsocks", "method": "aes-128-gcm", "network": "tcp", **users[0]},
    }
    port = dict(zip([*inbounds, "unused"], _quiet_ports(), strict=False))
    at = {name: f"{NAME}:{number}" for name, number in port.items()}

    def clash(inbound, **fields):
        common = {"server": NAME, "port": port[inbound], "skip-cert-verify": True}
        return link_from_clash(common | {k.replace("_", "-"): v for k, v in fields.items()})

    def sing_box(inbound, **fields):
        tls = {"enabled": True, "insecure": True}
        return link_from_sing_box(
            {"server": NAME, "server_port": port[inbound], "tls": tls} | fields
        )

    login, secret = base64.b64encode(b"me:se#cret").decode(), {"password": "se#cret"}
    gecko = {"type": "salamander", "settings": {"password": "cloak", "packetSize": "512-1200"}}
    hops = {"congestion": "bbr", "udpHop": {"ports": str(port["gecko"])}}
    hy2 = f"hy2://se%23cret@{at['unused']}?obfs=salamander&obfs-password=cloak"
    hy2 += "&" + fm(udp=[gecko], quicParams=hops)
    shadowsocks = {"type": "ss", "cipher": "aes-128-gcm", "udp_over_tcp": True, **secret}
    links = {
        "anytls": f"anytls://se%23cret@{at['anytls']}/?insecure=1",
        "anytls-clash": clash("anytls", type="anytls", **secret),
        "anytls-box": sing_box("anytls", type="anytls", **secret),
        "hysteria": f"hysteria://{at['hysteria']}?protocol=udp&auth=se%23cret&insecure=1",
        "xplus": f"hysteria://{at['xplus']}?auth=se%23cret&insecure=1&obfs=xplus&obfsParam=cloak",
        "xplus-clash": clash(
            "xplus", type="hysteria", auth_str="se#cret", obfs="cloak", up="9 Mbps"
        ),
        "xplus-box": sing_box("xplus", type="hysteria", auth_str="se#cret", obfs="cloak"),
        "gecko": f"{hy2}&insecure=1",
        "gecko-xray": f"{hy2}&pinSHA256={pin}",
        "tuic-clash": clash("tuic", type="tuic", uuid=USER_ID, **secret),
        "uot-1": clash("ss", **shadowsocks),
        "uot-2": clash("ss", **shadowsocks, udp_over_tcp_version=2),
        "http": f"http://{login}@{at['http']}",
        "https-xboard": f"http://{login}@{at['https']}?security=tls&allowInsecure=1",
        "https-xray": f"https://me:se%23cret@{at['https']}?pcs={pin}",
        "https-clash": clash("https", type="http", tls=True, username="me", **secret),
        "https-box": sing_box("https", type="http", username="me", **secret),
    }
    listening = [each | {"listen": LOCAL, "listen_port": port[n]} for n, each in inbounds.items()]
    with running({"inbounds": listening}, tmp_path / "log"):
        carries(links, without_udp=[name for name in links if name.startswith("http")])


def test_on_an_xray_server(tmp_path):
    vmess = {"protocol": "vmess", "settings": {"clients": [{"id": USER_ID}]}}
    extra = {"xPaddingBytes": "2000-2100", "sessionIDPlacement": "header", "sessionIDKey": "X-Id"}
    sudoku = [{"type": "sudoku", "settings": {"password": "cloak"}}]
    cipher = {"method": "aes-128-gcm", "password": "secret", "network": "tcp,udp"}
    salamander = [{"type": "salamander", "settings": {"password": "cloak"}}]
    seeded = [{"type": "mkcp-legacy", "settings": {"value": "cloak"}}]
    inbounds = {
        "grpc": (vmess, {"network": "grpc", "grpcSettings": {"serviceName": "way"}}),
        "xhttp": (vmess, {"network": "xhttp", "xhttpSettings": {"path": "/way", **extra}}),
        "bare": (vmess, {"network": "kcp"}),
        "seeded": (vmess, {"network": "kcp", "finalmask": {"udp": seeded}}),
        "ss": (
            {"protocol": "shadowsocks", "settings": cipher},
            {"finalmask": {"tcp": sudoku, "udp": salamander}},
        ),
    }
    port = dict(zip(inbounds, _quiet_ports(), strict=False))

    def json_link(inbound, **fields):
        return "vmess://" + packed({"add": NAME, "port": port[inbound], "id": USER_ID, **fields})

    options = {"x-padding-bytes": "2000-2100", "session-placement": "header", "session-key": "X-Id"}
    options |= {"path": "/way", "no-grpc-header": "true", "headers": {"X-Any": "thing"}}
    options["reuse-settings"] = {"max-connections": "2", "h-keep-alive-period": "30"}
    proxy = {"type": "vmess", "server": NAME, "port": port["xhttp"], "uuid": USER_ID}
    former = [{"type": "mkcp-aes128gcm", "settings": {"password": "cloak"}}]
    links = {
        "grpc": json_link("grpc", net="grpc", type="grpc", path="way"),
        "xhttp": json_link("xhttp", net="xhttp", type="none", path="/way", **extra),
        "xhttp-clash": link_from_clash(proxy | {"network": "xhttp", "xhttp-opts": options}),
        "bare": json_link("bare", net="kcp", type="none", mtu=1350, tti=20),
        "former": f"vmess://{USER_ID}@{NAME}:{port['seeded']}?type=kcp&{fm(udp=former)}",
        "ss": f"ss://aes-128-gcm:secret@{NAME}:{port['ss']}?{fm(tcp=sudoku, udp=salamander)}",
    }
    allow = {"finalRules": [{"action": "allow", "ip": ["127.0.0.0/8"]}]}
    config = {
        "inbounds": [
            inbound | {"listen": LOCAL, "port": port[name], "streamSettings": stream}
            for name, (inbound, stream) in inbounds.items()
        ],
        "outbounds": [{"protocol": "freedom", "settings": allow}],
    }
    with _running(config, tmp_path / "log"):
        carries(links)
