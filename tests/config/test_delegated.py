"""A user who edits the file through the daemon learns no secret and gains no right."""

import pytest

from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.redaction import Redacted, accept_edit
from turnout.config.source import STARTER

WIREGUARD = f"""[Interface]
PrivateKey = {"A" * 42}E=
Address = 10.0.0.2/32
[Peer]
PublicKey = {"B" * 42}E=
AllowedIPs = 0.0.0.0/0
Endpoint = 192.0.2.1:51820
"""
TEXT = """\
# Mine. The router's password is SECRET0
proxy:
  socks_port: 1081  # for the browser
  users:
    ann: "SECRET1, with # signs"
    mode: SECRET2
    # bob: SECRET3 and more
dns:
  direct: [tls://dns.example, 'https://dns.example/SECRET4']
control: {users: [alice]}
kill_switch: off
nodes:
  home: trojan://SECRET5@192.0.2.1:443#My home  # the fast one
  office: wg0.conf
  # old: trojan://SECRET6@192.0.2.2:443
subscriptions:
  paid: {url: "https://panel.example/SECRET7", every: 1h}
lists:
  ads: https://lists.example/SECRET8
  work: work.txt
groups:
  both: [home, office]
split_tunnel:
  mode: inclusive
  rules:
    - bank.example
    - port: 443
    - {value: 192.0.2.0/24, type: cidr}
"""


@pytest.fixture
def running(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("TURNOUT_CONFIG", str(tmp_path / "config.yaml"))
    (tmp_path / "wg0.conf").write_text(WIREGUARD)
    return parse_config(TEXT, tmp_path / "config.yaml")


def shown(text, running):
    hidden = Redacted(text, running.path).text
    assert "SECRET" not in hidden
    return hidden


def edit(running, old, new, on_disk=TEXT):
    text = shown(on_disk, running)
    assert old in text
    return accept_edit(text.replace(old, new), on_disk, running)[0]


def test_only_the_secrets_are_hidden(running):
    changed = set(shown(TEXT, running).splitlines()) - set(TEXT.splitlines())
    assert len(changed) == TEXT.count("SECRET")
    assert "  home: <secret nodes.home>  # the fast one" in changed
    assert Redacted(STARTER, running.path).text == STARTER


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("bank.example", "shop.example"),
        ("  ads:", "  adverts:"),
        ("  ads:", "  # ads:"),
        ("  # old:", "  old:"),
        ("  office: wg0.conf\n", "  office: wg0.conf\n  new: socks5://192.0.2.3:1080\n"),
        ("kill_switch: off", "kill_switch: on"),
    ],
)
def test_an_edit_changes_nothing_else(running, old, new):
    assert edit(running, old, new) == TEXT.replace(old, new)
    shown(TEXT.replace(old, new), running)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("kill_switch:", "kill_swich:"),
        ("proxy:", "prxy:"),
        ("  users:\n", "  user:\n"),
        ("subscriptions:", "subscription:"),
        ("lists:", "list:"),
        ("  office:", "\toffice:"),
        ("  home:", "     home:"),
        ("    mode: ", "   mode: "),
        ("[home, office]", "[home, office"),
        ("every: 1h}", "every: 1h"),
        ("- bank.example", "- *.bank.example"),
        ("kill_switch: off\n", "kill_switch: off\nkill_switch: off\n"),
        ("kill_switch: off\n", "kill_switch: off\ntypo: [\n"),
    ],
)
def test_a_broken_file_is_repaired(running, good, bad):
    assert edit(running, bad, good, on_disk=TEXT.replace(good, bad)) == TEXT


@pytest.mark.parametrize(
    "text",
    [
        "proxy: {users: {ann: SECRET}",
        '{"proxy": {"users": {"ann": "SECRET"}}}',
        "proxy:\n  users: [ann:SECRET]",
        "proxy:\n  users: {ann:SECRET}",
        "proxy:\n  users:\n    ann: &SECRET\n",
        "proxy:\n  users:\n    ann: *SECRET\n",
        "proxy:\n  users:\n    ann: !SECRET\n",
        "proxy:\n  users:\n    ann: #SECRET\n",
        "proxy:\n  users:\n    ann: SECRET: SECRET\n",
        "proxy:\n  users:\n    ann: >-\n      SECRET\n",
        "proxy:\n  users:\n    <<: {ann: SECRET}\n    ann: other\n",
        "proxy:\n  ann: SECRET\n",
        "# proxy:\n#   users:\n#     ann: two SECRET words\n",
        "selected: 'a\nproxy:\n  users:\n    ann: SECRET'\n",
        "nodes:\n  home: SECRET@192.0.2.1:443\n",
        "nodes:\n  home trojan://SECRET@192.0.2.1:443\n  a: b\n",
        "trojan://SECRET@192.0.2.1:443: x\n",
        "split_tunnel:\n  rules: [trojan://SECRET@192.0.2.1]\n",
        "[Interface]\nPrivateKey = SECRET\n",
        "# PrivateKey = SECRET\n",
        "lists: {ads: https:/lists.example/SECRET}",
        "dns: {direct: [https//dns.example/SECRET]}",
    ],
)
def test_a_secret_in_the_wrong_place_stays_hidden(running, text):
    shown(text, running)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("bank.example", "<secret nodes.home>"),
        ("bank.example", "<secret proxy.users.mode>"),
        ("work.txt", "<secret subscriptions.paid.url>"),
        ("work.txt", "https://mine.example/<secret proxy.users.mode>"),
        ("<secret subscriptions.paid.url>", "<secret nodes.home>"),
        ("# for the browser", "# <secret proxy.users.mode>"),
        ("# for the browser", "# https://mine.example/<secret proxy.users.mode>"),
        ("<secret proxy.users.mode>\n", "&a <secret proxy.users.mode>\nselected: *a\n"),
        ("<secret nodes.home>", "<secret nodes.gone>"),
    ],
)
def test_a_secret_cannot_be_moved_to_where_it_shows(running, old, new):
    with pytest.raises(ConfigError, match=r"config\.yaml:\d+: <secret ") as refusal:
        edit(running, old, new)
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("work.txt", "other.txt"),
        ("work.txt", "wg0.conf"),
        ("work.txt", "{path: wg0.conf}"),
        ("wg0.conf", "work.txt"),
        ("kill_switch: off", "geosite: work.txt"),
        ("1081", "1082"),
        ("  socks_port: 1081", "  allow: [0.0.0.0/0]\n  address: 0.0.0.0\n  socks_port: 1081"),
        ("dns:\n", "dns:\n  port: 5353\n"),
        ("[alice]", "[alice, bob]"),
        ("control: {users: [alice]}\n", ""),
    ],
)
def test_files_listeners_and_users_are_roots(running, old, new):
    with pytest.raises(ConfigError, match=r"only root may .* `sudo turnout config edit`"):
        edit(running, old, new)


def test_what_root_wrote_beside_a_typo_is_kept(running):
    meant = TEXT.replace("1081", "1082").replace("work.txt", "other.txt")
    assert edit(running, "kill_swich", "kill_switch", meant.replace("switch", "swich")) == meant
