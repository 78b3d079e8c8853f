"""The harness runs, and its route check can fail. Nothing here depends on speed."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="network namespaces need root on Linux"
)

CONFIG = """
nodes: {home: "socks5://192.0.2.1:1080"}
lists: {ads: ads.txt}
split_tunnel:
  rules: [bank.example, "list:ads -> block", "port:5000-6000 -> block", "app:game -> direct"]
"""


def test_a_run_with_the_users_rules_writes_a_table_json_and_a_chart(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "ads.txt").write_text("ads.example\ntrack.example\n192.0.2.0/25\n192.0.2.200\n")
    command = [sys.executable, "-m", "bench", "--only", "socks-rules", "--markdown"]
    command += ["--contenders", "turnout", "sing-box", "--rounds", "2", "--seconds", "0.02"]
    for option, name in {"--config": "config.yaml", "--json": "out", "--chart": "chart"}.items():
        command += [option, tmp_path / name]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])

    assert done.returncode == 0, done.stdout + done.stderr
    assert "would catch the benchmark's own flows" in done.stderr
    assert "your 3 rules" in done.stdout and "| sing-box |" in done.stdout
    scenario = json.loads((tmp_path / "out").read_text())["scenarios"]["socks-rules"]
    for contenders in scenario["loads"].values():
        for series in (contenders["turnout"], contenders["sing-box"]):
            assert len(series["samples"]) == 2 and series["ok"]
            assert (series["failed"], series["misrouted"]) == (0, 0)
    assert all(target["value"] for target in scenario["targets"])
    assert "sing-box" in ElementTree.parse(tmp_path / "chart").getroot().itertext()


def test_wrong_routes_failures_and_absent_peers_meet_no_target():
    from bench.arena import FAR, Arena, Load, Options
    from bench.results import RATE, Result
    from bench.traffic import BARE, PLAIN, SING_BOX, TURNOUT

    versions = {"turnout": "1", "bare": "1", "sing-box": None}
    tunnelled = replace(FAR, title="tunnelled", route="relayed")
    loads = [Load("direct", "rate"), tunnelled, Load("closed", "rate", port=9)]
    result, uncaptured = Result("", ""), Result("", "")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as exits:
        arena = Arena(Path(folder), Options(1, 0.02, list(versions), versions), exits)
        arena.race(result, PLAIN, [TURNOUT, SING_BOX, BARE], loads)
        # The load expects a gateway, and this Turnout captures nothing.
        gateway = replace(PLAIN, gateway=True)
        arena.race(uncaptured, gateway, [replace(TURNOUT, setup=PLAIN)], loads, FAR)

    assert result.ratio("direct", RATE, "bare") and not result.problems
    assert result.series("direct", SING_BOX).note == "absent"
    assert result.ratio("direct", RATE, "sing-box") is None
    assert result.series("tunnelled", TURNOUT).misrouted and result.series("closed", TURNOUT).failed
    assert result.figure("tunnelled", RATE) is result.figure("closed", RATE) is None
    assert "missed the node" in uncaptured.problems[0]


def test_the_scaling_run_prints_a_row_for_each_kind_of_work():
    command = [sys.executable, "-m", "bench.scaling", "--only", "udp", "--scale", "0.01"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert "| opening UDP mappings | 5 → 50 |" in done.stdout
