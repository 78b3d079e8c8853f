"""Drives the installed `turnout` program on the lab's host, as a user would."""

import contextlib
import json
import re
import signal
import sys
from pathlib import Path

import yaml

from tests.lab.clients import INGRESSES
from tests.lab.machine import TIMEOUT, need, need_tun
from tests.lab.plan import DIRECT_RESOLVER, TUNNEL_RESOLVER

PROGRAM = Path(sys.executable).with_name("turnout")


class Turnout:
    def __init__(self, lab):
        self._lab = lab
        self._log = lab.folder / "turnout.log"
        self._log.touch()
        self.config = lab.folder / "config.yaml"
        self.state = lab.folder / "state"
        self.env = {"TURNOUT_CONFIG": str(self.config), "TURNOUT_STATE": str(self.state)}
        self.process = None

    @property
    def output(self):
        """All that the daemon has printed, over every start."""
        return self._log.read_text()

    def configure(self, *rules, mode="exclusive", nodes=None, dns=None, **settings):
        """Writes the config.

        Each of `nodes` is a kind of lab node, which is started and named after its kind, or a
        (name, link) pair. The first is selected; the default is Xray alone.
        """
        entries = ["xray"] if nodes is None else nodes
        document = {
            "nodes": dict(
                (entry, getattr(self._lab, entry).link) if isinstance(entry, str) else entry
                for entry in entries
            ),
            "dns": {"direct": [DIRECT_RESOLVER], "tunnel": [TUNNEL_RESOLVER]} | (dns or {}),
            "split_tunnel": {"mode": mode, "rules": list(rules)},
        }
        self.config.touch(0o600)
        self.config.write_text(yaml.safe_dump(document | settings, sort_keys=False))

    def start(self):
        earlier = len(self.output)
        self.process = self._lab.host.spawn(
            PROGRAM,
            "run",
            env=self.env,
            log=self._log,
            ready=lambda: re.search(r"\bready\b", self.output[earlier:]),
        )

    def serve(self, ingress, *rules, **settings):
        """Configures and starts the daemon, and returns a client that enters by `ingress`.

        The gateway takes the portable path unless `gateway` says otherwise.
        """
        if ingress == "gateway":
            need("nft")
            need_tun()
            settings["gateway"] = {"enabled": True, "offload": False} | settings.get("gateway", {})
        self.configure(*rules, **settings)
        self.start()
        return INGRESSES[ingress](self._lab.host)

    def stop(self, how=signal.SIGTERM):
        """Signals the daemon and returns its exit status."""
        self.process.send_signal(how)
        return self.process.wait(TIMEOUT)

    def kill(self):
        self.stop(signal.SIGKILL)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def children(self):
        """The other processes on the host, which can only be the daemon's."""
        return self._lab.host.pids() - {self.process.pid}

    def attempt(self, *argv, stdin=""):
        return self._lab.host.attempt(PROGRAM, *argv, env=self.env, stdin=stdin)

    def __call__(self, *argv, stdin=""):
        """The output of a command that must succeed."""
        return self._lab.host.run(PROGRAM, *argv, env=self.env, stdin=stdin)

    def status(self):
        return json.loads(self("status", "--json"))

    def explain(self, *targets):
        lines = self("explain", "-", "--json", stdin="\n".join(targets) + "\n").splitlines()
        return [json.loads(line) for line in lines]
