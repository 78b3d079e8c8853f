"""A user in `control.users` works without sudo on a daemon whose files are root's alone."""

import json
import os
import re
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.machine import need
from tests.lab.program import PROGRAM
from tests.waiting import eventually
from turnout.control import routes
from turnout.control.client import ControlClient
from turnout.storage.sealing import is_sealed

USER, STRANGER = 4001, 4002
TEXT = f"""\
control: {{users: [{USER}]}}
dns: {{direct: ['127.0.0.1:9'], tunnel: ['127.0.0.1:9']}}
nodes:
  home: socks5://ann:hunter2@127.0.0.1:9  # at home
split_tunnel:
  mode: inclusive
  rules:
    - old.example
"""


def as_user(uid):
    """The words before a command. It gets a view in which a Python in root's home can be read."""
    steps = []
    python = Path(sys.base_prefix).resolve()
    if closed := next((p for p in reversed(python.parents) if not p.stat().st_mode & 1), None):
        steps = [
            f"exec 3<{python}",
            f"mount -t tmpfs -o mode=755 none {closed}",
            f"mkdir -p {python}",
            f"mount --no-canonicalize --bind /proc/self/fd/3 {python}",
        ]
    become = need("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups"
    return need("unshare"), "-m", "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "sh", *become


class Service:
    """The service's folders, and as in its unit a daemon that can write only its own."""

    def __init__(self, lab, root):
        self._lab, self.root = lab, root
        self.config, self.state = root / "etc/turnout/config.yaml", root / "state"
        self.env = {"TURNOUT_CONFIG": str(self.config), "TURNOUT_STATE": str(self.state)}
        self.log = lab.folder / "service.log"
        self.log.touch()
        root.chmod(0o755)
        (root / "etc").mkdir()
        for name in ("etc/turnout", "etc/turnout-key", "etc/credstore", "state", "home"):
            (root / name).mkdir(0o700)
        os.chown(root / "home", USER, USER)
        self.config.touch(0o600)
        self.config.write_text(TEXT)

    def start(self):
        etc, earlier = self.root / "etc", len(self.log.read_text())
        mounts = [f"mount --bind {etc}/{name} {etc}/{name}" for name in ("turnout", "turnout-key")]
        mounts += [f"mount --rbind {etc} {etc}", f"mount -o remount,bind,ro {etc}"]
        self.process = self._lab.host.spawn(
            *(need("unshare"), "-m", "sh", "-ec", "; ".join([*mounts, f"exec {PROGRAM} run"])),
            env=self.env,
            log=self.log,
            ready=lambda: re.search(r"\bready\b", self.log.read_text()[earlier:]),
        )

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0

    def run(self, *argv, uid=USER, status=0, editor=None, program=PROGRAM):
        env = self.env | ({"HOME": str(self.root / "home")} if uid else {})
        env |= {"EDITOR": f"sh -c {shlex.quote(editor)} sh"} if editor else {}
        become = (*as_user(uid), "env", "-C", "/") if uid else ()
        done = self._lab.host.attempt(*become, program, *argv, env=env)
        assert done.returncode == status, done.stdout + done.stderr
        assert not uid or "hunter2" not in done.stdout + done.stderr
        return done

    def edit(self, script, *options, **more):
        return self.run("config", "edit", *options, editor=f'{script} "$1"', **more)


@pytest.fixture
def service(lab):
    with tempfile.TemporaryDirectory() as root:  # pytest's own folders are closed to other users
        made = Service(lab, Path(root))
        made.start()
        yield made
        assert not re.search("Traceback|hunter2", made.log.read_text())


def test_check_judges_the_file_on_disk(service):
    assert "is valid: 1 rule, 1 node" in service.run("check").stdout
    for options in (["--json"], ["--json", "--engine", "Xray", "--platform", "linux"]):
        assert service.run("check", *options).stdout == service.run("check", *options, uid=0).stdout
    assert "permission denied" in service.run("check", uid=STRANGER, status=1).stderr

    service.config.write_text(TEXT + "typo: 1\n")
    assert "unknown key 'typo'" in service.run("reload", status=2).stderr
    assert f"{service.config}:9: unknown key 'typo'" in service.run("check", status=2).stderr
    service.run("status")


def test_doctor_gives_roots_findings(service, lab):
    deny = "table inet other { chain in { type filter hook input priority 0; policy drop; }; }"
    # The node must be down, and for one reason, in both reports.
    spare = "; ".join(f"add rule inet other in tcp {end} 9 accept" for end in ("sport", "dport"))
    lab.host.run(need("nft"), f"{deny}; {spare}")
    client = ControlClient(service.state / "control.sock")
    eventually(lambda: not client.status().nodes[0].up)
    service.config.write_text(TEXT + "typo: 1\n")
    report = json.loads(service.run("doctor", "--json", status=1).stdout)
    assert {"config", "firewall"} <= {each["check"] for each in report["findings"]}
    assert report == json.loads(service.run("doctor", "--json", uid=0, status=1).stdout)


def test_an_edit_is_validated_saved_and_in_effect(service):
    assert "home: <secret nodes.home>  # at home" in service.edit("cat").stdout
    refused = service.edit("sed -i -e s/old/new/ -e s/inclusive/inclusiv/", status=2)
    assert f"{service.config}:6: " in refused.stderr
    assert service.config.read_text() == TEXT
    assert "in effect now" in service.edit("sed -i s/inclusiv/inclusive/", "--resume").stdout
    assert service.config.read_text() == TEXT.replace("old", "new")
    assert "new.example" in service.run("st", "list").stdout
    assert "no edit to resume" in service.edit("cat", "--resume", status=2).stderr


def test_a_change_made_meanwhile_is_not_overwritten(service):
    refused = service.edit(f"{PROGRAM} st add other.example; sed -i s/old/new/", status=1)
    assert "changed meanwhile" in refused.stderr
    assert service.config.read_text() == TEXT + "    - other.example\n"
    assert "new.example" in service.edit("cat", "--resume").stdout


def test_an_edit_outlasts_the_daemon(service):
    home = service.root / "home"
    wait = f"while {PROGRAM} status >/dev/null 2>&1; do touch {home}/open; done; sed -i s/old/new/"
    with ThreadPoolExecutor() as pool:
        editing = pool.submit(service.edit, wait, status=1)
        eventually((home / "open").exists, "the editor is open")
        service.stop()
        assert "Your edit is kept in" in editing.result().stderr
    for command in (["check"], ["config", "edit"], ["st", "list"], ["st", "add", "a.example"]):
        assert "no daemon runs that could do it for you" in service.run(*command, status=1).stderr
    service.start()
    service.edit("true", "--resume")
    assert service.config.read_text() == TEXT.replace("old", "new")


@pytest.mark.parametrize("damage", [b"typo: 1\n", b"typo: [\n", b"typo: \xff\n"])
def test_a_broken_file_is_repaired(service, damage):
    service.config.write_bytes(TEXT.encode() + damage)
    assert f"{service.config}:9: " in service.edit("true", status=2).stderr
    service.edit("sed -i /^typo/d")
    assert service.config.read_text() == TEXT


def test_what_stays_roots_says_so(service):
    for command in (
        "export xray",
        "backup saved",
        "restore saved",
        "replay day.pcap",
        "profile export --with-nodes",
        "config export-key my.key",
        "config decrypt",
        "config encrypt --passphrase",
    ):
        assert "run it with sudo" in service.run(*command.split(), status=1).stderr
    for line in (f"lists: {{mine: {service.config}}}", "proxy: {socks_port: 1090}"):
        assert "only root may" in service.edit(f"echo '{line}' >>", status=2).stderr
    assert service.config.read_text() == TEXT


def test_the_users_own_files_are_sent_as_contents(service):
    (words := service.root / "home/work.txt").write_text("work.example\n")
    service.run("list", "add", "work", words)
    (clash := service.root / "home/clash.yaml").write_text("rules: ['DOMAIN,a.example,REJECT']\n")
    service.run("import", clash)
    assert json.loads(service.run("list", "show", "work", "--json").stdout)["entries"] == 1
    assert "a.example" in service.run("st", "list").stdout


def test_encryption_changes_while_the_daemon_runs(service):
    own, credential = (service.root / f"etc/{n}/turnout.key" for n in ("turnout-key", "credstore"))
    service.run("config", "encrypt")
    assert is_sealed(service.config.read_bytes()) and own.stat().st_mode & 0o777 == 0o600
    assert json.loads(service.run("config", "path", "--json").stdout)["encrypted"]
    service.edit("sed -i s/old/new/")
    service.edit("echo 'typo: private.example' >>", status=2)
    service.run("check")
    files = [path for path in service.root.rglob("*") if path.is_file()]
    assert not [path for path in files if b".example" in path.read_bytes()]

    service.stop()
    own.rename(credential)  # where `service install` puts it
    service.start()
    service.run("config", "decrypt", uid=0)
    assert service.config.read_text() == TEXT.replace("old", "new") and not credential.exists()

    (passphrase := service.root / "passphrase").write_text("not a real one")
    service.run("config", "encrypt", "--passphrase-file", passphrase, uid=0)
    assert is_sealed(service.config.read_bytes()) and b"real" not in own.read_bytes()
    service.stop()
    service.start()
    assert "new.example" in service.run("st", "list").stdout


def test_only_root_chooses_the_key_and_no_browser_has_these_routes(service):
    script = (
        "from turnout import ControlClient; from turnout.control import messages, routes as r\n"
        "from turnout.storage.sealing import Key, Kind; key = Key.new(Kind.KEY_FILE, b'mine')\n"
        "message = messages.KeyMessage(key.header.encode(), key.export().decode())\n"
        "ControlClient().call(r.ENCRYPT_WITH_KEY, message)"
    )
    assert "only root" in service.run("-c", script, program=sys.executable, status=1).stderr
    assert not is_sealed(service.config.read_bytes())
    paths = ControlClient(service.state / "control.sock").call(routes.OPENAPI).body
    for name in ("config", "config/check", "config/unsaved", "doctor", "encrypt/key", "decrypt"):
        for operation in json.loads(paths)["paths"][f"/v1/{name}"].values():
            assert operation["description"] == "Not offered on the web listener."


def test_the_service_is_given_no_file_in_a_folder_that_it_cannot_see(lab):
    (words := lab.folder / "work.txt").write_text("work.example\n")
    script = f"""
        mount -t tmpfs none layers; mkdir layers/upper layers/work
        mount -t overlay -o lowerdir=/etc,upperdir=layers/upper,workdir=layers/work none /etc
        mkdir -p /etc/turnout; echo 'version: 1' >/etc/turnout/config.yaml
        turnout list add work {words}; cat /etc/turnout/turnout-list-*
        echo '  mine: /tmp/mine.txt' >>/etc/turnout/config.yaml; turnout check"""
    (lab.folder / "layers").mkdir()
    state = {"TURNOUT_STATE": str(lab.folder / "state")}
    done = lab.host.attempt(need("unshare"), "-m", "sh", "-ec", script, env=state)
    assert done.stdout.endswith("work.example\n")
    assert "config.yaml:4: the service cannot see /tmp" in done.stderr


def test_undo_needs_no_sudo_except_for_who_is_admitted(service):
    service.edit(f"sed -i 's/\\[{USER}]/[{USER}, {STRANGER}]/'", uid=0)
    admitted = service.config.read_text()
    service.run("node", "remove", "home")
    assert "Took back: Removed node home" in service.run("undo").stdout
    assert service.config.read_text() == admitted
    assert "only root may change control.users" in service.run("undo", status=1).stderr
    service.run("undo", uid=0)
    assert service.config.read_text() == TEXT
