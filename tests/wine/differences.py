"""Checks of what Windows does otherwise than Unix. Windows Python runs this file."""

import asyncio
import errno
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

from turnout.config import archive
from turnout.control.client import ControlClient
from turnout.control.instance import running_pid, sole_instance
from turnout.core.errors import Failure
from turnout.core.protocols import Refusal, Refused
from turnout.lists import cache
from turnout.storage import files, system_keyring
from turnout.storage.sealing import SealError
from turnout.ui.cli.invocation import at_terminal
from turnout.upstream import sockets


class Differences(unittest.TestCase):
    def setUp(self):
        files.READER_WAIT_SECONDS = 100
        self.folder = Path(tempfile.mkdtemp())
        self.file = self.folder / "file"
        self.file.write_bytes(b"old")

    def test_a_power_cut_leaves_no_lock_and_no_daemon(self):
        (self.folder / "instance").mkdir()
        (self.folder / "instance/.turnout.lock").touch()
        (self.folder / "instance/pid").write_text("4242")
        assert running_pid(self.folder) is None
        with sole_instance(self.folder):
            assert running_pid(self.folder) == os.getpid()
        assert running_pid(self.folder) is None

    def test_a_pending_dial_is_not_connected(self):
        # Wine's own `getpeername` waits for the handshake.
        early = mock.patch.object(socket.socket, "getpeername", lambda _: ("127.0.0.1", 1))
        loop = asyncio.SelectorEventLoop()
        self.addCleanup(loop.close)
        with socket.create_server(("127.0.0.1", 0), backlog=0) as full, early:
            hosts, port = ["127.0.0.1"], full.getsockname()[1]
            first, _ = loop.run_until_complete(sockets.connect_tcp(hosts, port, None, 100))
            with first, self.assertRaises(Refused) as caught:
                loop.run_until_complete(sockets.connect_tcp(hosts, port, None, 0.2))
        assert caught.exception.refusal is Refusal.TIMED_OUT

    def test_socket_errors_have_words(self):
        assert "refused" in str(sockets.refusal_for(errno.ECONNREFUSED, "there"))
        assert sockets.refusal_for(errno.WSAEACCES, "there").refusal is Refusal.BLOCKED

    def test_nul_is_no_terminal(self):
        with open(os.devnull, "r+") as nul, mock.patch.multiple(sys, stdin=nul, stderr=nul):
            assert nul.isatty() and not at_terminal()

    def test_a_save_waits_for_a_reader(self):
        with self.file.open() as reader, mock.patch.object(time, "sleep", lambda _: reader.close()):
            files.write_unless_changed(self.file, b"new", b"old")
        assert self.file.read_bytes() == b"new"

    def test_a_save_keeps_what_was_written_while_it_waited(self):
        def finish(_):
            with editor:
                editor.write("edited")

        with self.file.open("r+") as editor, mock.patch.object(time, "sleep", finish):
            self.assertRaises(files.FileChanged, files.write_unless_changed, self.file, b"", b"old")
        assert self.file.read_bytes() == b"edited"

    def test_a_file_that_stays_open_is_named_as_the_cause(self):
        files.READER_WAIT_SECONDS = 0
        with self.file.open(), self.assertRaisesRegex(PermissionError, "keeps it open"):
            files.write_atomically(self.file, b"new")
        assert list(self.folder.iterdir()) == [self.file] and self.file.read_bytes() == b"old"

    def test_a_compiled_list_in_use_can_be_replaced(self):
        with mock.patch.multiple(
            cache, decode=lambda entry, _: memoryview(entry), identify=lambda _: "same"
        ):
            assert cache.store(self.folder, ("list",), "same", b"old")
            in_use = cache.fetch(self.folder, ("list",), "same")
            assert cache.store(self.folder, ("list",), "same", b"new")
            assert (in_use, cache.fetch(self.folder, ("list",), "same")) == (b"old", b"new")

    def test_the_keyring_is_given_up_while_another_holds_its_pipe(self):
        read, write = os.pipe()
        popen, errors = subprocess.Popen, []

        def hanging(_, **options):
            child = popen([sys.executable, "-c", "import time; time.sleep(600)"], **options)
            child.stdout = open(read, "rb", 0)  # noqa: SIM115
            return child

        def probe():
            try:
                system_keyring.probe(0.1)
            except SealError as error:
                errors.append(str(error))

        self.addCleanup(os.close, write)
        with mock.patch.object(subprocess, "Popen", hanging):
            (thread := threading.Thread(target=probe, daemon=True)).start()
            thread.join(100)
        assert errors == ["the keyring does not answer"]

    def test_messages_name_no_unix_socket(self):
        with self.assertRaisesRegex(Failure, "not running") as caught:
            ControlClient(self.folder / "control.sock").status()
        assert "control.sock" not in str(caught.exception)

    def test_a_backup_reaches_no_device_and_no_file_by_another_name(self):
        def plan(name):
            held = archive.Archive(1, b"{}", False, {}, {name: b""})
            return archive.plan(held, self.file, self.folder / "c.yaml", self.folder, True)

        assert self.folder / "plain" in plan("plain").entries
        for name in ("NUL", "com1.txt", "undo.json.", "instance./pid"):
            with self.assertRaisesRegex(Exception, "may not be written"):
                plan(name)


if __name__ == "__main__":
    unittest.main()
