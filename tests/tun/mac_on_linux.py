"""Runs the daemon with the macOS host inside the lab. A real TUN stands in for the utun."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from tests.tun.mac_model import ModelMac
from turnout.core.networks import Attachment
from turnout.daemon import runtime, surroundings
from turnout.firewall import pf
from turnout.gateway.darwin.host import DarwinHost
from turnout.ui.cli.main import main
from turnout.upstream import uplinks

LINK = "utun7"
FAMILIES = {4: b"\0\0\0\x02", 6: b"\0\0\0\x1e"}
TUNSETIFF, TUN_WITHOUT_HEADER, SO_BINDTOIFINDEX = 0x400454CA, 0x1001, 62


def ip(*words):
    subprocess.run(["ip", *words], check=True)


class LinuxMac(ModelMac):
    def run(self, *command):
        match command:
            case ["ifconfig", link, "inet" | "inet6" as family, address, *_]:
                ip("address", "add", address, "dev", link, *["nodad"] * (family == "inet6"))
            case ["ifconfig", link, *options, "up"]:
                ip("link", "set", link, *options, "up")
            case ["route", _, _, verb, _, network, "-interface", link]:
                ip("route", verb.replace("add", "replace"), network, "dev", link)
        return super().run(*command)

    def open_utun(self):
        self["routes"] = [row for row in self["routes"] if row[4] != LINK]
        tun = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", LINK.encode(), TUN_WITHOUT_HEADER))
        device, kernel = socket.socketpair(type=socket.SOCK_SEQPACKET)

        def outwards():
            while packet := os.read(tun, 65536):
                try:
                    kernel.send(FAMILIES[packet[0] >> 4] + packet)
                except OSError:
                    return

        def inwards():
            while frame := kernel.recv(65540):
                assert frame[:4] == FAMILIES[frame[4] >> 4]
                os.write(tun, frame[4:])

        for pump in (outwards, inwards):
            threading.Thread(target=pump, daemon=True).start()
        return device, LINK

    def open_routing_socket(self):
        path = self.lock_path.with_name("routing")
        path.unlink(missing_ok=True)
        routing = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        routing.bind(str(path))
        return routing


class NotedPf:
    """Only notes the policy: what pf makes of one is the firewall tests' matter."""

    def __init__(self, journal):
        self.learned = {}

    def apply(self, policy, changes, repair=False):
        mac["pf"] = {
            "guard": policy.kill_switch,
            "paused": policy.steering.paused,
            "direct": policy.direct,
        }

    def tables(self):
        return set()

    def held(self, table):
        return dict.fromkeys(("bypass", "direct", "withheld"), 0)

    def intact(self):
        return True

    def learn(self, changes=None):
        pass

    expire = close = learn


if __name__ == "__main__":
    mac = LinuxMac(Path(sys.argv.pop(1)))
    surroundings.identify = lambda: Attachment(problem="this stands in for a Mac")
    runtime.own_mark = lambda: None
    runtime.make_host = lambda host_parts: DarwinHost(host_parts, mac, NotedPf)
    pf.restore = lambda journal: mac.__setitem__("pf", None)
    uplinks.bind = lambda sock, index: sock.setsockopt(socket.SOL_SOCKET, SO_BINDTOIFINDEX, index)
    main()
