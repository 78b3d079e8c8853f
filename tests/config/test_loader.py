from dataclasses import replace
from pathlib import Path

import pytest

from turnout.config import source
from turnout.config.errors import ConfigError
from turnout.config.loader import load_config, parse_config
from turnout.config.model import Config, DnsServer
from turnout.config.source import STARTER

PATH = Path("/configs/config.yaml").absolute()
NODES = "nodes:\n  home: socks5://127.0.0.1:9\n  spare: http://127.0.0.1:9\n"
RULES = "split_tunnel:\n  rules:\n"


def refusal(text):
    with pytest.raises(ConfigError) as caught:
        parse_config(text, PATH)
    return str(caught.value)


def test_every_section_is_read():
    config = parse_config(
        NODES
        + """\
version: 1
proxy: {address: 0.0.0.0, socks_port: false, http_port: "3128", allow: [10.1.2.3/8]}
dns: {port: off, tunnel: 192.0.2.1, names: {"*.Corp.Example.": [10.0.0.1]}, canary: no}
control: {users: [alice, 1000]}
gateway: {enabled: Yes, lan: [eth1], sniff: all, offload: OFF}
kill_switch: true
groups: {}
selected: spare
geosite: data/dlc.dat
profiles:
  work:
    mode: inclusive
    rules: [a.example -> home]
    engines: {wireguard: {rules: [10.8.0.0/16]}, xray: {mode: exclusive}}
profile: work
""",
        PATH,
    )
    assert (config.proxy.socks_port, config.proxy.http_port) == (None, 3128)
    assert config.proxy.allow == ("10.0.0.0/8",)
    assert (config.dns.port, config.dns.canary) == (None, False)
    assert config.dns.names == {"corp.example": (DnsServer("udp", "10.0.0.1"),)}
    assert config.control.users == ("alice", "1000")
    assert config.gateway.enabled and config.gateway.sniffs(22) and not config.gateway.offload
    assert (config.kill_switch, config.selected) == ("on", "spare")
    assert config.geosite == PATH.parent / "data/dlc.dat"
    assert config.active.lines == (16,)
    wireguard, xray = config.active.engines.values()
    assert (wireguard.mode, wireguard.rules[0].text) == ("inclusive", "10.8.0.0/16")
    assert (xray.mode, xray.rules) == ("exclusive", config.active.rules)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "{}", "proxy:\ndns: ~\nnodes:\n"])
def test_empty_files_and_sections_take_the_defaults(text):
    assert replace(parse_config(text, PATH), revision="") == Config(PATH)


def test_a_missing_file_is_the_starter(tmp_path):
    path = tmp_path / "config.yaml"
    assert load_config(path) == parse_config(STARTER, path)
    assert load_config(path).active.mode == "inclusive"


@pytest.mark.parametrize(
    ("extra", "selected"),
    [
        ("", "home"),
        ("server: {last_used: spare}", "spare"),
        ("server: {last_used: gone}", "home"),
        ("server: {last_used: spare}\nselected: home", "home"),
    ],
)
def test_the_selected_node(extra, selected):
    assert parse_config(NODES + extra, PATH).selected == selected


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("port: 443", "port:443"),
        ("port: 443 -> block", "port:443 -> block"),
        ("2001:db8::", "2001:db8::"),
        ("fe80::", "fe80::"),
        ("1:2:3:4:5:6:7:8", "1:2:3:4:5:6:7:8"),
        ("no", "no"),
        ('{value: "*.example.org", type: wildcard}', "example.org"),
        ("type: cidr\n    value: 10.0.0.0/8", "10.0.0.0/8"),
    ],
)
def test_rules_that_yaml_would_take_for_something_else(written, meant):
    assert parse_config(f"{RULES}  - {written}\n", PATH).active.rules[0].text == meant


@pytest.mark.parametrize("password", ["0123", "1e3", "1.10", "12:30", "0x1F", "no", "null"])
def test_passwords_keep_their_text(password):
    config = parse_config(f"proxy:\n  users:\n    007: {password}\n", PATH)
    assert config.proxy.users == {"007": password}


@pytest.mark.parametrize(
    ("written", "server"),
    [
        ("System", DnsServer("system")),
        ("192.0.2.1:5353", DnsServer("udp", "192.0.2.1", 5353)),
        ("2001:db8::", DnsServer("udp", "2001:db8::")),
        ("'[2001:db8::1]:54'", DnsServer("udp", "2001:db8::1", 54)),
        ("tcp://192.0.2.1", DnsServer("tcp", "192.0.2.1")),
        ("tls://192.0.2.1#DNS.example", DnsServer("tls", "192.0.2.1", 853, "", "dns.example")),
        ("https://dns.example", DnsServer("https", "dns.example", 443, "/dns-query")),
        ("https://dns.example:8443/q?id=1", DnsServer("https", "dns.example", 8443, "/q?id=1")),
    ],
)
def test_dns_server_forms(written, server):
    assert parse_config(f"dns:\n  direct:\n  - {written}\n", PATH).dns.direct == (server,)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("proxy:\n  sock_port: 1\n", 2, "did you mean 'socks_port'"),
        ("proxy: {}\ndns: {}\nproxy: {}\n", 3, "duplicate key 'proxy', first given on line 1"),
        ("proxy: [1]\n", 1, "must be a mapping"),
        ("- a.example\n", 1, "must be a mapping"),
        ("future: 1\nversion: 2\n", 2, "newer"),
        ("future: 1\nversion: 2.0\n", 2, "newer"),
        ("proxy:\n  socks_port: 65536\n", 2, "1 to 65535"),
        ("proxy:\n  socks_port: true\n", 2, "1 to 65535"),
        ("proxy:\n  socks_port: 8080\n", 2, "both 8080"),
        ("dns:\n  address: 0.0.0.0\n  port: 1080\n", 3, "both 1080"),
        ("proxy:\n  address: '::'\n  users: {}\n", 2, "proxy.users or proxy.allow"),
        ("proxy:\n  users:\n    bob: #123\n", 3, "1 to 255 bytes"),
        ("dns:\n  tunnel: []\n", 2, "at least one"),
        ("dns:\n  tunnel: [dns.example]\n", 2, "take a name"),
        ("dns:\n  tunnel: [quic://192.0.2.1]\n", 2, "must be system"),
        ("kill_switch: maybe\n", 1, "off, on or lockdown"),
        ("nodes:\n  Direct: socks5://127.0.0.1:9\n", 2, "reserved"),
        ("nodes:\n  office: office.conf\n", 2, "cannot read the file office.conf"),
        ("groups:\n  auto: {}\n", 2, "needs `nodes"),
        ("lists:\n  ads: ftp://lists.example/a\n", 2, "must start with https://"),
        ("lists:\n  ads: {url: 'https://lists.example', every: 5}\n", 2, "length of time"),
        ("lists:\n  ads: {url: 'https://lists.example', via: block}\n", 2, "direct, tunnel"),
        ("lists:\n  ads: {path: a.txt, every: 1d}\n", 2, "is for a URL"),
        ("lists:\n  ads:\n", 2, "needs the path"),
        ("lists:\n  a b: a.txt\n", 2, "cannot name a list"),
        ("lists:\n  ads: {path: a.txt, format: plane}\n", 2, "did you mean 'plain'"),
        ("lists: {ads: a.txt}\nsplit_tunnel:\n  rules: [list:adds]\n", 3, "did you mean 'ads'"),
        (NODES + "selected: hme\n", 4, "did you mean 'home'"),
        ("profile: work\n", 1, "no profile named"),
        (RULES + "  - a.example -> blok\n", 3, "did you mean 'block'"),
        (RULES + "  - list:de\n", 3, "de: PATH"),
        (RULES + "  - a.example\n  - *.example.com\n", 4, "in quotes"),
        (RULES + "  - !a.example\n", 3, "in quotes"),
        (RULES + "  - 443\n", 3, "443"),
        (RULES + "  -\n", 3, "empty"),
        ("```yaml\nversion: 1\n```\n", 1, "remove the ```"),
        ("version:\xa01\nproxy:\n", 1, "no-break space"),
        ("version:\xa01\n\n# ports\nproxy:\n", 1, "no-break space"),
        (RULES + "  - a.example\n    - b.example\n", 3, "same indentation"),
        (RULES + "  - a.example: block\n", 3, "CONDITION -> ACTION"),
        (RULES + '  - "regexp:\\d"\n', 3, "single quotes"),
        (RULES + "  - {type: ip}\n", 3, "needs a value"),
        ("proxy:\n\tsocks_port: 1\n", 2, "tab"),
        ("proxy:\n  socks_port: 1\n\thttp_port: 2\n", 3, "tab"),
        ("version: 1\n---\nproxy: {}\n", 2, "second YAML document"),
        ("version: 1\n# \x1b[2J\n", 2, "U+001B"),
        ("proxy: " + "[" * 100 + "]" * 100, 1, "nested"),
    ],
)
def test_refusals_name_the_line_and_the_cause(text, line, cause):
    message = refusal(text)
    assert message.startswith(f"{PATH}:{line}: ") and cause in message
    assert "\n" not in message


def test_all_problems_are_listed_in_order():
    lines = refusal(RULES + "  - 10.0.0.0/33\nproxy: {x: 1}\nkill_switch: 3\n").splitlines()
    assert [line.removeprefix(str(PATH)).split(":")[1] for line in lines] == ["3", "4", "5"]


@pytest.mark.parametrize(
    "text",
    [
        'nodes:\n  a: "trojan://hunter2@h.example:1\n',
        "nodes:\n  a: trojan://hunter2@h.example:1: x\n",
        "nodes:\n  a: trojan://hunter2@h.example:99999\n",
        "nodes:\n  - trojan://hunter2@h.example:1\n",
        "nodes: {trojan://hunter2@h.example:1}\n",
        "trojan://hunter2@h.example:1: x\n",
        "proxy:\n  users: {bob: *hunter2}\n",
        "proxy:\n  users:\n    bob: !hunter2\n",
        "proxy:\n  users: {bob:hunter2}\n",
    ],
)
def test_errors_hold_no_secret(text):
    assert "hunter2" not in refusal(text)


def test_anchors_work_but_cannot_multiply_without_bound():
    text = "split_tunnel: &a {rules: [a.example]}\nprofiles:\n  b: {<<: *a, mode: inclusive}\n"
    config = parse_config(text, PATH)
    assert config.profiles["b"].rules == config.active.rules != ()
    layers = (f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 10}]\n" for n in range(9))
    assert "aliases" in refusal("k0: &k0 x\n" + "".join(layers))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_encodings(tmp_path, encoding):
    path = tmp_path / "config.yaml"
    path.write_bytes(f"{RULES}  - bücher.example\n".replace("\n", "\r\n").encode(encoding))
    profile = load_config(path).active
    assert (profile.rules[0].text, profile.lines) == ("xn--bcher-kva.example", (3,))


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_is_written_with_the_encoding_and_mark_that_it_had(encoding, mark):
    data = f"{mark}# bücher\n".encode(encoding)
    read = source.decode_source(data, PATH)
    assert (read.text, read.encode(PATH)) == ("# bücher\n", data)


def test_unreadable_files(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_bytes(b"version: 1\n# caf\xe9\n")
    with pytest.raises(ConfigError, match=r"config\.yaml:2: .*UTF-8"):
        load_config(path)
    path.write_bytes(b"#" * (source.MAX_FILE_BYTES + 1))
    with pytest.raises(ConfigError, match="at most 16 MiB"):
        load_config(path)
    with pytest.raises(ConfigError, match="cannot be read"):
        load_config(tmp_path)
