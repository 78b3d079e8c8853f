"""Applies a policy to pf, in an anchor of our own. Calls block; make them from one thread."""

import bisect
import contextlib
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from turnout.core.text import printable
from turnout.firewall import pf_rules
from turnout.firewall.journal import Journal
from turnout.firewall.pf_rules import address, is_guarded, table_of, uses_bypass
from turnout.firewall.policy import (
    LIVE_TABLE,
    PERSISTENT_TABLE,
    Changes,
    FirewallError,
    Learned,
    Policy,
    Range,
)

PROGRAM = "/sbin/pfctl"
ANCHOR = "com.apple/000.turnout"  # the stock ruleset calls com.apple/*, in alphabetical order
TIMEOUT = 30
MAX_ERROR_LENGTH = 500
_TOKEN = re.compile(r"Token : ([0-9]+)")
_HOOK = 'anchor "com.apple/*"'
# Keeps the last whole line of its input, and loads that when the input ends.
_HEIR = """trap '' HUP INT TERM
while IFS= read -r line; do rules=$line; told=yes; done
[ -z "$told" ] || printf %b "$rules" | "$0" -a "$1" -f -"""

# Outbound: `ALL tcp SOURCE -> [TRANSLATED ->] DESTINATION STATE`. Inbound has `<-`.
_OUTBOUND = re.compile(r"^(\S+) (\S+) (\S+)(?: -> \S+)? -> (\S+)", re.MULTILINE)

TOKEN = "pf.token"
# Each call is a transaction of its own, so those that shut come before those that open.
_STEPS = (("withheld", "add"), ("bypass", "delete"), ("withheld", "delete"), ("bypass", "add"))


class Pfctl:
    """Makes every call of pfctl. Only our own anchor is ever loaded or flushed."""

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
        return any(line.startswith(_HOOK) for line in self._run("-s", "rules").stdout.splitlines())

    def load(self, rules: str) -> None:
        self._run("-a", ANCHOR, "-f", "-", text=rules)

    def loaded(self) -> str:
        return self._show("-s", "rules")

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
                timeout=TIMEOUT,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise FirewallError(f"cannot run {self.program}: {error}") from None
        if check and done.returncode:
            said = "; ".join(line for line in done.stderr.splitlines() if "ALTQ" not in line)
            cause = printable(said[-MAX_ERROR_LENGTH:])
            raise FirewallError(f"pfctl {' '.join(arguments)} failed: {cause}")
        return done


class ExitHook:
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

    def load_at_exit(self, rules: str) -> None:
        assert self._child.stdin is not None
        try:
            self._child.stdin.write(rules.replace("\n", "\\n").encode() + b"\n")
            self._child.stdin.flush()
        except OSError as error:
            raise FirewallError(f"pf's clean-up process is gone: {error}") from None

    def finish(self) -> bool:
        """Whether it did its work."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.communicate(timeout=TIMEOUT)
        return self._child.returncode == 0


def disallowed(
    listing: str, policy: Policy, learned: Mapping[str, Learned]
) -> set[tuple[str, str]]:
    """Finds, in pfctl's list of states, the flows that the policy no longer lets out.

    As pairs of source and destination, which is all that pfctl can kill by.
    """
    tun = policy.steering.tun if policy.steering else None
    if tun is None and not policy.kill_switch:
        return set()
    pairs = set()
    for link, protocol, near, far in _OUTBOUND.findall(listing):
        (source, _), (destination, port) = _endpoint(near), _endpoint(far)
        if link in ("lo0", tun) or source == destination or address(destination).is_loopback:
            continue
        is_dns = port == "53" and protocol in ("tcp", "udp")
        if is_dns or (is_guarded(policy) and not _is_open(destination, policy, learned)):
            pairs.add((source, destination))
    return pairs


def _endpoint(text: str) -> tuple[str, str]:
    """`192.0.2.1:80` or `2001:db8::1[80]`, or either with no port."""
    host, _, port = text.rstrip("]").partition(":" if text.count(":") == 1 else "[")
    return str(address(host)), port


def _is_open(destination: str, policy: Policy, learned: Mapping[str, Learned]) -> bool:
    if table := table_of(learned.get(destination), policy):
        return table == "bypass"
    return _holds(policy.direct, destination) or _holds(policy.private, destination)


def _holds(ranges: Sequence[Range], text: str) -> bool:
    """The ranges are in order, IPv4 first."""
    wanted = _rank(text)
    after = bisect.bisect(ranges, wanted, key=lambda each: _rank(each[0]))
    return after > 0 and wanted <= _rank(ranges[after - 1][1])


def _rank(text: str) -> tuple[int, int]:
    parsed = address(text)
    return parsed.version, int(parsed)


class Pf:
    def __init__(self, journal: Journal, pfctl: Pfctl | None = None) -> None:
        self._journal, self._pfctl = journal, pfctl or Pfctl()
        self._exit_hook: ExitHook | None = None
        self._policy: Policy | None = None
        self._loaded = ""
        self.learned: dict[str, Learned] = {}

    def apply(self, policy: Policy, changes: Changes, repair: bool = False) -> None:
        """Rules and tables change in one transaction; then disallowed states are killed."""
        now = time.time()
        merged = self.learned | dict(changes)
        learned = {each: entry for each, entry in merged.items() if entry and entry.expires > now}
        previous = None if repair else self._policy
        rules = pf_rules.ruleset(policy, self._contents(policy, learned, previous))
        if previous is None and not self._pfctl.calls_anchor():
            raise FirewallError(
                "pf's main ruleset does not call the anchors under com.apple/, so Turnout's rules "
                "would do nothing; `sudo pfctl -f /etc/pf.conf` loads the stock one"
            )
        exit_hook = self._running_exit_hook()
        if self._policy is None and PERSISTENT_TABLE not in self.tables():
            exit_hook.load_at_exit("")
        self._pfctl.load(rules)
        self._policy, self.learned = policy, learned
        exit_hook.load_at_exit(pf_rules.leftover(policy))
        self._enable()
        self._loaded = self._pfctl.loaded()
        self._kill_disallowed()

    def learn(self, changes: Changes) -> None:
        """As on Linux, an open flow outlasts its bypass entry."""
        assert self._policy is not None
        now = time.time()
        fresh = {each: entry for each, entry in changes.items() if entry and entry.expires > now}
        steps = defaultdict(list)
        for each in changes:
            old, new = (table_of(at.get(each), self._policy) for at in (self.learned, fresh))
            if old and old != new:
                steps[old, "delete"].append(str(address(each)))
            if new and old != new:
                steps[new, "add"].append(str(address(each)))
        for step in _STEPS:
            if step in steps:
                self._pfctl.change(*step, steps[step])
        for each in changes:
            self.learned.pop(each, None)
        self.learned |= fresh
        if ("withheld", "add") in steps:
            self._kill_disallowed()

    def expire(self) -> None:
        """pf's entries have no lifetime of their own."""
        now = time.time()
        self.learn({each: None for each, entry in self.learned.items() if entry.expires <= now})

    def intact(self) -> bool:
        """pf tells nobody when it is switched off or flushed, so it has to be asked."""
        return (
            self._exit_hook is not None
            and self._exit_hook.alive
            and self._pfctl.holds(self._journal.settings.get(TOKEN, ""))
            and self._pfctl.calls_anchor()
            and self._pfctl.loaded() == self._loaded
            and self._still_withholds()
        )

    def tables(self) -> set[str]:
        rules = self._pfctl.loaded()
        return {name for name in (LIVE_TABLE, PERSISTENT_TABLE) if f'label "{name}"' in rules}

    def held(self, table: str) -> dict[str, int]:
        """The live rules and the guard share their tables."""
        return {name: len(self._pfctl.entries(name)) for name in ("bypass", "direct", "withheld")}

    def close(self) -> None:
        """The steering goes, and the guard stays."""
        exit_hook, self._exit_hook = self._exit_hook, None
        if exit_hook is not None and not exit_hook.finish() and self._policy is not None:
            self._pfctl.load(pf_rules.leftover(self._policy))
        self._policy = None

    def _contents(
        self, policy: Policy, learned: dict[str, Learned], previous: Policy | None
    ) -> dict[str, list[str]]:
        """Only the tables that differ: one being replaced counts twice against the limit."""
        contents: dict[str, list[str]] = {}
        if previous is None or previous.direct != policy.direct:
            contents["direct"] = pf_rules.networks(policy.direct)
        if previous is None or previous.private != policy.private:
            contents["private"] = pf_rules.networks(policy.private)
        if (
            previous is None
            or learned != self.learned
            or uses_bypass(previous) != uses_bypass(policy)
        ):
            contents |= {"bypass": [], "withheld": []}
            for each, entry in learned.items():
                if table := table_of(entry, policy):
                    contents[table].append(str(address(each)))
        return contents

    def _still_withholds(self) -> bool:
        """Only `withheld` is read back, since an emptied table of the others opens nothing."""
        withheld = sum(not entry.bypass for entry in self.learned.values())
        return not withheld or len(self._pfctl.entries("withheld")) == withheld

    def _running_exit_hook(self) -> ExitHook:
        if self._exit_hook is None or not self._exit_hook.alive:
            if self._exit_hook is not None:
                self._exit_hook.finish()
            self._exit_hook = ExitHook(self._pfctl.program)
            if self._policy is not None:
                self._exit_hook.load_at_exit(pf_rules.leftover(self._policy))
        return self._exit_hook

    def _enable(self) -> None:
        """A crashed daemon's token is taken over, so that tokens do not pile up."""
        if (token := self._journal.settings.get(TOKEN)) is not None:
            if self._pfctl.holds(token):
                return
            self._journal.forget([TOKEN])
        token = self._pfctl.enable()
        try:
            self._journal.remember({TOKEN: token})
        except BaseException:
            self._pfctl.release(token)  # nobody could release it later
            raise

    def _kill_disallowed(self) -> None:
        if self._policy is not None:
            for pair in disallowed(self._pfctl.states(), self._policy, self.learned):
                self._pfctl.kill(*pair)


def restore(journal: Journal, pfctl: Pfctl | None = None) -> None:
    """Empties our anchor and gives up our token. It needs no daemon, and may be repeated."""
    pfctl = pfctl or Pfctl()
    pfctl.flush()
    if (token := journal.settings.get(TOKEN)) is not None:
        if pfctl.holds(token):
            pfctl.release(token)
        journal.forget([TOKEN])
