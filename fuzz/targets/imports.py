"""What `turnout import` does with another tool's file, up to the text that it would save."""

import json
import os
from functools import cache
from pathlib import Path
from unittest.mock import patch

from fuzz.configs import confined, edited
from fuzz.inputs import TEXT_WORDS, YAML_WORDS, scratch_file, words
from fuzz.targets import links
from turnout.config.edits import ProfileContents
from turnout.convert.importing.detection import read_foreign
from turnout.convert.importing.findings import Existing, Findings
from turnout.convert.importing.plan import make_plan
from turnout.core.errors import BadInput
from turnout.core.grammar import parse_rule

MAX_LENGTH = 4096
WORDS = [
    *words("DOMAIN-REGEX, DOMAIN-WILDCARD, IP-CIDR6, IP-SUFFIX, IP-ASN, SRC-IP-CIDR, SRC-PORT,"),
    *words("PROCESS-PATH, PROCESS-PATH-REGEX, UID, SUB-RULE, NOT,(( OR,(( ,no-resolve ,src"),
    *words("DIRECT REJECT REJECT-DROP PASS GLOBAL relay fallback load-balance include-all:"),
    *words('exclude-filter: exclude-type: dialer-proxy: "invert":true, "detour": "logical"'),
    *words('"source_port_range": "process_path_regex": "clash_mode": "resolve" "hijack-dns"'),
    *words('"IPIfNonMatch" "IPOnDemand" "balancerTag": "dialerProxy": geoip:! ext: dotless:'),
    *words(r'"" \u0000 \n \u001b /* // PostUp AllowedIPs tunnel direct block default'),
    *TEXT_WORDS,
    *YAML_WORDS,
]

_NOTHING = Existing({"default": ProfileContents()}, "default", None, {})
_read_beside = Findings.read_beside


@cache
def _foreign_file() -> Path:
    scratch_file("set.yaml").write_text("payload:\n  - '+.set.test'\n")
    scratch_file("set.json").write_text('{"version": 3, "rules": [{"domain": "set.test"}]}')
    return scratch_file("foreign.conf")


def _read_inside(found: Findings, written: str) -> bytes:
    return _read_beside(found, os.path.basename(written))


def run(data: bytes) -> None:
    with confined() as path, patch.object(Findings, "read_beside", _read_inside):
        try:
            tool, found = read_foreign(data, _foreign_file(), _NOTHING)
            plan = make_plan(found, None, tool.lower())
        except BadInput as error:
            assert str(error)
            return
        config, _ = edited("", path, plan.edits)  # what a dry run offers is never refused
    assert config.active.mode == plan.contents.mode
    assert list(config.active.rules) == [parse_rule(rule) for rule in plan.contents.rules]
    assert found.nodes.keys() <= config.nodes.keys() and found.groups.keys() <= config.groups.keys()


_CLASH_NODES = "proxies:\n- {name: a, type: socks5, server: a.test, port: 1}\n"
_CLASH = [
    "rules:\n- DOMAIN-SUFFIX,a.test,a\n- DOMAIN-KEYWORD,ads,REJECT\n- GEOSITE,cn,DIRECT\n"
    "- IP-CIDR,10.0.0.0/8,DIRECT,no-resolve\n- GEOIP,DE,a\n- DST-PORT,80/443-444,a\n"
    "- PROCESS-NAME,curl,DIRECT\n- MATCH,a\n",
    "rules:\n- AND,((NETWORK,udp),(NOT,((OR,((DOMAIN,a.test),(SRC-PORT,5)))))),REJECT\n"
    "- SUB-RULE,(NETWORK,tcp),s\n- MATCH,DIRECT\nsub-rules: {s: ['DOMAIN-REGEX,^a,a']}\n",
    "- {name: b, type: http, server: b.test, port: 2, dialer-proxy: a}\nproxy-groups:\n"
    "- {name: g, type: select, proxies: [h, a, DIRECT]}\n"
    "- {name: h, type: url-test, proxies: [b], use: [p], filter: '(?i)de', interval: 300,\n"
    "  tolerance: 50, url: 'http://probe.test/'}\n"
    "proxy-providers:\n  p: {type: http, url: 'https://p.test/s', interval: 3600,"
    " exclude-filter: x, header: {User-Agent: [u]}}\nrules: ['MATCH,g']\n",
    "rule-providers:\n  far: {type: http, behavior: domain, url: 'https://l.test', interval: 600}\n"
    "  near: {type: file, behavior: domain, path: set.yaml}\n"
    "  own: {type: inline, behavior: classical, payload: ['DOMAIN,b.test']}\n"
    "rules: ['RULE-SET,far,a', 'RULE-SET,near,REJECT', 'RULE-SET,own,a']\n",
    "hosts: {a.test: 192.0.2.1, '+.b.test': ['2001:db8::1']}\ngeox-url: {geoip: 'https://g.test/i'}\n"
    "dns:\n  enable: true\n  ipv6: false\n  nameserver: ['https://dns.test/q#a', 192.0.2.53]\n"
    "  nameserver-policy: {'+.corp.test': 10.0.0.1, 'geosite:cn': ['tls://192.0.2.2']}\n"
    "mode: rule\nmixed-port: 7890\nrules: ['GEOIP,CN,DIRECT', 'MATCH,a']\n",
]
_SING_BOX_WAYS = [
    {"type": "selector", "tag": "g", "outbounds": ["a", "out"], "default": "a"},
    {"type": "socks", "tag": "a", "server": "a.test", "server_port": 1},
    {"type": "direct", "tag": "out"},
]
_SING_BOX = [
    {
        "route": {
            "rules": [
                {"action": "sniff"},
                {"domain_suffix": [".a.test"], "port_range": "1:9", "outbound": "a"},
                {"ip_is_private": True, "outbound": "out"},
                {
                    "type": "logical",
                    "mode": "or",
                    "rules": [{"protocol": "quic"}, {"process_name": "curl", "invert": True}],
                    "action": "reject",
                },
            ],
            "final": "g",
        }
    },
    {
        "route": {
            "rule_set": [
                {"type": "remote", "tag": "far", "url": "https://l.test/a.srs"},
                {"type": "local", "tag": "near", "format": "source", "path": "set.json"},
                {"type": "inline", "tag": "own", "rules": [{"ip_cidr": "192.0.2.0/24"}]},
            ],
            "rules": [{"rule_set": ["far", "near", "own"], "outbound": "out"}],
        },
        "dns": {
            "servers": [{"type": "tls", "tag": "d", "server": "192.0.2.53", "detour": "a"}],
            "rules": [{"domain_suffix": "corp.test", "server": "d"}],
        },
    },
]
_XRAY_RULES = [
    {"domain": ["domain:a.test", "geosite:cn", "regexp:^a", "ads"], "outboundTag": "direct"},
    {"ip": ["geoip:private", "192.0.2.0/24"], "port": "53,80-90", "outboundTag": "block"},
    {"network": "udp", "source": ["10.0.0.2"], "protocol": ["quic"], "outboundTag": "proxy"},
]
_XRAY = {
    "outbounds": [
        {"protocol": "socks", "tag": "proxy", "settings": {"address": "a.test", "port": 1}},
        {"protocol": "freedom", "tag": "direct"},
        {"protocol": "blackhole", "tag": "block"},
    ],
    "routing": {
        "domainStrategy": "AsIs",
        "balancers": [{"tag": "b", "selector": ["pro"], "strategy": {"type": "leastPing"}}],
        "rules": [*_XRAY_RULES, {"network": "tcp", "balancerTag": "b"}],
    },
    "dns": {
        "hosts": {"a.test": "192.0.2.1"},
        "servers": ["192.0.2.53", {"address": "10.0.0.1", "domains": ["domain:corp.test"]}],
    },
}


def seeds() -> list[bytes]:
    documents = [*({"outbounds": _SING_BOX_WAYS} | each for each in _SING_BOX), _XRAY, _XRAY_RULES]
    texts = [*(_CLASH_NODES + text for text in _CLASH), *map(json.dumps, documents)]
    nodes = [seed[1:] for seed in links.seeds() if seed[:1] in b"SW"]
    return [text.encode() for text in texts] + nodes
