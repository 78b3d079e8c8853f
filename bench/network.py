"""The private network: an `Internet`, and a `Host` linked to it for each contender.

Nothing is linked to the real network. The namespaces have no names and every process dies with
the harness, so neither outlives it, however it ends.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

SITES = "203.0.113.0/24"
SITE = "203.0.113.10"  # also the resolver
FAR_SITE = "203.0.113.20"  # the rules send it through the node
VLESS_NODE, SOCKS_NODE = "198.51.100.1", "198.51.100.2"
SITE_NAME = "www.site.example"
PLAIN_PORT, TLS_PORT = 5201, 443
SOCKS_PORT, HTTP_PORT, DNS_PORT, REDIRECT_PORT, VLESS_PORT = 1080, 1081, 1053, 1090, 8443

TIMEOUT = 60
SEARCH_PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]
)
# Built from nothing, so that the user's proxy and Turnout settings stay out.
ENVIRONMENT = {"PATH": SEARCH_PATH, "LANG": "C.UTF-8"}
# Sockets in these would take look-ups out of the namespace.
_SYSTEM_SERVICES = ("/run/systemd", "/run/dbus", "/run/nscd")
_numbers = count()


class BenchError(Exception):
    """Something that the run needs is missing or broke."""


def find(program: str) -> str | None:
    return shutil.which(program, path=SEARCH_PATH)


class Process:
    """A background process, with its output in a file."""

    def __init__(self, command: list[str], log: Path, stdin: Path | None = None) -> None:
        self.log = log
        with log.open("wb") as output, open(stdin or os.devnull, "rb") as source:
            self._child = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                stdin=source if stdin else subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=ENVIRONMENT,
                start_new_session=True,
            )
        self.pid = self._child.pid

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_until(self, condition, what: str) -> None:
        give_up = time.monotonic() + TIMEOUT
        while True:
            ended = self._child.poll() is not None
            if not ended and condition():
                return
            if ended or time.monotonic() > give_up:
                raise BenchError(f"{what}: {self.output.strip()[-600:] or 'no output'}")
            time.sleep(0.004)

    def finish(self, interrupt: bool = False) -> None:
        """Ends its input, or interrupts it, and lets it exit by itself."""
        if interrupt:
            self._child.send_signal(signal.SIGINT)
        self._child.communicate(timeout=TIMEOUT)

    def kill(self) -> None:
        if self._child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.communicate()


class Machine:
    def __init__(self, parent_folder: Path, exits: ExitStack) -> None:
        self.folder = parent_folder / str(next(_numbers))
        self.folder.mkdir(mode=0o700)
        self._exits = exits
        hold = ["unshare", "--net", "--mount", "sh", "-c", "echo entered; exec cat"]
        holder = Process(hold, self.folder / "namespace.log")
        exits.callback(holder.kill)
        holder.wait_until(lambda: "entered" in holder.output, "cannot make a namespace")
        self.pid = holder.pid
        self._enter = ["nsenter", "--target", str(self.pid), "--net", "--mount"]
        resolvers = self.write("resolv.conf", f"nameserver {SITE}\n")
        self.run(
            "sh",
            "-ec",
            """[ ! -e /etc/resolv.conf ] || mount --bind "$0" /etc/resolv.conf
            for folder; do [ ! -d "$folder" ] || mount -t tmpfs none "$folder"; done
            ip link set lo up
            cd /proc/sys/net/ipv4
            echo 0 > tcp_max_tw_buckets
            echo 10000 65000 > ip_local_port_range
            # Closed connections would otherwise fill the table that all namespaces share.
            for timeout in ../netfilter/nf_conntrack_tcp_timeout_time_wait \\
                           ../netfilter/nf_conntrack_tcp_timeout_close; do
                [ ! -e $timeout ] || echo 1 > $timeout
            done""",
            resolvers,
            *_SYSTEM_SERVICES,
        )

    def write(self, name: str, text: str) -> Path:
        (path := self.folder / name).write_text(text)
        return path

    def run(self, *command: object, text: str = "") -> str:
        words = [*self._enter, *map(str, command)]
        done = subprocess.run(
            words, input=text, capture_output=True, text=True, env=ENVIRONMENT, timeout=TIMEOUT * 2
        )
        if done.returncode:
            raise BenchError(f"{command[0]} failed: {done.stderr.strip()}")
        return done.stdout

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", text="\n".join(commands) + "\n")

    def start(self, *command: object, stdin: Path | None = None) -> Process:
        log = self.folder / f"{next(_numbers)}.log"
        process = Process([*self._enter, *map(str, command)], log, stdin)
        self._exits.callback(process.kill)
        return process

    def listens(self, port: int) -> bool:
        return f":{port:04X} 00000000:0000 0A" in Path(f"/proc/{self.pid}/net/tcp").read_text()


class Internet(Machine):
    """Holds the sites and the VLESS node, whose traffic to a site comes from `VLESS_NODE`."""

    def __init__(self, parent_folder: Path, exits: ExitStack) -> None:
        super().__init__(parent_folder, exits)
        self.subnets = count(1)
        self.ip(
            f"address add {VLESS_NODE}/32 dev lo",
            f"route add local {SITES} dev lo src {VLESS_NODE}",
        )
        self.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")


class Host(Machine):
    """The load is sent from `client`, and a contender's own sockets use `own`."""

    def __init__(self, internet: Internet, exits: ExitStack) -> None:
        super().__init__(internet.folder, exits)
        subnet = next(internet.subnets)
        self.router, self.own, self.client = (f"198.18.{subnet}.{last}" for last in (1, 2, 3))
        internet.ip(
            f"link add isp{subnet} type veth peer name eth0 netns {self.pid}",
            f"address add {self.router}/24 dev isp{subnet}",
            f"link set isp{subnet} up",
        )
        self.ip(
            f"address add {self.own}/24 dev eth0",
            f"address add {self.client}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {self.router} src {self.own}",
            "link show eth0",  # makes the kernel finish bringing it up, here and below
        )
        internet.ip(f"link show isp{subnet}")


class SocksHost(Host):
    """Apart from the sites, since Turnout lets no remote client reach its own machine."""

    def __init__(self, internet: Internet, exits: ExitStack) -> None:
        super().__init__(internet, exits)
        self.ip(
            f"address add {SOCKS_NODE}/32 dev eth0",
            f"route add {SITES} via {self.router} src {SOCKS_NODE}",
        )
        internet.ip(f"route add {SOCKS_NODE} via {self.own}")
