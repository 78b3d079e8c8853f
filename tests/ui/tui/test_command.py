"""The real `turnout tui`, in a pseudo-terminal."""

import os
import re
import select
import subprocess
import sys

import pytest

from tests.lab.machine import TIMEOUT

pty = pytest.importorskip("pty")
COMMAND = sys.executable, "-m", "turnout", "tui"


def colours_in(drawn):
    codes = {code for found in re.findall(rb"\x1b\[([\d;]*)m", drawn) for code in found.split(b";")}
    return {int(code) for code in codes if code and int(code) >= 30} - {39, 49}


@pytest.mark.parametrize("no_colour", [False, True])
def test_it_edits_the_named_file_in_16_colours_or_none(home, no_colour):
    other = home.folder / "other.yaml"
    home.configure("a.example")
    other.write_text(home.config.read_text())
    env = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    env |= {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"} | (
        {"NO_COLOR": "1"} if no_colour else {}
    )
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    child = subprocess.Popen([*COMMAND, "--config", other], env=env, **streams)
    drawn = b""

    def answer(awaited, keys):
        nonlocal drawn
        while awaited not in drawn:
            assert select.select([ours], [], [], TIMEOUT)[0], drawn
            drawn += os.read(ours, 65536)
        os.write(ours, keys)

    try:
        answer(b"not running", b"3")
        answer(b"a.example", b"ab.exampx\x7fle\t\r")
        answer(b"Added rule 2", b"q")
        answer(b"\x1b[?1049l", b"")  # back from the alternate screen
        assert child.wait(TIMEOUT) == 0
    finally:
        child.kill()
        os.close(ours)
        os.close(theirs)
    assert "b.example -> block" in other.read_text() and home.rules() == ["a.example"]
    colours = colours_in(drawn)
    assert bool(colours) != no_colour and not colours & {38, 48}
    assert re.search(rb"\x1b\[(\d+;)*7[;m]", drawn)  # the cursor's row, in reverse


@pytest.mark.parametrize(
    ("option", "status", "cause"), [((), 1, "needs a terminal"), (("--json",), 2, "no JSON")]
)
def test_it_says_why_it_cannot_start(home, option, status, cause):
    done = subprocess.run([*COMMAND, *option], input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "") and cause in done.stderr
