import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.control.served import SAFE_DNS, IdleDaemon, serving
from turnout.config.store import ConfigStore


class Cli:
    """The real command, in a folder with a configuration and state of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config.yaml"
        self.argv = [sys.executable, "-m", "turnout"]
        self.env = os.environ | {
            "TURNOUT_CONFIG": str(self.config),
            "TURNOUT_STATE": str(folder / "state"),
        }
        self.configure()

    def configure(self, *rules, more=""):
        """The first rule stands on line 4."""
        listed = "".join(f"    - {json.dumps(rule)}\n" for rule in rules)
        self.config.write_text(f"{SAFE_DNS}split_tunnel:  # mine\n  rules:\n{listed}{more}")

    def __call__(self, *args, status=0, stdin="", env=None):
        return self._run([*self.argv, *args], status, stdin, env)

    def shell(self, line, status=0):
        return self._run(["sh", "-c", f"{shlex.join(self.argv)} {line}"], status, "", None)

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def start(self, *args, **streams):
        return subprocess.Popen([*self.argv, *args], env=self.env, cwd=self.folder, **streams)

    def load(self):
        return ConfigStore(self.config).load()

    def rules(self):
        return [rule.text for rule in self.load().active.rules]

    def daemon(self):
        return serving(IdleDaemon(self.config), self.folder / "state" / "control.sock")

    def _run(self, argv, status, stdin, env):
        done = subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            cwd=self.folder,
            env=self.env | (env or {}),
            check=False,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        assert "\x1b" not in done.stdout + done.stderr
        return done


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)
