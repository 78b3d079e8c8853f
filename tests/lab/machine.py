"""One network namespace, treated as a machine."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.waiting import eventually
from turnout.firewall.sysctl_linux import journal_copy

# Generous, because only a failing test ever waits this long.
TIMEOUT = 20
SEARCH_PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]
)
# Built from nothing, so that the developer's proxy and Turnout settings stay out of the lab.
ENVIRONMENT = {"PATH": SEARCH_PATH, "LANG": "C.UTF-8"}


def need(*names):
    """The path of the first of these programs that is installed. Skips the test without one."""
    for name in names:
        if path := shutil.which(name, path=SEARCH_PATH):
            return path
    pytest.skip(f"needs the program {names[0]}")


def need_tun():
    if not Path("/dev/net/tun").exists():
        pytest.skip("needs /dev/net/tun")


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


class Machine:
    def __init__(self, name, folder, exits):
        self.name = name
        self._folder = folder
        self._exits = exits
        self._children = []
        self._ip = need("ip")
        # `ip netns exec` mounts the files of this folder over those in /etc.
        self._etc = Path("/etc/netns") / name
        added = subprocess.run([self._ip, "netns", "add", name], capture_output=True, text=True)
        if added.returncode:
            pytest.skip(f"needs network namespaces: {added.stderr.strip()}")
        exits.callback(self._destroy)
        self._etc.mkdir(parents=True)
        # Other sources, such as systemd-resolved's, would take look-ups out of the lab.
        (self._etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
        self.sysctl("net/ipv6/conf/all/accept_dad", 0)
        self.sysctl("net/ipv6/conf/default/accept_dad", 0)

    def _destroy(self):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for child in self._children:
            child.kill()
            child.wait()
        shutil.rmtree(self._etc, ignore_errors=True)
        with self.entered():
            if left := journal_copy():
                left.unlink(missing_ok=True)
        subprocess.run([self._ip, "netns", "delete", self.name], check=True)

    def pids(self):
        """The live processes on this machine, all of which the lab started or caused."""
        listed = subprocess.check_output([self._ip, "netns", "pids", self.name])
        return {int(pid) for pid in listed.split()} - {os.getpid()}

    @contextlib.contextmanager
    def entered(self):
        """Moves this thread here. Sockets and threads made meanwhile stay for good."""
        with open("/proc/thread-self/ns/net") as origin, open(f"/run/netns/{self.name}") as target:
            _join(target)
            try:
                yield
            finally:
                _join(origin)

    def socket(self, family, kind=socket.SOCK_STREAM, protocol=0):
        """A socket on this machine, closed with the lab."""
        with self.entered():
            made = self._exits.enter_context(socket.socket(family, kind, protocol))
        made.settimeout(TIMEOUT)
        return made

    def sysctl(self, key, value):
        with self.entered():
            Path("/proc/sys", key).write_text(str(value))

    def set_resolvers(self, *addresses, search=None):
        lines = [f"nameserver {address}" for address in addresses]
        if search:
            lines.append(f"search {search}")
        (self._etc / "resolv.conf").write_text("\n".join(lines) + "\n")

    def ip(self, *commands):
        """Runs these `ip` commands in one process."""
        batch = [self._ip, "-netns", self.name, "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands) + "\n", text=True, check=True)

    def invocation(self, argv, env):
        return {
            "args": [self._ip, "netns", "exec", self.name, *map(str, argv)],
            "env": ENVIRONMENT | {"HOME": str(self._folder)} | (env or {}),
            "cwd": self._folder,
        }

    def attempt(self, *argv, env=None, stdin=""):
        """Runs a program to its end, whatever its exit status."""
        return subprocess.run(
            **self.invocation(argv, env),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT,
        )

    def run(self, *argv, **options):
        """The output of a program that must succeed."""
        result = self.attempt(*argv, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def spawn(self, *argv, log, ready, env=None):
        """Starts a program that ends with the lab, and waits until `ready()` is true."""
        with log.open("ab") as sink:
            child = subprocess.Popen(
                **self.invocation(argv, env), stdin=subprocess.DEVNULL, stdout=sink, stderr=sink
            )
        self._children.append(child)
        eventually(lambda: child.poll() is not None or ready(), f"{argv[0]} is ready")
        assert child.poll() is None, log.read_text()
        return child

    def listeners(self):
        """Each listening TCP socket, as (address, port)."""
        ends = (row.split()[3].rpartition(":") for row in self.run("ss", "-Hltn").splitlines())
        return {(address.strip("[]"), int(port)) for address, _, port in ends}

    def state(self):
        """All that a gateway might change and must put back."""
        commands = {
            "firewall": [need("nft"), "--stateless", "list", "ruleset"],
            "rules4": ["ip", "-4", "rule"],
            "rules6": ["ip", "-6", "rule"],
            "routes4": ["ip", "-4", "route", "show", "table", "all"],
            "routes6": ["ip", "-6", "route", "show", "table", "all"],
            "links": ["ip", "-oneline", "link"],
            "addresses": ["ip", "-brief", "address"],
            "resolv.conf": ["cat", "/etc/resolv.conf"],
        }
        state = {part: self.run(*argv).splitlines() for part, argv in commands.items()}
        with self.entered():
            for pattern in ("ipv4/ip_*", "ipv[46]/fwmark_reflect", "ipv[46]/conf/*/*"):
                for setting in Path("/proc/sys/net").glob(pattern):
                    with contextlib.suppress(OSError):  # a few cannot be read until set
                        state[str(setting)] = setting.read_text()
        return state
