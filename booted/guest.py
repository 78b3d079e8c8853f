"""A booted Debian that takes the place of the lab's `host`, and is steered over inbound SSH."""

import contextlib
import json
import shlex
import subprocess
from pathlib import Path

from booted.image import USER
from tests.lab import plan
from tests.lab.clients import REFUSED
from tests.lab.machine import need
from tests.waiting import eventually

# Emulation is ten to fifty times slower than this machine, and only a failing test waits this long.
TIMEOUT = 900
WITNESS = "10.255.255.1"
# Newer processors, and the kernel's own checks and hardening, are slow to emulate.
KERNEL_OPTIONS = (
    "mitigations=off cryptomgr.notests init_on_alloc=0 nokaslr net.ifnames=0 quiet "
    "systemd.mask=e2scrub_reap.service"
)
MACHINES = {
    "amd64": ("qemu-system-x86_64", "-machine pc -cpu Westmere", "ttyS0"),
    "arm64": ("qemu-system-aarch64", "-machine virt -cpu cortex-a72", "ttyAMA0"),
}
PROBE_UNIT = """\
[Unit]
DefaultDependencies=no
[Service]
ExecStart=/usr/bin/python3 -IS /usr/local/lib/probe.py {arguments}
[Install]
WantedBy=sysinit.target
"""
NETWORK_STATE = """
    sudo nft --stateless list ruleset; ip -4 rule; ip -6 rule; ip -brief link
    for family in -4 -6; do ip $family route show table all | sed 's/expires [0-9]*sec//'; done
    grep . /proc/sys/net/ipv[46]/conf/*/{forwarding,send_redirects,accept_ra} || true
    resolvectl dns; resolvectl domain; readlink /etc/resolv.conf
"""


def wait_until(probe, what):
    """A probe of an emulated machine is slow and costly."""
    return eventually(probe, what, timeout=TIMEOUT, every=1)


class Guest:
    """`eth0` is its uplink, set up by DHCP, and `eth1` leads to the lab's `lan`."""

    def __init__(self, lab, image):
        self.lab, self.image = lab, image
        self.console = lab.folder / "console.log"
        self._probed = None
        self._bridge_links()
        self._serve_dhcp()
        program, machine, console = MACHINES[image.arch]
        arguments = f"""
            {machine} -accel tcg -m 2048 -display none -snapshot -serial file:{self.console}
            -device virtio-rng-pci
            -netdev tap,id=uplink,ifname=tap-eth0,script=no,downscript=no
            -netdev tap,id=lan,ifname=tap-lan0,script=no,downscript=no
            -device virtio-net-pci,netdev=uplink,romfile= -device virtio-net-pci,netdev=lan,romfile=
        """.split()
        self.process = lab.host.spawn(
            need(program),
            *arguments,
            *("-kernel", image.folder / "kernel", "-initrd", image.folder / "initrd"),
            *("-append", f"root=/dev/vda rw console={console} {KERNEL_OPTIONS}"),
            *("-drive", f"file={image.folder / 'disk'},format=raw,if=virtio"),
            log=lab.folder / "qemu.log",
            ready=self.console.exists,
        )
        self._await_boot(after="")

    def _bridge_links(self):
        host = self.lab.host
        for scope in ("all", "default"):
            host.sysctl(f"net/ipv6/conf/{scope}/disable_ipv6", 1)
        for link in ("eth0", "lan0"):
            host.ip(
                f"address flush dev {link}",
                f"link add br-{link} up type bridge mcast_snooping 0",
                f"tuntap add tap-{link} mode tap",
                f"link set {link} master br-{link}",
                f"link set tap-{link} master br-{link} up",
            )

    def _serve_dhcp(self):
        log = self.lab.folder / "dhcp.log"
        self.lab.internet.spawn(
            need("dnsmasq"),
            *("--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=", "--user=root"),
            *("--port=0", "--interface=isp0", "--no-ping", "--leasefile-ro", "--log-facility=-"),
            *(f"--dhcp-range={address},{address}" for address in plan.HOST),
            "--enable-ra",
            f"--dhcp-option=option:dns-server,{plan.ROUTER.v4}",
            f"--dhcp-option=option6:dns-server,[{plan.ROUTER.v6}]",
            log=log,
            ready=lambda: "IP range" in log.read_text(),
        )

    def attempt(self, script, stdin=b""):
        """Runs a shell script as the machine's owner, whatever its exit status."""
        assert self.process.poll() is None, (self.lab.folder / "qemu.log").read_text()
        options = [
            *("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"),
            *("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=20"),
            *("ControlMaster=auto", "ControlPersist=yes", f"ControlPath={self.lab.folder}/ssh"),
        ]
        command = [need("ssh"), "-F/dev/null", "-i", self.image.folder / "key"]
        command += [*(f"-o{option}" for option in options), f"{USER}@{plan.HOST.v4}", script]
        done = subprocess.run(
            **self.lab.internet.invocation(command, None),
            input=stdin,
            capture_output=True,
            timeout=TIMEOUT,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        return done

    def __call__(self, script, stdin=b""):
        """The output of a script in which every command must succeed."""
        done = self.attempt(f"set -eo pipefail\n{script}", stdin)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def write(self, path, content, mode="644"):
        """A path that is not absolute is in the owner's home, and the file is the owner's."""
        data = content.encode() if isinstance(content, str) else content
        sudo = "sudo" if path.startswith("/") else ""
        self(f"{sudo} install -D -m {mode} /dev/stdin {shlex.quote(path)}", data)

    def install(self, package):
        self.write(f"/tmp/{package.name}", package.read_bytes())
        return self(f"sudo DEBIAN_FRONTEND=noninteractive apt-get install -y /tmp/{package.name}")

    def status(self):
        return json.loads(self("turnout status --json"))

    def journal(self):
        return self("sudo journalctl -u turnout -u turnout-guard -o short-monotonic")

    def daemon_pid(self):
        return int(self("systemctl show -P MainPID turnout"))

    def network_state(self):
        return self(NETWORK_STATE).splitlines()

    def route(self, host, program="curl -4"):
        """The route of a request to a site's name or IPv4 address, or REFUSED."""
        done = self.attempt(f"{program} -sf -m 20 http://{host}/")
        return REFUSED if done.returncode else plan.Seen.parse(done.stdout.encode()).route

    def await_route(self, host, route, program="curl -4"):
        wait_until(lambda: self.route(host, program) == route, f"{host} takes {route}")

    def boot_id(self):
        return self.attempt("cat /proc/sys/kernel/random/boot_id").stdout.strip()

    def reboot(self):
        before = self.boot_id()
        self.attempt("sudo systemctl reboot")
        self._await_boot(after=before)

    def power_off(self):
        self.attempt("sudo systemctl poweroff")
        self.process.wait(TIMEOUT)

    def _await_boot(self, after):
        wait_until(lambda: self.boot_id() not in ("", after), "the machine has booted")
        self.attempt("systemctl is-system-running --wait")
        wait_until(lambda: plan.HOST.v6 in self("ip address show eth0"), "it has IPv6")

    def start_probe(self, site):
        """From now on, also across boots, a program tries to reach `site`."""
        self._probed = site
        arguments = " ".join([site.name, plan.ROUTER.v4, WITNESS, *site.addresses])
        self.write("/usr/local/lib/probe.py", Path(__file__).with_name("probe.py").read_text())
        self.write("/etc/systemd/system/probe.service", PROBE_UNIT.format(arguments=arguments))
        self("sudo systemctl enable --now probe")

    def leaks(self):
        """What the uplink has shown of the probe's traffic."""
        wire, site = self.lab.wire, self._probed
        # A SOCKS node is not encrypted, so only the queries on port 53 count.
        label = site.name.partition(".")[0].encode()
        is_asked = any(each.port == 53 and label in each.data for each in wire.packets())
        return set(wire.to(*site.addresses)) | ({site.name} if is_asked else set())

    def await_probe(self, daemon):
        """Waits until the probe has had a way out with the daemon `running` or `absent`."""
        text, earlier = f"daemon {daemon}".encode(), len(self.lab.wire.packets())
        wait_until(
            lambda: sum(text in each.data for each in self.lab.wire.packets()[earlier:]) > 1,
            f"the probe has run with the daemon {daemon}",
        )

    @contextlib.contextmanager
    def no_leak(self):
        self.await_probe("running")
        self.lab.wire.forget()
        yield
        assert not self.leaks(), self.leaks()
