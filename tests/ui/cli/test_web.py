"""`turnout web`, with a real daemon and a script in the browser's place."""

import os
import pwd
import socket
import tempfile
import time
from pathlib import Path

import pytest

from tests.api.test_web import Browser, needs_root
from tests.daemon.threaded import NO_PORTS, ThreadedDaemon
from turnout.apps.discovery.scan import rights_of
from turnout.ui.cli import web_opener

BROWSER = """#!/bin/bash
cd "$(dirname "$0")"; echo "$(id -u) $1" > started; url=$1
[[ $url = file:* ]] && url=$(grep -o 'http:[^"]*' "${url#file://}")
[[ $url =~ :([0-9]+)(/.*) ]] && exec 3<> "/dev/tcp/127.0.0.1/${BASH_REMATCH[1]}"
printf 'GET %s HTTP/1.0\\r\\n\\r\\n' "${BASH_REMATCH[2]}" >&3; cat <&3 > part; mv part shown
"""


@pytest.fixture
def served(cli, monkeypatch):
    with ThreadedDaemon(cli.folder, monkeypatch) as threaded:
        yield threaded


@pytest.fixture
def desktop():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # pytest's own is closed to others
        os.chmod(name, 0o777)
        (program := Path(name, "browser")).write_text(BROWSER)
        program.chmod(0o755)
        yield Path(name)


def shown(desktop):
    for _ in range(1000):
        if (desktop / "shown").exists():
            break
        time.sleep(0.01)
    return (desktop / "shown").read_text()


@pytest.mark.parametrize("sudo", [False, pytest.param(True, marks=needs_root)])
def test_the_browser_is_signed_in_with_no_ticket_in_its_arguments(cli, served, desktop, sudo):
    served.start(NO_PORTS)
    uid = pwd.getpwnam("daemon").pw_uid if sudo else os.geteuid()
    done = cli("web", env={"BROWSER": str(desktop / "browser"), "SUDO_UID": str(uid) * sudo})
    browser = Browser(shown(desktop).partition("Location: ")[2].split()[0], uid)
    user, argument = (desktop / "started").read_text().split()
    assert int(user) == uid and browser.ticket not in argument + done.stdout + done.stderr
    assert not os.path.exists(argument.removeprefix("file://"))
    assert browser.sign_in().status() == 200


@needs_root
def test_the_redirect_is_only_for_its_user_and_its_address():
    with web_opener._Redirector(61001, (200, {}, "")) as redirector:
        for uid, path, expected in (
            (61002, redirector.path, False),
            (61001, "/guess", False),
            (61001, redirector.path, True),
        ):
            with rights_of(uid):
                visitor = socket.socket()
            visitor.connect(redirector.server_address)
            with visitor, redirector.socket.accept()[0] as connection:
                assert redirector.admits(path, connection) is expected


def test_the_link_is_printed_on_request_or_when_no_browser_starts(cli, served):
    served.start(NO_PORTS)
    failed = cli("web", env={"BROWSER": "false"})
    assert "the browser did not start" in failed.stderr
    headless = cli("web", env=dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), ""))
    links = [failed.stdout, headless.stdout, cli("web", "--no-open").stdout, cli.json("web")["url"]]
    assert [Browser(link.strip()).sign_in().status() for link in links] == [200] * 4
    assert cli("web", "--sign-out").stdout == "Signed 4 browsers out.\n"


def test_without_a_daemon_the_launcher_still_tells_the_user(cli, desktop):
    done = cli("web", "--from-launcher", status=1, env={"BROWSER": str(desktop / "browser")})
    assert "not running" in done.stderr and "turnout service install" in shown(desktop)
    (notifier := desktop / "notify-send").write_text(f'#!/bin/sh\necho "$@" > {desktop}/told\n')
    notifier.chmod(0o755)
    cli("web", "--from-launcher", status=1, env={"BROWSER": "none", "PATH": str(desktop)})
    assert "not running" in (desktop / "told").read_text()
