"""The lab, with a small disk for the daemon and more than one way out."""

import contextlib
import ctypes
import errno
import subprocess
from pathlib import Path

from soak import plan
from soak.ledger import Ledger
from soak.service import Service
from tests.lab.neighbours import load_rules, wait_for_link
from tests.lab.plan import DIRECT_RESOLVER, LAN_GATEWAY, LAN_HOST
from tests.lab.program import PROGRAM
from turnout.control.client import ControlClient

CLONE_NEWNS = 0x20000
DISK_SIZE = "16m"
TREE = Path(__file__).parent.parent
# The daemon and the programs must ask the same address and port for their connection entries to
# collide, and the lab's own server holds port 53.
RESOLVER_ON_PORT_53 = f"""table ip resolver {{
    chain in {{ type filter hook prerouting priority raw; ip daddr != {DIRECT_RESOLVER} notrack; }}
    chain out {{ type filter hook output priority raw; ip saddr != {DIRECT_RESOLVER} notrack; }}
    chain port {{
        type nat hook prerouting priority dstnat
        meta l4proto {{ tcp, udp }} th dport 53 dnat to {DIRECT_RESOLVER}:{plan.RESOLVER_PORT}
    }}
}}
"""


def keep_mounts_private():
    """Call it before any thread starts."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


class Stage:
    def __init__(self, lab, kill_switch, offload, log, findings, with_apps=False):
        self.lab, self.findings = lab, findings
        self.lockdown = kill_switch == "lockdown"
        self.disk = lab.folder / "disk"
        self.disk.mkdir()
        options = f"size={DISK_SIZE},mode=700"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "soak", self.disk], check=True)
        lab.exits.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        config, state = self.disk / "config.yaml", self.disk / "state"
        self._env = {
            "TURNOUT_CONFIG": str(config),
            "TURNOUT_STATE": str(state),
            "PYTHONPATH": str(TREE),
        }
        self.control = ControlClient(state / "control.sock")
        document = plan.configuration(lab, kill_switch, offload, with_apps)
        self.ledger = Ledger(config, document, self.control, findings)
        self.service = Service(lab.host, self._env, log, findings)
        self.uplink = plan.UPLINKS[0]
        load_rules(lab.internet, RESOLVER_ON_PORT_53)

    def add_uplinks(self):
        lab, (home, beside, away) = self.lab, plan.UPLINKS
        lab.host.ip(
            f"link add {away.link} type veth peer {away.far_link} netns {lab.internet.name}"
        )
        for uplink in (beside, away):
            lab.internet.ip(*_addressed(uplink.far_link, uplink.router))
        # Once round, since a link that has been up is listed differently from a new one.
        for uplink in (away, home):
            self.unplug()
            self.plug(uplink)

    def unplug(self):
        link = self.uplink.link
        self.lab.host.ip(f"link set {link} down", f"address flush dev {link}")

    def plug(self, uplink):
        """Does what a DHCP client would."""
        self.uplink = uplink
        self.lab.host.ip(
            *_addressed(uplink.link, uplink.host),
            *(f"route replace default via {router} dev {uplink.link}" for router in uplink.router),
        )
        wait_for_link(self.lab.host, uplink.link)
        wait_for_link(self.lab.internet, uplink.far_link)

    def change_address(self, pair):
        """Takes a new lease from the same router, while the link stays up."""
        link, old = self.uplink.link, self.uplink.host
        self.lab.host.ip(
            f"address delete {old.v4}/24 dev {link}", f"address delete {old.v6}/64 dev {link}"
        )
        self.plug(self.uplink._replace(host=pair))

    def unplug_lan(self):
        self.lab.lan.ip("link set eth0 down")

    def plug_lan(self):
        defaults = (f"route replace default via {router}" for router in LAN_GATEWAY)
        self.lab.lan.ip(*_addressed("eth0", LAN_HOST), *defaults)
        wait_for_link(self.lab.lan, "eth0")
        wait_for_link(self.lab.host, "lan0")

    def fill_disk(self):
        with open(self.disk / "ballast", "ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free_disk(self):
        (self.disk / "ballast").unlink()

    def state(self):
        state = self.lab.host.state()
        with self.lab.host.entered():
            for setting in Path("/proc/sys/net/netfilter").glob("nf_conntrack_*"):
                if setting.name != "nf_conntrack_count":
                    with contextlib.suppress(OSError):
                        state[str(setting)] = setting.read_text()
        return state | {"processes": self.lab.host.pids()}

    def command(self, *argv):
        return self.lab.host.attempt(PROGRAM, *argv, env=self._env)


def _addressed(link, pair):
    return [
        f"link set {link} up",
        f"address replace {pair.v4}/24 dev {link}",
        f"address replace {pair.v6}/64 dev {link} nodad",
    ]
