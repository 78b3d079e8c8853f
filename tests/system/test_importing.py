"""A provider's customer moves in: a mihomo file with region groups, from its URL."""

import json

from tests.lab.clients import REFUSED, SocksClient
from tests.waiting import eventually

WEB_PORT = 8099
MIHOMO = """
mixed-port: 7890
proxy-providers:
  first: {type: http, url: "BASE/nodes", interval: 86400, override: {additional-prefix: "[1]"}}
  second: {type: http, url: "BASE/nodes?2", filter: 日本}
proxies: [{name: 直连, type: direct}]
region: &region {type: select, include-all: true, exclude-type: direct}
proxy-groups:
  - {name: 🚀 默认, type: select, proxies: [其它, 直连, 香港, 日本]}
  - {name: Video, type: select, proxies: [日本, 香港, 🚀 默认]}
  - {name: 国内, type: select, proxies: [直连, 🚀 默认]}
  - {name: Ads, type: select, proxies: [REJECT, 直连]}
  - {<<: *region, name: 香港, filter: "(?i)港|hk"}
  - {<<: *region, name: 日本, filter: "(?i)日|jp", type: url-test, tolerance: 10}
  - {<<: *region, name: 其它, filter: "(?i)^(?!.*(?:港|hk|日|jp)).*"}
listed: &listed {type: http, interval: 86400, behavior: domain, format: text}
rule-providers:
  ads: {<<: *listed, url: "BASE/ads"}
  video: {<<: *listed, url: "BASE/video"}
  home: {<<: *listed, url: "BASE/home", behavior: ipcidr}
rules:
  - RULE-SET,ads,Ads
  - RULE-SET,video,Video
  - RULE-SET,home,国内
  - MATCH,🚀 默认
"""


def test_an_imported_config_carries_traffic_through_the_groups_that_its_rules_name(turnout, lab):
    names = ("provider", "ads", "video", "home", "other")
    provider, ads, video, home, other = (lab.site(f"{name}.example") for name in names)
    base = f"http://{provider.name}:{WEB_PORT}"
    files = {
        "token123": MIHOMO.replace("BASE", base),
        "nodes": f"{lab.socks.link}#香港 01\n{lab.http.link}#日本 01\n{lab.xray.link}#Oslo",
        "ads": "+.ads.example",
        "video": "+.video.example",
        "home": f"{home.v4}/32\n{home.v6}/128",
    }

    async def serve(_seen, reader, writer):
        target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        body = files[target[1:].partition("?")[0]].encode()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    lab.services.tcp(WEB_PORT, serve)
    turnout.configure(nodes=[])
    said = turnout.attempt("import", f"{base}/token123")
    assert said.returncode == 0, said.stderr
    assert "token123" not in said.stdout + said.stderr
    assert "until the lists are fetched" in said.stdout.splitlines()[-2]

    turnout.start()
    expected = ["block", "tunnel", "direct", "tunnel"]
    sites = [site.name for site in (ads, video, home, other)]

    def is_fetched():
        nodes = {node["name"] for node in turnout.status()["nodes"]}
        actions = [each["action"] for each in turnout.explain(*sites)]
        return {"first.oslo", "second.日本-01"} <= nodes and actions == expected

    eventually(is_fetched, "the subscriptions and the lists")
    client = SocksClient(lab.host)
    assert [client.route(name) for name in sites] == [REFUSED, "http", "direct", "xray"]
    turnout("node", "use", "香港", "--in", "Video")
    assert client.route(video.name) == "socks"
    nodes = [node["name"] for node in turnout.status()["nodes"]]
    assert [name for name in nodes if name.startswith("second.")] == ["second.日本-01"]

    before = turnout.config.read_text()
    assert json.loads(turnout("import", f"{base}/token123", "--json"))["applied"]
    assert turnout.config.read_text() == before
