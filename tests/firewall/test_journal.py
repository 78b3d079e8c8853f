"""A full disk or a lack of descriptors never loses what `down` must put back."""

import errno
from pathlib import Path

import pytest

from turnout.core.errors import Failure
from turnout.firewall import journal, sysctl_linux
from turnout.firewall.journal import Journal


def failing(number):
    def fail(*_):
        raise OSError(number, "none left")

    return fail


def test_what_could_not_be_written_is_not_taken_for_remembered(tmp_path, monkeypatch):
    kept = Journal(tmp_path, "boot")
    with monkeypatch.context() as full, pytest.raises(Failure):
        full.setattr(journal, "write_atomically", failing(errno.ENOSPC))
        kept.remember({"key": "0"})
    kept.remember({"key": "0"})
    assert Journal(tmp_path, "boot").settings == {"key": "0"}


def test_a_restart_needs_no_room_on_the_disk(tmp_path, monkeypatch):
    Journal(tmp_path, "boot").remember({"key": "0"})
    monkeypatch.setattr(journal, "write_atomically", failing(errno.ENOSPC))
    Journal(tmp_path, "boot").begin()
    with pytest.raises(Failure):
        Journal(tmp_path, "next boot").begin()


def test_a_setting_that_could_not_be_put_back_stays_in_the_journal(tmp_path, monkeypatch):
    kept = Journal(tmp_path, "boot")
    kept.remember({sysctl_linux.ACCOUNTING: "0"})
    monkeypatch.setattr(sysctl_linux, "_ROOT", tmp_path)
    monkeypatch.setattr(Path, "write_text", failing(errno.EMFILE))
    with pytest.raises(OSError):
        sysctl_linux.apply(kept, {})
    assert kept.settings == {sysctl_linux.ACCOUNTING: "0"}


def test_a_setting_that_the_kernel_will_not_put_back_is_reported(tmp_path, monkeypatch, caplog):
    kept = Journal(tmp_path, "boot")
    kept.remember({sysctl_linux.ACCOUNTING: "0", "ipv6/conf/gone0/accept_ra": "1"})
    (tmp_path / "netfilter").mkdir()
    (tmp_path / sysctl_linux.ACCOUNTING).write_text("1")
    monkeypatch.setattr(sysctl_linux, "_ROOT", tmp_path)
    monkeypatch.setattr(Path, "write_text", failing(errno.EROFS))
    sysctl_linux.apply(kept, {})
    (message,) = caplog.messages
    assert sysctl_linux.ACCOUNTING in message


def test_a_newer_journal_is_reported_and_not_acted_on(tmp_path, caplog):
    (tmp_path / "undo.json").write_text('{"version":2,"scope":"boot","settings":{"key":"0"}}')
    found = Journal(tmp_path, "boot")
    assert found.exists and found.settings == {}
    assert "version 2" in caplog.text
