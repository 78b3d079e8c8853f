"""`turnout system-proxy` against the desktops' real tools, each with a home of its own."""

import json
import os
import pwd
import re
import signal
import tempfile
from pathlib import Path

import pytest

from tests.lab.machine import need
from tests.lab.plan import Seen
from tests.waiting import eventually
from turnout.system_proxy.session import Session, desktop_state

SCHEMA = "org.gnome.system.proxy"
KEYFILE = {"XDG_CURRENT_DESKTOP": "GNOME", "GSETTINGS_BACKEND": "keyfile"}
SITE = "198.51.100.7"


@pytest.fixture
def gsettings(lab, turnout):
    turnout.env |= KEYFILE
    return lambda *argv: lab.host.run(need("gsettings"), *argv, env=turnout.env).strip()


def browser_route(lab, turnout):
    """The route on which a new Chromium, told nothing about a proxy, reaches a site."""
    page = lab.host.run(
        need("chromium"),
        *("--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"),
        *("--password-store=basic", f"--user-data-dir={tempfile.mkdtemp(dir=lab.folder)}"),
        *("--dump-dom", f"http://{SITE}/"),
        env=turnout.env,
    )
    return Seen.parse(re.search(rf"[\d.]+ \d+ {SITE}", page)[0].encode()).route


def test_chromium_follows_gnome_and_the_old_values_come_back(lab, turnout, gsettings):
    gsettings("set", SCHEMA, "mode", "manual")
    gsettings("set", f"{SCHEMA}.http", "host", "prøxy.example")
    gsettings("set", SCHEMA, "ignore-hosts", f"['{SITE}']")
    before = gsettings("list-recursively", SCHEMA)
    turnout.serve("socks", nodes=["socks"])
    assert browser_route(lab, turnout) == "direct"

    assert "ignore the setting are not covered" in turnout("system-proxy", "on")
    assert browser_route(lab, turnout) == "socks"
    assert "follow the system proxy" in turnout.status()["state"]["headline"]
    turnout("system-proxy", "on")  # which must not take its own values for the old ones

    turnout.configure(nodes=["socks"], proxy={"http_port": 8181, "users": {"ann": "secret"}})
    turnout("reload")
    eventually(lambda: gsettings("get", f"{SCHEMA}.socks", "host") == "''", every=0.1)
    assert gsettings("get", f"{SCHEMA}.https", "port") == "8181"
    assert "password" in turnout("system-proxy")
    on = gsettings("list-recursively", SCHEMA)
    assert "secret" not in on

    assert turnout.stop() == 0
    assert gsettings("list-recursively", SCHEMA) == before
    turnout.start()
    assert gsettings("list-recursively", SCHEMA) == on
    turnout.stop(signal.SIGUSR1)  # a restart
    assert gsettings("list-recursively", SCHEMA) == on
    turnout.start()
    assert "left the desktop's proxy setting on" in turnout.output
    turnout.kill()
    assert gsettings("list-recursively", SCHEMA) == on
    assert "had been left on" in turnout("down")
    assert gsettings("list-recursively", SCHEMA) == before


def test_a_change_by_the_user_is_reported_and_kept(turnout, gsettings):
    turnout.serve("socks", nodes=["socks"])
    turnout.env["GSETTINGS_BACKEND"] = "memory"  # as with no session bus, nothing is saved
    assert "did not keep" in turnout.attempt("system-proxy", "on").stderr
    journal = turnout.state / "system-proxy/journal.json"
    assert not journal.exists()
    turnout.env |= KEYFILE

    turnout("system-proxy", "on")
    gsettings("set", f"{SCHEMA}.http", "host", "office.example")
    assert json.loads(turnout("system-proxy", "--json"))["state"] == "broken"
    assert "may not point at Turnout" in turnout.status()["state"]["headline"]

    saved = journal.read_text()
    journal.write_text('{"version": 2}')
    assert "newer Turnout" in turnout.attempt("system-proxy", "off").stderr
    journal.write_text(saved)
    assert "changed meanwhile" in turnout("system-proxy", "off")
    assert gsettings("get", f"{SCHEMA}.http", "host") == "'office.example'"
    assert gsettings("get", SCHEMA, "mode") == "'manual'"
    assert gsettings("get", f"{SCHEMA}.https", "host") == "''"


def test_chromium_follows_kde_past_an_old_script_and_reversed_exceptions(lab, turnout):
    need("kwriteconfig6", "kwriteconfig5")
    turnout.env |= KEYFILE | {"XDG_CURRENT_DESKTOP": "KDE", "KDE_SESSION_VERSION": "5"}
    file = lab.folder / ".config/kioslaverc"
    file.parent.mkdir(exist_ok=True)
    before = (
        "[Proxy Settings]\nNoProxyFor=a.example,b.example\n"
        "Proxy Config Script=file:///none.pac\nProxyType=2\nReversedException=true\n"
    )
    file.write_text(before)
    turnout.serve("socks", nodes=["socks"])
    turnout("system-proxy", "on")
    assert browser_route(lab, turnout) == "socks"
    turnout("system-proxy", "off")
    assert file.read_text() == before


def test_root_runs_the_tools_as_the_user_behind_sudo(lab, monkeypatch):
    user = pwd.getpwnam("nobody")
    monkeypatch.setenv("SUDO_UID", str(user.pw_uid))
    assert desktop_state(lab.folder) == Path(user.pw_dir, ".local/state/turnout")
    (theirs := lab.folder / "theirs").mkdir()
    os.chown(theirs, user.pw_uid, user.pw_gid)
    assert desktop_state(theirs) == theirs
    seen = Session(theirs).run("sh", "-c", "echo $(id -u) $(id -G) $HOME")
    assert seen == f"{user.pw_uid} {user.pw_gid} {user.pw_dir}"
