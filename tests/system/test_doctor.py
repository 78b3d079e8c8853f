"""`turnout doctor` on a machine with real obstacles."""

import base64
import json
import re
import shutil
import socket
from contextlib import closing

import pytest

from tests.lab.machine import need, need_tun
from tests.lab.program import PROGRAM
from tests.nodes.test_wg_quick import FILE
from tests.sing_box_server import folder_with_sing_box
from turnout.config.loader import parse_config
from turnout.config.source import Source, write_source
from turnout.core.errors import Failure
from turnout.firewall import libnftables, nft_queue
from turnout.service import doctor_linux
from turnout.service.doctor_linux import Ruleset
from turnout.storage.sealing import Key, Kind
from turnout.upstream.engine import installed
from turnout.upstream.engine.sing_box_child import SING_BOX
from turnout.upstream.engine.xray_child import XRAY_BINDINGS

GATEWAY = {"enabled": True}
NODES = [("home", "socks5://127.0.0.1:9")]
FIREWALL = """
table inet other {
  chain zones { iifname "wan*" accept; }
  chain pre { type filter hook prerouting priority 10
    meta nfproto ipv6 fib saddr . mark . iif oif missing drop; }
  chain in { type filter hook input priority 10
    ct state vmap { established : accept, invalid : drop }
    iif lo accept; tcp dport 22 accept; jump zones; counter reject; }
  chain through { type filter hook forward priority 0; policy drop; }
  chain out { type filter hook output priority 0; policy drop; udp dport 53 accept; }
}
"""


@pytest.fixture(autouse=True)
def gateway_parts():
    need("nft")
    need_tun()


def findings(turnout, check, *wrapper):
    done = turnout._lab.host.attempt(*wrapper, PROGRAM, "doctor", "--json", env=turnout.env)
    report = json.loads(done.stdout)
    assert done.returncode == any(each["level"] == "problem" for each in report["findings"])
    assert report["ok"] == (done.returncode == 0)
    return [each for each in report["findings"] if each["check"] == check]


def levels(found):
    return [each["level"] for each in found]


def test_a_sound_machine_passes_and_stays_as_it_was(lab, turnout):
    turnout.configure(nodes=NODES, gateway=GATEWAY, kill_switch="on")
    before = lab.host.state()
    assert "Nothing in the way" in turnout("doctor")
    assert lab.host.state() == before


def test_each_firewall_obstacle_is_named_and_its_fix_clears_it(lab, turnout):
    turnout.configure(nodes=NODES, gateway=GATEWAY | {"offload": False, "lan": ["lan0"]})
    lab.host.run("nft", "-f", "-", stdin=FIREWALL)
    found = findings(turnout, "firewall")
    assert levels(found) == ["problem"] * 4
    causes = " ".join(each["cause"] for each in found)
    for words in ("offload: false", "hosts' DNS", "forwarding from lan0", "output", "fib"):
        assert words in causes
    for each in found:
        lab.host.run("sh", "-c", re.search("`(nft .*)`", each["fix"])[1])
    assert findings(turnout, "firewall") == []


def test_a_firewall_that_breaks_nothing_in_use_is_only_a_warning(lab, turnout):
    turnout.configure(nodes=NODES, gateway=GATEWAY)
    lab.host.run("nft", "-f", "-", stdin=FIREWALL + "delete chain inet other out\n")
    assert levels(findings(turnout, "firewall")) == ["warning"]


def test_rules_that_outrank_ours_and_marks_in_our_byte(lab, turnout):
    turnout.configure(nodes=NODES, gateway=GATEWAY)
    lab.host.ip(
        "route add default dev eth0 table 9",
        "rule add priority 1 not fwmark 51820 table 9",
        "rule add priority 2 to 10.9.0.0/16 table 9",
        "rule add priority 2 fwmark 0x80000/0xff0000 table 9",
        "rule add priority 2 table 10",
        "rule add priority 3 table 9",
        "rule add priority 6000 fwmark 0x6d6f6c65 table 9",
    )
    rules = "table ip vpn { chain c { ct mark set ct mark or 0x2000000; meta mark set 7; }; }"
    lab.host.run("nft", rules)
    routing = findings(turnout, "routing")
    assert [(each["level"], each["cause"].split()[2]) for each in routing] == [
        ("problem", "1"),
        ("warning", "2"),
    ]
    marks = [re.search(r"0x\w+", each["cause"])[0] for each in findings(turnout, "marks")]
    assert marks == ["0x6d6f6c65", "0x2000000"]


def test_a_broken_configuration_does_not_stop_the_other_checks(lab, turnout):
    turnout.config.write_text("gateway:\n  enabld: true\n")
    lab.host.run("nft", "-f", "-", stdin=FIREWALL)
    done = turnout.attempt("doctor")
    assert done.returncode == 1
    assert f"{turnout.config}:2" in done.stdout
    assert "inet other out" in done.stdout


def test_busy_ports_and_missing_links(lab, turnout):
    turnout.configure(nodes=NODES, gateway=GATEWAY | {"lan": ["eth7"]})
    lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM).bind(("127.0.0.1", 1053))
    assert ["dns.port" in each["cause"] for each in findings(turnout, "ports")] == [True]
    assert ["eth7" in each["cause"] for each in findings(turnout, "lan")] == [True]


def test_missing_privileges_matter_only_to_the_gateway(turnout):
    powerless = need("setpriv"), "--bounding-set=-net_admin,-net_raw", "--inh-caps=-all"
    turnout.configure(nodes=NODES, gateway=GATEWAY)
    assert levels(findings(turnout, "privileges", *powerless)) == ["problem"]
    turnout.configure(nodes=NODES)
    assert levels(findings(turnout, "privileges", *powerless)) == ["warning"]


def test_no_tun_device_an_old_kernel_and_a_firefox_policy(lab, turnout):
    turnout.configure(nodes=NODES, gateway=GATEWAY)
    policy = json.dumps({"policies": {"DNSOverHTTPS": {"Enabled": True}}})
    etc = lab.folder / "etc"
    (etc / "firefox/policies").mkdir(parents=True)
    (etc / "firefox/policies/policies.json").write_text(policy)
    script = (
        f"mount -t tmpfs none /dev/net; mount -t overlay none -o lowerdir={etc}:/etc /etc; "
        'exec setarch --uname-2.6 "$@"'
    )
    for check in ("tun", "kernel", "dns"):
        found = findings(turnout, check, need("unshare"), "-m", "sh", "-ec", script, "sh")
        assert levels(found) == ["problem"], check


def test_a_local_forwarder_is_named(lab, turnout):
    turnout.configure(nodes=NODES, gateway=GATEWAY)
    forwarder = shutil.copy(need("sleep"), lab.folder / "dnscrypt-proxy")
    lab.host.spawn(forwarder, "60", log=lab.folder / "forwarder.log", ready=lambda: True)
    assert [each["cause"].split()[0] for each in findings(turnout, "dns")] == ["dnscrypt-proxy"]


def test_a_wireguard_mtu_must_fit_the_uplink(lab, turnout):
    key = base64.b64encode(bytes(range(32))).decode()
    (lab.folder / "office.conf").write_text(
        f"[Interface]\nPrivateKey = {key}\nAddress = 10.8.0.2/32\nMTU = 1420\n"
        f"[Peer]\nPublicKey = {key}\nEndpoint = 192.0.2.9:51820\nAllowedIPs = 0.0.0.0/0\n"
    )
    turnout.configure(nodes=[("office", "office.conf")], gateway=GATEWAY)
    assert findings(turnout, "mtu") == []
    lab.host.ip("link set eth0 mtu 1400")
    assert ["MTU = 1340" in each["fix"] for each in findings(turnout, "mtu")] == [True]


def test_a_running_daemon_is_no_obstacle_and_a_dead_one_is(turnout):
    turnout.configure(nodes=["socks"], gateway=GATEWAY, kill_switch="on")
    turnout.start()
    assert "Nothing in the way" in turnout("doctor")
    turnout.kill()
    (found,) = findings(turnout, "kill-switch")
    assert "closed" in found["cause"]
    assert "turnout down" in found["fix"]
    turnout("down")
    assert findings(turnout, "kill-switch") == []


def test_a_missing_key_is_no_mistake_in_the_file(turnout):
    key = Key.new(Kind.PASSPHRASE, b"correct horse")
    write_source(turnout.config, Source("{}\n", key=key), overwrite=True)
    (found,) = findings(turnout, "config")
    assert "--passphrase-file" in found["fix"] and "correct the file" not in found["fix"]


@pytest.mark.parametrize("engine", [XRAY_BINDINGS, SING_BOX], ids=lambda engine: engine.name)
def test_either_engine_stands_in_for_a_wireguard_link(engine, monkeypatch, tmp_path):
    (tmp_path / "office.conf").write_text(FILE)
    node = parse_config("nodes: {office: office.conf}\n", tmp_path / "config.yaml").nodes["office"]
    monkeypatch.setenv("PATH", str(folder_with_sing_box(tmp_path)), prepend=":")
    monkeypatch.setattr(installed, "ENGINES", (engine,))
    assert f"{engine.name} stands in" in doctor_linux._no_wireguard_link("office", node).cause


def test_conntrack_zones_and_helpers_are_pointed_out(lab, turnout):
    turnout.configure(nodes=NODES, gateway=GATEWAY)
    zoned = "table inet other { chain raw { tcp dport 21 ct zone set 5; }; }"
    lab.host.run("nft", zoned)
    (found,) = findings(turnout, "conntrack")
    assert "inet other raw sets a conntrack zone" in found["cause"]
    # As JSON, since a kernel may be built with no helper.
    place = {"family": "inet", "table": "other"}
    rule = place | {"chain": "in", "expr": [{"ct helper": "ftp-standard"}]}
    ruleset = Ruleset([{"chain": place | {"name": "in"}}, {"rule": rule}])
    assert [len(list(ruleset.setting(what))) for what in ("helper", "zone")] == [1, 0]


def test_an_nftables_that_cannot_parse_owned_tables_is_called_old(lab, monkeypatch):
    with lab.host.entered(), closing(libnftables.Nft()) as nft:
        nft.require_owned_tables()
        assert nft.run("list tables") == ""
        monkeypatch.setattr(libnftables, "OWNED", "flags unheardof;")
        with pytest.raises(Failure, match=r"0\.9\.9 or later"):
            nft.require_owned_tables()


def test_a_kernel_that_cannot_queue_packets_is_named(lab, monkeypatch):
    def refuse(_body):
        raise libnftables.NftError("nftables: No such file or directory")

    with lab.host.entered(), closing(libnftables.Nft()) as nft:
        assert nft_queue.missing_modules(nft) is None
        assert nft.run("list tables") == ""
        monkeypatch.setattr(nft, "check_table", refuse)
        unknown = nft_queue._NFQUEUE_TARGET.replace(b"NFQUEUE", b"NOQUEUE")
        monkeypatch.setattr(nft_queue, "_NFQUEUE_TARGET", unknown)
        assert "xt_NFQUEUE" in nft_queue.missing_modules(nft)
        monkeypatch.setattr(nft_queue, "_CONFIGURE_QUEUE", 0x7F00)  # no such subsystem
        assert nft_queue.missing_modules(nft) == "nfnetlink_queue"
