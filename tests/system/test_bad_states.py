"""A start or a reload that fails changes nothing, and `down` undoes one that was cut short."""

import itertools
import re
import signal
import socket
import sys

import pytest

from tests.lab.clients import route_of
from tests.lab.machine import need, need_tun
from tests.lab.probe import held, knock
from tests.lab.program import PROGRAM

GATEWAY = {"enabled": True, "offload": True}

# Runs the daemon, and kills it after the given number of changes to the system.
CUT_SHORT = """
import os, pathlib, signal, sys
from turnout.firewall.journal import Journal
from turnout.firewall.nftables import Nftables
from turnout.daemon import console, main
from turnout.tun import routes_linux

left = int(sys.argv[1])

def counted(owner, name, counts=lambda *_: True):
    step = getattr(owner, name)
    def run(*arguments, **options):
        global left
        result = step(*arguments, **options)
        left -= counts(*arguments)
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    setattr(owner, name, run)

counted(Journal, "_save")
counted(Nftables, "apply")
counted(routes_linux, "ensure")
counted(pathlib.Path, "write_text", lambda path, *_: path.parent.name in ("lan0", "all"))
console.announce = lambda *_: os._exit(0)
main.run(pathlib.Path(os.environ["TURNOUT_CONFIG"]), False)
"""


@pytest.mark.timeout(300)
def test_down_undoes_a_start_that_was_killed_at_any_step(turnout, lab):
    need_tun()
    lab.host.run(need("nft"), "add table inet theirs; add chain inet theirs kept")
    lab.host.ip("rule add fwmark 7 table 7")
    before = lab.host.state()
    for steps in itertools.count(1):
        turnout.configure(nodes=[], kill_switch="lockdown", gateway=GATEWAY | {"lan": ["lan0"]})
        result = lab.host.attempt(sys.executable, "-c", CUT_SHORT, steps, env=turnout.env)
        assert result.returncode in (0, -signal.SIGKILL), result.stderr
        turnout.config.write_text("not: [valid")
        turnout("down")
        assert lab.host.state() == before, steps
        if result.returncode == 0:
            break
    assert steps > 5
    turnout("down")
    assert lab.host.state() == before


def test_missing_privileges_are_named_and_nothing_changes(turnout, lab):
    before = lab.host.state()
    for capability, settings in (
        ("net_admin", {"gateway": GATEWAY}),
        ("net_raw", {"kill_switch": "lockdown"}),
    ):
        turnout.configure(nodes=[], **settings)
        without = need("setpriv"), f"--bounding-set=-{capability}", f"--inh-caps=-{capability}"
        result = lab.host.attempt(*without, PROGRAM, "run", env=turnout.env)
        assert result.returncode == 1 and f"CAP_{capability.upper()}" in result.stderr
        assert "Traceback" not in result.stderr
        assert lab.host.state() == before and not (turnout.state / "undo.json").exists()


def test_a_second_instance_is_refused_and_the_first_goes_on(turnout, lab):
    bank, news = lab.site("bank.example"), lab.site()
    client = turnout.serve("gateway", bank.name, nodes=["socks"], kill_switch="on", gateway=GATEWAY)
    flows = client.connect(bank.name), client.connect(news.v4)
    other = lab.folder / "other.yaml"
    other.write_text(
        "{proxy: {socks_port: false, http_port: false}, dns: {port: 1054}, kill_switch: on}"
    )
    elsewhere = {"TURNOUT_CONFIG": str(other), "TURNOUT_STATE": str(lab.folder / "other")}

    def state():
        return lab.host.state() | {"pids": lab.host.pids()}

    before = state()
    for env in (turnout.env, elsewhere):
        result = lab.host.attempt(PROGRAM, "run", env=env)
        assert result.returncode == 1 and "another Turnout" in result.stderr
        assert state() == before
        assert [route_of(each) for each in flows] == ["direct", "socks"]
    assert turnout.status()["kernel"]["guard"]


def test_a_failed_reload_or_start_leaves_the_old_protection(turnout, lab):
    bank, news = lab.site("bank.example"), lab.site()
    client = turnout.serve("gateway", bank.name, nodes=["socks"], kill_switch="on", gateway=GATEWAY)
    flows = client.connect(bank.name), client.connect(news.v4)
    taken = lab.host.socket(socket.AF_INET)
    taken.bind(("127.0.0.1", 1055))
    taken.listen()

    def state():
        """Without timeouts: an entry that is written again gets only the time it had left."""
        found = lab.host.state()
        return found | {"firewall": [re.sub(r"timeout \w+", "", row) for row in found["firewall"]]}

    before = state()

    def unchanged():
        assert state() == before and set(held(lab.host)) == {bank.v4}
        assert [route_of(each) for each in flows] == ["direct", "socks"]
        assert [client.route(bank.name), client.route(news.v4)] == ["direct", "socks"]

    # This one fails last of all: the firewall has changed, and the journal cannot be written.
    journal = turnout.state / "undo.json"
    journal.rename(aside := lab.folder / "undo.json")
    (journal / "in the way").mkdir(parents=True)
    opened = {"nodes": ["socks"], "mode": "inclusive", "kill_switch": "off"}
    turnout.configure("bank.example -> block", **opened, gateway=GATEWAY | {"lan": ["lan0"]})
    result = turnout.attempt("reload")
    assert result.returncode == 1 and "undo.json" in result.stderr
    unchanged()
    journal.rename(lab.folder / "obstacle")
    aside.rename(journal)

    turnout.configure("bank.example -> block", **opened, dns={"port": 1055})
    result = turnout.attempt("reload")
    assert result.returncode == 1 and "1055" in result.stderr
    unchanged()

    turnout.kill()
    assert turnout.attempt("run").returncode == 1
    knock(lab.host, *news.addresses)
    assert not lab.wire.to(*news.addresses)
