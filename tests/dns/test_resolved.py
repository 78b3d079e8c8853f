"""A stand-in for resolvectl records what it is asked, in namespaces with a /run of their own."""

import os
import subprocess
import sys

import pytest

from tests.lab.machine import need

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

PRELUDE = """
import asyncio, ctypes, os, socket
from turnout.dns import resolved_linux as resolved

def listen(path=resolved.RESOLVED_SOCKET):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return socket.create_server(path, family=socket.AF_UNIX)

def act():
    asyncio.run(resolved.claim("turnout0", "198.19.255.242"))
    asyncio.run(resolved.flush_caches())
"""


def run(folder, code, ending=""):
    """What the stand-ins were asked, and what was logged."""
    record = folder / "record"
    record.touch()
    for name in ("resolvectl", "nscd"):
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> {record}\n{ending}\n')
        (folder / name).chmod(0o755)
    script = f'mount -t tmpfs none /run; PATH={folder} exec "$@"'
    command = [need("unshare"), "-mn", "sh", "-ec", script, "sh", sys.executable, "-c"]
    done = subprocess.run([*command, PRELUDE + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return record.read_text().splitlines(), done.stderr


def test_our_link_takes_every_name_and_both_caches_are_flushed(tmp_path):
    asked, _ = run(tmp_path, "held = listen(), listen('/run/nscd/socket'); act()")
    assert {"resolvectl domain turnout0 ~.", "resolvectl dnsovertls turnout0 no"} < set(asked)
    assert asked[-3:] == [
        "resolvectl dns turnout0 198.19.255.242",
        "resolvectl flush-caches",
        "nscd -i hosts",
    ]


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "listen().close()",
        "held = listen(); assert not ctypes.CDLL(None).unshare(0x40000000); "
        "client = socket.socket(socket.AF_UNIX); client.connect(resolved.RESOLVED_SOCKET)",
    ],
    ids=["absent", "stopped", "in another network namespace"],
)
def test_a_resolved_that_is_not_ours_is_left_alone(tmp_path, setting):
    assert run(tmp_path, f"{setting}; act()") == ([], "")


def test_a_failure_is_logged(tmp_path):
    _, logged = run(tmp_path, "held = listen(); act()", ending="echo no bus >&2; exit 1")
    assert "`resolvectl flush-caches` failed: no bus" in logged


def test_a_slow_resolved_is_not_given_the_server_and_is_to_be_asked_again(tmp_path):
    code = """
held, resolved.COMMAND_SECONDS = listen(), 0.5
assert asyncio.run(resolved.claim("turnout0", "198.19.255.242")) is False
"""
    asked, logged = run(tmp_path, code, ending="exec /bin/sleep 60")
    assert "did not finish" in logged
    assert not any(line.startswith("resolvectl dns ") for line in asked)


def test_the_generation_follows_restarts(tmp_path):
    code = """
absent = resolved.generation()
held = listen()
first = resolved.generation()
assert absent != first == resolved.generation()
os.unlink(resolved.RESOLVED_SOCKET)
again = listen()
assert resolved.generation() != first
"""
    assert run(tmp_path, code) == ([], "")
