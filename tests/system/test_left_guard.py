"""`status` reports a kill switch that a daemon with another state folder left closed."""

import json

from tests.lab.machine import need
from tests.lab.program import PROGRAM, Turnout

OPEN_IT = "`sudo turnout down` opens the network"


def without_root(lab, turnout, *argv):
    powerless = need("setpriv"), "--bounding-set=-net_admin,-net_raw", "--inh-caps=-all"
    return lab.host.attempt(*powerless, PROGRAM, *argv, env=turnout.env)


def test_status_reports_it_until_the_network_is_opened(turnout, lab):
    other = Turnout(lab)
    other.env["TURNOUT_STATE"] = str(lab.folder / "other")
    other.serve("gateway", mode="inclusive", nodes=[], kill_switch="on")
    for asked in (turnout.attempt("status"), without_root(lab, turnout, "status")):
        assert "not running" in asked.stderr and OPEN_IT not in asked.stderr  # its daemon runs
    other.kill()

    for asked, known in (
        (turnout.attempt("status", "--json"), "closed"),
        (without_root(lab, turnout, "status", "--json"), "possible"),
    ):
        assert asked.returncode == 1 and OPEN_IT in asked.stderr
        assert json.loads(asked.stdout)["leftover_guard"] == known

    turnout.serve("socks", mode="inclusive", nodes=[])
    for asked in (turnout.attempt("status"), without_root(lab, turnout, "status")):
        assert "off, but an earlier Turnout's is still closed" in asked.stdout
        assert OPEN_IT in asked.stderr
    assert (turnout.status()["kill_switch"], turnout.status()["leftover_guard"]) == (
        "off",
        "closed",
    )

    other("down")
    assert turnout.status()["leftover_guard"] is None
    assert OPEN_IT not in turnout.attempt("status").stderr
    turnout.stop()
    assert OPEN_IT not in without_root(lab, turnout, "status").stderr


def test_a_crash_with_the_switch_off_leaves_none(turnout):
    turnout.serve("gateway", mode="inclusive", nodes=[], kill_switch="off")
    assert turnout.status()["leftover_guard"] is None
    turnout.kill()
    assert turnout.attempt("status", "--json").stdout == ""
