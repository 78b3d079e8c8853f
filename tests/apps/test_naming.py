"""The daemon, `explain`, `check` and the pickers agree on which rules name a program."""

import errno
import os

import psutil
import pytest

from turnout.apps import catalog
from turnout.apps.model import App, Signs
from turnout.apps.owners.matching import Matcher, Naming
from turnout.apps.owners.system_portable import PortableSystem

MAIL = r"C:\Apps\Mail.exe"
NAMING = ["Mail", "mail", "MAIL", "mail.EXE", r"c:\apps\MAIL.exe", "C:\\APPS\\"]
OTHERS = ["Mai", "Mail.com", "Mail.exe.exe", r"C:\Mail.exe", "C:\\App\\"]


class Machine:
    def __init__(self, installed=(), running=()):
        self.installed = lambda scan, users: list(installed)
        self.running = lambda: [Signs(paths=(path,)) for path in running]
        self.other_users = self.program_folders = lambda users: []


def catalog_of(monkeypatch, **parts):
    monkeypatch.setattr(catalog, "this_system", lambda: Machine(**parts))
    return catalog.Catalog()


def keys(values):
    return [f"app:{value}" for value in values]


def test_a_windows_program_is_named_in_any_case_with_or_without_exe(monkeypatch):
    monkeypatch.setattr("turnout.apps.owners.matching.ON_WINDOWS", True)
    monkeypatch.setattr(psutil.Process, "exe", lambda _: MAIL)
    matcher = Matcher(keys(NAMING + OTHERS), ())
    for program in (PortableSystem().program(os.getpid()), matcher.program_named(MAIL)):
        assert matcher.judge(program, ())[0] == set(keys(NAMING))
    assert Naming(NAMING + OTHERS).of(Signs(paths=(MAIL,))) == set(NAMING)
    app = App(id="x", name="X", category="other", source="", rule="", signs=Signs(paths=(MAIL,)))
    for parts in ({"installed": [app]}, {"running": [MAIL]}):
        assert catalog_of(monkeypatch, **parts).missing(keys(NAMING + OTHERS)) == keys(OTHERS)


def test_other_programs_keep_their_case():
    assert Naming(["Mail", "mail", "Mail.exe"]).of(Signs(paths=("/opt/Mail",))) == {"Mail"}


def test_windows_own_processes_are_not_listed(monkeypatch):
    running = [MAIL, r"C:\WINDOWS\system32\svchost.exe", r"C:\Windows\System32\curl.exe"]
    listing = catalog_of(monkeypatch, running=running).listing()
    assert [app.id for app in listing] == ["curl.exe", "Mail.exe"]


@pytest.mark.parametrize("call", ["exe", "name", "cmdline", "parent"])
def test_a_process_that_cannot_be_read_stops_nothing(monkeypatch, call):
    def refuse(_):
        raise OSError(errno.EINVAL, "The parameter is incorrect")

    monkeypatch.setattr(psutil.Process, call, refuse)
    assert (PortableSystem().program(os.getpid()) is None) == (call == "exe")
    assert (PortableSystem().status(os.getpid()) is None) == (call == "name")
