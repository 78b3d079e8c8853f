import os
import pwd
import stat

from turnout.control import transport


def test_listed_users_may_control_by_name_or_number():
    other = pwd.getpwnam("daemon").pw_uid
    assert transport.may_control(0, [])
    assert transport.may_control(os.geteuid(), [])
    assert transport.may_control(other, ["no such user", "daemon"])
    assert transport.may_control(4321, ["4321"])
    assert not transport.may_control(other, [])
    assert not transport.may_control(4321, ["daemon", "bad\0name"])


def test_the_socket_is_open_to_others_only_while_some_are_listed(tmp_path):
    path = tmp_path / "state/control.sock"

    def modes():
        return [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)]

    with transport.listening(path):
        assert modes() == [0o700, 0o600]
        transport.admit_users(path, ["daemon"])
        assert modes() == [0o711, 0o666]
        transport.admit_users(path, [])
        assert modes() == [0o700, 0o600]


def test_whoever_ran_sudo_owns_a_daemon_in_their_own_state_folder(tmp_path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(tmp_path, 54321, -1)
    owner = tmp_path.stat().st_uid
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("TURNOUT_STATE", str(tmp_path))
    monkeypatch.setenv("SUDO_UID", str(owner))
    assert transport.may_control(owner, [])
    monkeypatch.setenv("SUDO_UID", str(owner + 1))
    assert not transport.may_control(owner, []) and not transport.may_control(owner + 1, [])
