"""`undo`, and the commands for one rule, with no daemon."""

import os
import subprocess

import pytest


def test_a_rule_that_is_off_is_listed_but_not_exported(cli):
    cli.configure("a.example -> block", "b.example -> block", more="  mode: inclusive\n")
    cli("st", "off", "a.example")
    assert "off1" in cli("st", "list").stdout
    exported = cli("export", "sing-box").stdout
    assert "b.example" in exported and "a.example" not in exported
    assert "Took back: Switched off rule 1" in cli("undo").stdout
    assert "no change to take back" in cli("undo", status=1).stderr


@pytest.mark.parametrize(("typed", "left"), [(b"n\n", 1), (b"y\n", 0)])
def test_clear_asks_at_a_terminal(cli, typed, left):
    cli.configure("a.example")
    ours, theirs = os.openpty()
    with open(ours, "r+b", 0) as terminal, open(theirs, "r+b", 0) as end:
        terminal.write(typed)
        cli.start("st", "clear", stdin=end, stderr=end, stdout=subprocess.DEVNULL).wait(120)
    assert len(cli.rules()) == left
