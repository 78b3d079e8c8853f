"""The rule grammar, and the configuration file. An input's first byte says which it is."""

from fuzz.configs import confined
from fuzz.inputs import TEXT_WORDS, YAML_WORDS, check_message, words
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.source import decode_source
from turnout.core.classifier import Classifier
from turnout.core.conditions import PREFIXES
from turnout.core.facts import UNKNOWN, Facts
from turnout.core.grammar import RuleError, parse_rule
from turnout.core.rules import RESERVED_WORDS, Rule
from turnout.core.warnings import rule_warnings

MAX_LENGTH = 2048
WORDS = [
    *(f" {prefix}:".encode() for prefix in PREFIXES),
    *(f" {word} ".encode() for word in sorted(RESERVED_WORDS)),
    *words('-> → "" :: ::ffff: /0 %eth0 https:// xn-- C:\\ /../ ~'),
    *TEXT_WORDS,
    *YAML_WORDS,
]

_FLOWS = [
    Facts("a.example.test", "192.0.2.1", 443, "tcp", "10.0.0.2", "02:00:00:00:00:01"),
    Facts("bank.test", UNKNOWN, 53, "udp", "fd00::2", owner=frozenset({"app:curl"}), by_name=True),
    Facts(UNKNOWN, "2001:db8::1", UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN),
]


def run(data: bytes) -> None:
    if data[:1] == b"C":
        _configuration(data[1:])
    else:
        _rules(data[1:].decode(errors="surrogateescape"))  # as arguments arrive


def _rules(text: str) -> None:
    rules: list[Rule] = []
    for line in text.split("\n", 8):
        try:
            rules.append(parse_rule(line))
        except RuleError as error:
            check_message(error)
    for rule in rules:
        again = parse_rule(rule.text)
        assert (again, again.text) == (rule, rule.text) and rule.text.isprintable()
    if rules:
        rule_warnings(rules, "exclusive")
        classifier = Classifier(rules, "exclusive")
        assert all(classifier.decide(facts).candidates for facts in _FLOWS)


def _configuration(data: bytes) -> None:
    with confined() as path:
        try:
            config = parse_config(decode_source(data, path).text, path)
        except ConfigError as error:
            check_message(error)
        else:
            assert all(parse_rule(rule.text) == rule for rule in config.active.rules)


_RULES = [
    "example.test -> block\nfull:a.example.test port:80,443-444 tcp\nnot sub:bank.test udp",
    "192.0.2.0/24 no-resolve -> 'my node'\n[2001:db8::1]:443\n::ffff:10.0.0.0/104 → direct",
    'regexp:"^a""b.*$" keyword:amp\nhttps://user@bücher.test:8/path\n*.bank.test',
    "protocol:quic,tls source-port:5-9 not asn:AS64496",
    "geosite:shop@ads not geoip:de\nlist:ads private\nfrom:10.0.0.0/8\nfrom:02-00-00-00-00-01",
    'app:curl user:1000\nprocess:"/opt/a b/../c/"\napp:C:\\Games\\ not user:alice',
    'a.test time:22:00-07:00,12:00-13:00 day:sun-thu,sat\nnot network:home,work\nfrom:"Al\'s TV"',
]
_FILES = [
    "version: 1\nproxy: {address: 0.0.0.0, socks_port: 1080, http_port: false,\n"
    "  users: {a: b}, allow: [10.0.0.0/8]}\ncontrol: {users: [root]}\nkill_switch: lockdown\n",
    "dns:\n  port: 53\n  direct: [system, 'tcp://192.0.2.1:53', '[2001:db8::1]:5353']\n"
    "  tunnel: ['tls://192.0.2.1#dns.test', https://dns.test/q]\n  names: {corp.test: 10.0.0.1}\n"
    "  allow: [10.0.0.0/8]\n  canary: no\n  strip_ech: yes\n",
    "gateway: {enabled: true, sniff: [80, 443], strict: off}\nhistory: false\n"
    "presets: {mine: [browsers]}\nprobe: http://probe.test/\nserver: {last_used: a}\n",
    "nodes: {a: 'socks5://192.0.2.1:1080'}\nsubscriptions:\n"
    "  s: {url: 'https://s.test/x?t=1', every: 12h, via: a}\n"
    "groups:\n  g: {nodes: [a, s], pick: failover}\nselected: g\n",
    "lists:\n  ads: ads.txt\n  far: {url: 'https://l.test/a', every: 1d, format: hosts}\n"
    "geosite: sites.dat\nsplit_tunnel:\n  rules: [list:ads -> block]\n",
    "split_tunnel: &base\n  mode: inclusive\n  rules:\n    - bank.test\n    - port: 443\n"
    "    - {value: 192.0.2.0/24, type: cidr}\n"
    "    - {value: a.test, until: '2099-01-01T00:00:00Z'}\n"
    "  engines: {xray: {mode: exclusive, rules: [b.test]}}\n"
    "profiles:\n  work:\n    <<: *base\n    enabled: false\nprofile: work\n",
    "nodes:\n  w: work.conf\nsubscriptions: {f: {path: links.txt}}\n",
    "devices: {tv: [02:00:00:00:00:01, 10.0.0.0/30]}\n"
    "networks: {home: {gateway_mac: [02:00:00:00:00:02], ssid: Home}}\nsplit_tunnel:\n  rules:\n"
    "    - from:tv time:22:00-07:00 -> block\n    - {value: network:home, enabled: false}\n",
    "nodes:\n  a: interface:tun0\n  b: {link: 'trojan://p@b.test', via: g}\ngroups:\n"
    "  g: {nodes: [a, direct], pick: manual, selected: a, title: G}\n"
    "  h: {nodes: [g, b], match: '^a', exclude: x, tolerance: 50ms, every: 5m, url: http://p.test}\n",
    "subscriptions:\n  s: {url: https://s.test/x, user_agent: u, headers: {A: b}, match: de}\n"
    "dns:\n  hosts: {'*.a.test': [192.0.2.1]}\n  ipv6: false\n"
    "  names: {'geosite:cn': system}\nasn: https://g.test/a\ngateway: {lan: [eth1]}\n",
]


def seeds() -> list[bytes]:
    files = [*(text.encode() for text in _FILES), "version: 1\r\n".encode("utf-16")]
    return [b"R" + text.encode() for text in _RULES] + [b"C" + data for data in files]
