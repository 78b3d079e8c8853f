import os
import pty
import subprocess
from pathlib import Path

import pytest

from tests.nodes.test_wg_quick import FILE, PRIVATE
from turnout.storage import system_keyring
from turnout.storage.private import tag_private
from turnout.storage.sealing import COST, Header, Kind, SealError

RIGHT = {"TURNOUT_PASSPHRASE": "correct horse"}
KEYRING = """
import pathlib, keyring.backend
class Files(keyring.backend.KeyringBackend):
    priority = 1
    def get_password(self, service, name):
        path = pathlib.Path(f"{service}-{name}")
        return path.read_text() if path.exists() else None
    def set_password(self, service, name, text):
        pathlib.Path(f"{service}-{name}").write_text(text)
"""


def exposed(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files if any(s.encode() in path.read_bytes() for s in secrets)]


def add_history(folder):
    tag_private(path := folder / "state/history.json")
    path.write_text("firefox")
    return path


def editor(script):
    return {"VISUAL": f"sh -c '{script}' editor"}


def at_terminal(cli, args, dialogue, env=None):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    argv, env = [*cli.argv, *args], cli.env | (env or {})
    with subprocess.Popen(argv, env=env, start_new_session=True, **streams) as process:
        os.close(theirs)
        try:
            for question, answer in dialogue:
                seen = b""
                while question.encode() not in seen:
                    seen += os.read(ours, 4096)
                os.write(ours, f"{answer}\n".encode())
            return process.wait(30)
        finally:
            process.kill()
            os.close(ours)


def test_encrypt_work_and_decrypt(cli):
    cli.configure("bank.example")
    cli("node", "add", "first", "-", stdin=FILE)
    history = add_history(cli.folder)
    assert cli.json("config", "encrypt", env=RIGHT)["encrypted"]
    cli("node", "add", "second", "-", stdin=FILE, env=RIGHT)
    assert not exposed(cli.folder, "bank.example", PRIVATE, "firefox", "correct horse")
    assert cli.json("explain", "bank.example", env=RIGHT)["action"] == "direct"

    sealed = cli.config.read_bytes()
    assert "needs its passphrase" in cli("st", "clear", status=2).stderr
    wrong = {"TURNOUT_PASSPHRASE": "wrong"}
    assert "wrong passphrase" in cli("config", "decrypt", env=wrong, status=2).stderr
    assert cli.config.read_bytes() == sealed

    cli("config", "export-key", "turnout.key", env=RIGHT)
    cli("config", "decrypt", env={"CREDENTIALS_DIRECTORY": str(cli.folder)})
    assert "# mine" in cli.config.read_text() and history.read_text() == "firefox"
    assert len(cli.load().nodes) == len(exposed(cli.folder, PRIVATE)) == 2


def test_the_keyring_is_used_or_its_lack_is_said(cli):
    (cli.folder / "own.conf").write_text(FILE)
    cli.configure(more="nodes: {own: own.conf}\n")
    for kind in ("null", "fail"):
        env = {"PYTHON_KEYRING_BACKEND": f"keyring.backends.{kind}.Keyring"}
        assert "--passphrase" in cli("config", "encrypt", env=env, status=1).stderr
    (cli.folder / "ring.py").write_text(KEYRING)
    ring = {"PYTHON_KEYRING_BACKEND": "ring.Files", "PYTHONPATH": str(cli.folder)}
    assert "own.conf is your own file" in cli("config", "encrypt", env=ring).stderr
    cli("check", env=ring)
    assert "export-key" in cli("check", env=env, status=2).stderr


def test_a_deaf_keyring_is_given_up_on(tmp_path, monkeypatch):
    (tmp_path / "deaf.py").write_text("import time; time.sleep(60)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "deaf.Keyring")
    with pytest.raises(SealError, match="does not answer"):
        system_keyring.fetch(Header(Kind.KEYRING, COST, bytes(16), bytes(16)), 0.5)


def test_a_terminal_is_asked_and_offered_the_editor_again(cli):
    dialogue = [("New passphrase", "caf\u00e9"), ("Once more", "caf\u00e9")]
    assert at_terminal(cli, ["config", "encrypt", "--passphrase"], dialogue) == 0
    repair = editor('if grep -q oops "$1"; then sed -i s/oops/#/ "$1"; else echo oops >>"$1"; fi')
    dialogue = [("Passphrase for", "no"), ("Wrong.", "cafe\u0301"), ("Edit again?", "")]
    assert at_terminal(cli, ["config", "edit"], dialogue, repair) == 0
    cli("config", "decrypt", env={"TURNOUT_PASSPHRASE": "caf\u00e9"})
    assert cli.config.read_text().endswith("\n#\n")


def test_edit_keeps_work_that_cannot_be_saved(cli):
    cli("config", "encrypt", env=RIGHT)
    sealed = cli.config.read_bytes()
    spoil = editor('env >seen; echo "$1" >copy; echo "misspelt: 1" >>"$1"')
    assert "config.yaml:4: " in cli("config", "edit", env=RIGHT | spoil, status=2).stderr
    assert cli.config.read_bytes() == sealed
    assert not exposed(cli.folder, "correct horse", "mine")
    assert not Path((cli.folder / "copy").read_text().strip()).parent.exists()

    cli("config", "edit", "--resume", env=RIGHT | editor('sed -i s/misspelt/version/ "$1"'))
    cli("config", "decrypt", env=RIGHT)
    assert cli.config.read_text().endswith("version: 1\n")

    race = editor('echo "# ours" >>"$1"; echo "# theirs" >>config.yaml')
    assert "changed meanwhile" in cli("config", "edit", env=race, status=1).stderr
    assert cli.config.read_text().endswith("# theirs\n")
    assert exposed(cli.folder, "# ours") == ["config.yaml.unsaved"]


def test_the_daemon_holds_the_key(cli):
    ports = "proxy: {socks_port: false, http_port: false}\n"
    dns = "dns: {port: false, direct: ['127.0.0.1:9'], tunnel: ['127.0.0.1:9']}\n"
    cli.config.write_text(f"{ports}{dns}split_tunnel: {{rules: [old.example]}}\n")
    key = ("--key-file", "my.key")
    cli("config", "encrypt", *key)
    cli("backup", "saved", *key, env=RIGHT)
    with cli.start("run", *key, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("ready" in line for line in daemon.stdout)
            cli("st", "add", "bank.example")
            assert "needs its key" in cli("config", "decrypt", status=2).stderr
            cli("config", "decrypt", *key)
            assert "bank.example" in cli.config.read_text()
            key = ("--key-file", "new.key")
            assert cli.json("config", "encrypt", *key)["encrypted"]
            assert cli.json("config", "edit", *key, env=editor('sed -i s/old/new/ "$1"'))["live"]
            listed = cli("st", "list").stdout
            assert "new.example" in listed and "bank.example" in listed
            assert cli.json("restore", "saved", *key, env=RIGHT)["live"]
            assert "old.example" in cli("st", "list").stdout
        finally:
            daemon.terminate()
    assert not exposed(cli.folder, ".example")


def test_a_backup_moves_to_another_machine(cli, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "wg0.conf").write_text(FILE)
    cli.configure("bank.example", more=f"nodes: {{office: {outside}}}\n")
    add_history(cli.folder)
    cli("config", "encrypt", "--key-file", "my.key")
    cli.env["TURNOUT_KEY_FILE"] = "my.key"
    assert "not a backup" in cli("backup", "config.yaml", env=RIGHT, status=2).stderr
    cli("backup", backup := str(cli.folder / "saved"), env=RIGHT)
    outside.unlink()

    other = type(cli)(tmp_path_factory.mktemp("other"))
    plain = other.config.read_text()
    wrong = other("restore", backup, env={"TURNOUT_PASSPHRASE": "no"}, status=2)
    assert "wrong passphrase" in wrong.stderr
    other("restore", backup, env=RIGHT)
    assert other.rules() == ["bank.example"] and list(other.load().nodes) == ["office"]
    assert (other.folder / "config.yaml.old").read_text() == plain
    assert (other.folder / "state/history.json").read_text() == "firefox"

    cli.config.write_bytes(b"")
    assert "damaged" in cli("check", status=2).stderr
    cli("restore", backup, "--discard", env=RIGHT)
    cli("check")
    assert not exposed(cli.folder, "bank.example", PRIVATE, "firefox")
    assert not list(cli.folder.glob("*.old"))
