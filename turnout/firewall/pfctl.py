"""Every call of pfctl. Only our own anchor is ever loaded or flushed."""

import contextlib
import re
import subprocess
from collections.abc import Iterable

from turnout.core.text import printable
from turnout.firewall.backend import FirewallError

PROGRAM = "/sbin/pfctl"
ANCHOR = "com.apple/000.turnout"  # the stock ruleset calls com.apple/*, in alphabetical order
PATIENCE_SECONDS = 30
MAX_ERROR_LENGTH = 500
_TOKEN = re.compile(r"Token : ([0-9]+)")
_HOOKS = (("rules", 'anchor "com.apple/*"'), ("nat", 'nat-anchor "com.apple/*"'))
# Keeps the last whole line of its input, and loads that when the input ends.
_HEIR = """trap '' HUP INT TERM
while IFS= read -r line; do rules=$line; told=yes; done
[ -z "$told" ] || printf %b "$rules" | "$0" -a "$1" -f -"""


class Pfctl:
    def __init__(self, program: str = PROGRAM) -> None:
        self.program = program

    def enable(self) -> str:
        """pf stays on while anyone holds a token."""
        done = self._run("-E")
        if (found := _TOKEN.search(done.stderr + done.stdout)) is None:
            raise FirewallError("pfctl -E gave no token")
        return found[1]

    def holds(self, token: str) -> bool:
        return token.isdigit() and token in self._run("-s", "References").stdout.split()

    def release(self, token: str) -> None:
        self._run("-X", token)

    def calls_anchor(self) -> bool:
        return all(
            any(line.startswith(hook) for line in self._run("-s", kind).stdout.splitlines())
            for kind, hook in _HOOKS
        )

    def load(self, rules: str) -> None:
        self._run("-a", ANCHOR, "-f", "-", text=rules)

    def loaded(self) -> str:
        return "".join(self._show("-s", kind) for kind in ("nat", "rules"))

    def flush(self) -> None:
        """Not `-F all`, which would take everyone's states too."""
        self.load("")
        if self._show("-s", "Tables").strip():
            self._run("-a", ANCHOR, "-F", "Tables")

    def change(self, table: str, verb: str, addresses: Iterable[str]) -> None:
        self._run(
            "-a", ANCHOR, "-t", table, "-T", verb, "-f", "-", text="\n".join(addresses) + "\n"
        )

    def entries(self, table: str) -> list[str]:
        return self._show("-t", table, "-T", "show").split()

    def states(self) -> str:
        return self._run("-s", "states").stdout

    def kill(self, source: str, destination: str) -> None:
        self._run("-k", source, "-k", destination)

    def _show(self, *arguments: str) -> str:
        """pfctl takes an anchor or a table that does not exist for an error."""
        return self._run("-a", ANCHOR, *arguments, check=False).stdout

    def _run(
        self, *arguments: str, text: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        try:
            done = subprocess.run(
                [self.program, *arguments],
                input=text,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=PATIENCE_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise FirewallError(f"cannot run {self.program}: {error}") from None
        if check and done.returncode:
            said = "; ".join(line for line in done.stderr.splitlines() if "ALTQ" not in line)
            cause = printable(said[-MAX_ERROR_LENGTH:])
            raise FirewallError(f"pfctl {' '.join(arguments)} failed: {cause}")
        return done


class Heir:
    """pf's rules outlive their maker, so a child replaces them when this process ends."""

    def __init__(self, program: str) -> None:
        try:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", _HEIR, program, ANCHOR],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,  # launchd ends a dead job's whole process group
            )
        except OSError as error:
            raise FirewallError(f"cannot start pf's clean-up process: {error}") from None

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def bequeath(self, rules: str) -> None:
        assert self._child.stdin is not None
        try:
            self._child.stdin.write(rules.replace("\n", "\\n").encode() + b"\n")
            self._child.stdin.flush()
        except OSError as error:
            raise FirewallError(f"pf's clean-up process is gone: {error}") from None

    def finish(self) -> bool:
        """Whether it did its work."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.communicate(timeout=PATIENCE_SECONDS)
        return self._child.returncode == 0
