import json
import subprocess

import pytest

from tests.sing_box_server import SING_BOX
from turnout.engines import sing_box, xray
from turnout.nodes.links import parse_link

VLESS = "vless://5783a3e7-e373-51cd-8642-c83782b807c5@11.0.0.1:443"


@pytest.mark.parametrize(
    ("link", "on_xray", "on_sing_box"),
    [
        (f"{VLESS}?security=tls", True, True),
        (VLESS, False, True),
        (f"{VLESS}?security=tls&allowInsecure=1", False, True),
        (f"{VLESS}?security=tls&pcs={'ab' * 32}", True, False),
        (f"{VLESS}?security=tls&type=kcp", True, False),
        (f"{VLESS}?security=tls&type=xhttp&allowInsecure=1", False, False),
        ("ss://aes-128-ctr:secret@a.test:1", False, True),
    ],
)
def test_objections(link, on_xray, on_sing_box):
    node = parse_link(link)
    assert (not xray.objection(node), not sing_box.objection(node)) == (on_xray, on_sing_box)


def test_sing_box_loads_proxies_and_port_ranges():
    links = ["socks5://me:pw@127.0.0.1", "http://127.0.0.1", "hy2://pw@127.0.0.1:443,500-600"]
    outbounds = [sing_box.outbound(parse_link(link), link[:4]) for link in links]
    assert outbounds[2]["server_ports"] == ["443:443", "500:600"]
    config = json.dumps({"outbounds": outbounds}).encode()
    subprocess.run([SING_BOX, "check", "-c", "stdin"], input=config, check=True)
