"""A Mac whose pf is the model, and a policy for it."""

import contextlib
import io
import shlex
import subprocess
import sys
from pathlib import Path

from tests.firewall import pf_model
from turnout.firewall.journal import Journal
from turnout.firewall.pf import Pf, Pfctl
from turnout.firewall.policy import Capture, Policy, Steering

HOST, HOST6, OWN, OWN6 = "192.0.2.100", "2001:db8:a::100", "198.18.0.1", "fd00:7::1"
DIRECT, DIRECT6, PRIVATE = "198.51.100.5", "2001:db8:c::5", "192.168.50.2"
OTHER, OTHER6 = "198.51.100.77", "2001:db8:c::77"
GUARD = Policy(
    kill_switch=True,
    direct=(("198.51.100.3", "198.51.100.9"), ("2001:db8:c::3", "2001:db8:c::9")),
    private=(("192.168.0.0", "192.168.255.255"),),
)
STEERING = Steering(
    "utun7",
    (Capture("198.18.0.0/30", OWN, 1, 0, 53), Capture("fd00:7::/126", OWN6, 1, 0, 53)),
    gateway=True,
    offload=False,
    listening_ports=frozenset({22}),
    client_udp_ports=frozenset({4500}),
)


class InProcess(Pfctl):
    """The same model, without the cost of a process for each call."""

    def _run(self, *arguments, text="", check=True):
        rows, said = [], io.StringIO()
        path = str(Path(self.program).with_name("kernel.json"))
        excused = () if check else (pf_model.Refused,)
        with (
            contextlib.suppress(*excused),
            contextlib.redirect_stderr(said),
            pf_model.Kernel(path) as kernel,
        ):
            rows = kernel.pfctl(list(arguments), lambda: text)
        return subprocess.CompletedProcess(
            arguments, 0, "".join(f"{row}\n" for row in rows), said.getvalue()
        )


class Mac:
    def __init__(self, folder: Path, runner=InProcess):
        self.folder = folder
        program = folder / "pfctl"
        command = [sys.executable, "-IS", pf_model.__file__, str(folder / "kernel.json")]
        program.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        program.chmod(0o755)
        self.pfctl = runner(str(program))

    def journal(self):
        return Journal(self.folder, "this boot")

    def firewall(self):
        return Pf(self.journal(), self.pfctl)

    def kernel(self):
        return pf_model.Kernel(str(self.folder / "kernel.json"))

    def send(self, *packet, **more):
        with self.kernel() as kernel:
            return kernel.send(*packet, **more)

    def is_answered(self, *packet, **more):
        with self.kernel() as kernel:
            return kernel.is_answered(*packet, **more)

    def leaves(self, destination, **more):
        """Whether a packet that is routed to the physical link leaves by it."""
        source = HOST6 if ":" in destination else HOST
        return self.send("en0", source, destination, **more) == ("en0", source)
