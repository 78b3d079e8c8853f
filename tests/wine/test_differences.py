"""Where Windows differs from Unix: names of programs, locks, open files, sockets and NUL."""

import json
import shutil
from pathlib import Path

from tests.wine.windows import PYTHON

DIAL = """
import socket
with socket.create_connection(("127.0.0.1", 1080)) as proxy:
    proxy.sendall(b"\\5\\1\\0")
    proxy.recv(2)
    proxy.sendall(b"\\5\\1\\0\\1\\177\\0\\0\\1\\0\\11")
    print(proxy.recv(10)[1])
"""
NOT_ALLOWED, REFUSED = 2, 5


def test_files_sockets_and_terminals(windows):
    shutil.copy(Path(__file__).with_name("differences.py"), windows.drive)
    windows.run(PYTHON, r"C:\differences.py")


def test_the_daemon_and_the_commands_agree_on_a_programs_name(windows):
    mail = windows.add_program("Mail.exe")
    windows.configure("split_tunnel: {rules: ['app:MAIL -> block', 'app:Gone -> block']}")
    windows.start()
    assert int(windows.run(mail, "-c", DIAL)) == NOT_ALLOWED
    assert int(windows.python(DIAL)) == REFUSED
    explained = windows.turnout("explain", "192.0.2.1", "--app", "mail", "--json")
    assert json.loads(explained)["action"] == "block"
    pruned = windows.turnout("apps", "prune", "--dry-run", env={"WINEPATH": r"C:\Python;C:\Apps"})
    assert "Gone" in pruned and "MAIL" not in pruned
    assert windows.turnout("down").splitlines() == ["Stopped the daemon."]
