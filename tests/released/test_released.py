"""Today's program opens all that a released one wrote, and finds the same values in it."""

import json
import re
import shutil
import socket
from pathlib import Path

import pytest

from tests.lab.clients import REFUSED, Client, SocksClient
from tests.lab.machine import need, need_tun
from tests.lab.plan import DIRECT_RESOLVER, LAN_HOST, TUNNEL_RESOLVER

HERE = Path(__file__).parent
PASSPHRASE = {"TURNOUT_PASSPHRASE": "fake passphrase"}
FOLDERS = {
    "plain": ("plain", {}),
    "passphrase": ("passphrase", PASSPHRASE),
    "exported key": ("passphrase", {"TURNOUT_KEY_FILE": str(HERE / "exported.key")}),
    "key file": ("key-file", {"TURNOUT_KEY_FILE": str(HERE / "fake.key")}),
}
TRAVEL = ["news.example", "10.8.0.0/16 -> office"]
NODES = {
    "home": "socks5://fake:fake@203.0.113.11:1080",
    "office": {"wg_quick": next(HERE.glob("plain/turnout-node-*")).read_text()},
}


def put_in_place(turnout, folder):
    shutil.copytree(HERE / folder, turnout.config.parent, dirs_exist_ok=True)


def api(turnout, lab, path):
    control = turnout.state / "control.sock"
    url = f"http://localhost/v1/{path}"
    return json.loads(lab.host.run(need("curl"), "-sSf", "--unix-socket", control, url))


def start(turnout, lab):
    need_tun()
    entries = lab.folder / ".local/share/applications"
    entries.mkdir(parents=True)
    for name in ("firefox", "org.example.Mail", "org.example.Other"):
        text = f"[Desktop Entry]\nType=Application\nName={name}\nExec={need('curl')}\n"
        (entries / f"{name}.desktop").write_text(text)
    turnout.start()


def assert_configuration(turnout, lab):
    outline, status = api(turnout, lab, "outline"), turnout.status()
    rules = ["video.example", *TRAVEL, "list:ads -> block", "list:work -> any"]
    assert [(each["rule"], each["until"]) for each in outline["rules"]] == list(
        zip(rules, [4103035825, None, None, None, None], strict=True)
    )
    assert (outline["mode"], outline["selected"]) == ("inclusive", "home")
    assert outline["presets"] == {"fun": ["game", "media"]}
    assert outline["groups"]["any"] == ["home", "paid.oslo", "paid.lima"]
    assert "failover" in outline["nodes"]["any"]
    assert "203.0.113.21:1080" in outline["nodes"]["paid.oslo"]
    assert "203.0.113.22:8080" in outline["nodes"]["paid.lima"]
    assert (status["gateway"], status["kill_switch"]) == (True, "on")
    assert [(each["kind"], each["port"]) for each in status["listeners"]] == [
        ("socks", 1081),
        ("dns", 1053),
    ]
    shared = json.loads(turnout("profile", "export", "travel", "--with-nodes", "--json"))
    assert (shared["mode"], shared["rules"], shared["nodes"]) == ("inclusive", TRAVEL, NODES)
    assert json.loads(turnout("list", "show", "ads", "--json"))["every"] == 12 * 3600

    names = "intranet.example", "a.example", "news.example", "a.corp.example"
    work, *others = map(
        json.loads, (turnout("explain", n, "--no-resolve", "--json") for n in names)
    )
    assert work["rule_text"] == "list:work -> any"
    for each, server in zip(
        others, (DIRECT_RESOLVER, TUNNEL_RESOLVER, "198.51.100.53"), strict=True
    ):
        assert server in each["resolver"]
    site = lab.site()
    assert (
        SocksClient(lab.host, port=1081, login=("ann", "fake-password")).route(site.v4) == "direct"
    )
    assert SocksClient(lab.host, port=1081, login=("ann", "other")).route(site.v4) == REFUSED
    assert Client(lab.lan).route(site.v4) == "direct"


def assert_state(turnout, lab):
    names = api(turnout, lab, "usage")["names"]
    assert names == {"shop.example": {"flows": 3, "unmatched": 3}}
    favourites = {app["id"] for app in api(turnout, lab, "apps")["apps"] if app["favourite"]}
    assert favourites == {"firefox", "org.example.Mail"}
    assert turnout.status()["kernel"]["bypass_addresses"] == 1
    assert turnout.explain("198.51.100.2")[0]["name"] == "shop.example"


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_configuration_and_its_state(turnout, lab, kind):
    folder, key = FOLDERS[kind]
    put_in_place(turnout, folder)
    if key:
        assert "it is encrypted" in turnout.attempt("check").stderr
    turnout.env |= key
    start(turnout, lab)
    assert_state(turnout, lab)
    assert_configuration(turnout, lab)
    assert [each["action"] for each in turnout.explain("ads.example", "tracker.example")] == [
        "block",
        "block",
    ]
    signed_in = f"Authorization: Bearer {(HERE / 'web-token').read_text().strip()}"
    lab.host.run(need("curl"), "-sSf", "-H", signed_in, "http://127.0.0.1:44645/v1/status")
    turnout("config", "decrypt")
    assert turnout.config.read_text() == (HERE / "plain/config.yaml").read_text()


@pytest.mark.parametrize("kind", ["plain", "encrypted"])
def test_a_backup(turnout, lab, kind):
    turnout.env |= PASSPHRASE
    turnout("restore", HERE / f"{kind}.backup")
    assert json.loads(turnout("config", "path", "--json"))["encrypted"] == (kind == "encrypted")
    start(turnout, lab)
    assert_state(turnout, lab)
    assert_configuration(turnout, lab)
    turnout("config", "decrypt")
    assert turnout.config.read_text() == (HERE / "plain/config.yaml").read_text()


def test_a_shared_profile(turnout):
    turnout.configure(nodes=[])
    turnout("profile", "import", HERE / "profile-with-nodes.yaml", "--with-nodes")
    turnout("profile", "import", HERE / "profile.yaml", "--as", "bare")
    for name in ("travel", "bare"):
        shared = json.loads(turnout("profile", "export", name, "--with-nodes", "--json"))
        assert (shared["mode"], shared["rules"], shared["nodes"]) == ("inclusive", TRAVEL, NODES)


def test_the_undo_journal(turnout, lab):
    text = (HERE / "gateway/undo.json").read_text()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespace = lab.host.run("stat", "-Lc%i", "/proc/self/ns/net").strip()
    turnout.state.mkdir()
    journal = turnout.state / "undo.json"
    journal.write_text(
        text.replace("00000000-0000-0000-0000-000000000000 1", f"{boot} {namespace}")
    )
    # Turnout's own links went with the daemon.
    first = {k: value for k, value in json.loads(text)["settings"].items() if "turnout" not in k}
    for key, value in first.items():
        lab.host.sysctl(f"net/{key}", int(value) + 1)
    turnout("down")
    assert {key: lab.host.run("cat", f"/proc/sys/net/{key}").strip() for key in first} == first
    assert not journal.exists()


def test_the_boot_policy(turnout, lab):
    put_in_place(turnout, "passphrase")  # with no key, the guard has only the policy to go by
    shutil.copy(HERE / "gateway/boot-policy.json", turnout.state)
    assert turnout("service", "guard") == "Closed the kill switch.\n"

    def held(name):
        listing = lab.host.run(need("nft"), "list", "set", "inet", "turnout_guard", name)
        return set(re.split(r",\s*", re.search(r"elements = \{ ([^}]*) \}", listing)[1]))

    assert (held("lan_links"), held("uplinks")) == ({'"lan0"'}, {'"eth0"'})
    assert (held("lan4"), held("lan6")) == ({"192.168.50.0/24"}, {"fd00:50::/64"})
    assert held("private4") == {
        *("10.0.0.0/13", "10.9.0.0-10.255.255.255", "100.64.0.0/10", "127.0.0.0/8"),
        *("169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "224.0.0.0/4", "255.255.255.255"),
    }
    assert held("private6") == {"::1", "fc00::/7", "fe80::/10", "ff00::/8"}
    rules = lab.host.run(need("nft"), "list", "table", "inet", "turnout_guard")
    assert all(words in rules for words in ('"bridge"', "nfproto ipv4", "nfproto ipv6"))
    sender = lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sender.sendto(b"?", (LAN_HOST.v4, 9))
    with pytest.raises(PermissionError):
        sender.sendto(b"?", (lab.site().v4, 9))


def test_the_routes_of_exec(turnout, lab):
    site, go = lab.site(), lab.folder / "go"
    script = f"until [ -e {go} ]; do sleep 0.1; done; {need('curl')} -sf {site.v4}"
    command = lab.host.spawn("sh", "-c", script, log=lab.folder / "sh.log", ready=lambda: True)
    started = Path(f"/proc/{command.pid}/stat").read_text().rpartition(")")[2].split()[19]
    text = (HERE / "gateway/exec.json").read_text()
    turnout.state.mkdir()
    (turnout.state / "exec.json").write_text(re.sub(r"\d+,\d+", f"{command.pid},{started}", text))
    assert turnout.serve("gateway", mode="inclusive", nodes=[]).route(site.v4) == "direct"
    go.touch()
    assert command.wait() == 7  # curl could not connect
