import json
import subprocess
from contextlib import nullcontext

import pytest


def test_text_names_the_rule_and_its_line(cli):
    cli.configure("other.example", "ads.example udp port:443 -> block")
    text = cli("explain", "x.ads.example", "--udp", "--port", "443", "--no-resolve").stdout
    assert text.startswith("x.ads.example -> block\n")
    assert f"2: {cli.rules()[1]} ({cli.config}:5)" in text
    assert "error: " in cli("explain", "not a \x1b[2J name", "--no-resolve", status=2).stderr


@pytest.mark.parametrize("running", [False, True])
def test_bad_lines_are_named_and_the_others_answered(cli, running):
    cli.configure("ads.example -> block")
    lines = f"ads.example\r\n\nnot a name\n\udcff\n{'a' * 200_000}\n10.0.0.1"
    with cli.daemon() if running else nullcontext() as daemon:
        done = cli("explain", "-", "--json", "--no-resolve", stdin=lines, status=2)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(a["action"], a["rule"]) for a in answers] == [("block", 1), ("direct", None)]
    assert [line.split(":")[2] for line in done.stderr.splitlines()] == ["3", "4", "5"]
    assert not running or len(daemon.requests) == 3


def test_many_lines_keep_their_order(cli):
    targets = [f"host{number}.example" for number in range(6000)]
    done = cli("explain", "-", "--json", "--no-resolve", stdin="\n".join(targets))
    assert [json.loads(line)["target"] for line in done.stdout.splitlines()] == targets


def test_a_line_is_answered_before_the_input_ends(cli):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with cli.start("explain", "-", "--json", "--no-resolve", **pipes) as process:
        process.stdin.write(b"10.0.0.1\n")
        assert json.loads(process.stdout.readline())["reason"] == "private"


def test_notes_name_the_flag_that_would_settle_them(cli):
    cli.configure("app:curl -> block", "192.0.2.0/24 -> block")
    text = cli("explain", "a.example", "--no-resolve").stdout
    assert "with --ip." in text and "with --app." in text
    assert "--" not in " ".join(cli.json("explain", "a.example", "--no-resolve")["notes"])
