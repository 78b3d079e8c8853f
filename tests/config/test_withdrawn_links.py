"""Links that 0.1.0 accepted, and that are now refused, do not stop a configuration."""

import asyncio
import base64
import json

import pytest

from turnout.config.editor import Editor
from turnout.config.edits import AddNode
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.redaction import Redacted
from turnout.core.protocols import Refused
from turnout.nodes.links import parse_link
from turnout.upstream.engine.installed import unusable_nodes
from turnout.upstream.manager import Upstreams

SPLIT = {"add": "a.test", "port": 443, "id": "x", "net": "xhttp", "downloadSettings": {"a": 1}}


async def expect_down(nodes, reason):
    upstreams = Upstreams(None, pytest.fail)
    try:
        await upstreams.apply(nodes)
        assert reason in upstreams.problem("old")
        with pytest.raises(Refused, match=reason):
            await upstreams.dialer("old").connect(["127.0.0.1"], 9)
    finally:
        await upstreams.close()


@pytest.mark.parametrize(
    ("link", "reason"),
    [
        ("socks5://u:hunter2@a.test:1080?tls=1", "over TLS"),
        ("trojan://hunter2@a.test:443#me@b.test:443", "two servers"),
        ("http://proxy:3128#hunter2@work", "two servers"),
        ("socks5://proxy:1080#hunter2@work:22", "two servers"),
        ("http://u:hunter2@a.test:80?x=", "no path or query"),
        ('ss://aes-128-gcm:hunter2@a.test:1?fm={"udp":[{"type":"xdns"}]}', "not xdns"),
        (f"vmess://{base64.b64encode(json.dumps(SPLIT).encode()).decode()}", "download server"),
    ],
)
def test_the_node_is_down_and_says_why(link, reason, tmp_path):
    text, path = f"nodes: {{old: '{link}'}}\n", tmp_path / "config.yaml"
    config = parse_config(text, path)
    assert reason in unusable_nodes(config.nodes)["old"]
    assert "hunter2" not in Redacted(text, path).text + repr(config.nodes)
    asyncio.run(expect_down(config.nodes, reason))
    with pytest.raises(ConfigError, match=reason):
        Editor(text, path).apply(AddNode("new", link))


@pytest.mark.parametrize(
    "link",
    ["trojan://pw@nas:443#@channel", "hy2://pw@a.test:443/#@news#1", "socks5://localhost:1#a@b"],
)
def test_a_remark_may_name_a_channel(link):
    assert parse_link(link) == parse_link(link.partition("#")[0])
