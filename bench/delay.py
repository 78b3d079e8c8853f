"""Holds back what one address sends to a network, on a kernel without netem.

usage: delay.py SOURCE NETWORK SECONDS. The packets are routed into a TUN device and written back
to it later, so handshakes are delayed too. It ends with its input, and leaves nothing behind.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

LINK, TABLE = "delay0", "80"
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def hold_back(device: int, seconds: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        patience = max(0, held[0][0] - time.monotonic()) if held else None
        readable, _, _ = select.select([device, sys.stdin], [], [], patience)
        if sys.stdin in readable:
            return
        if readable:
            held.append((time.monotonic() + seconds, os.read(device, 65536)))
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])


def main() -> None:
    source, network, seconds = sys.argv[1:]
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", LINK.encode(), IFF_TUN | IFF_NO_PI))
    for name, value in (
        (f"{LINK}/accept_local", 1),
        (f"{LINK}/rp_filter", 0),
        ("all/rp_filter", 0),
    ):
        Path("/proc/sys/net/ipv4/conf", name).write_text(str(value))
    rule = ["from", source, "to", network, "iif", "lo", "table", TABLE]
    subprocess.run(["ip", "link", "set", LINK, "up"], check=True)
    subprocess.run(["ip", "route", "add", network, "dev", LINK, "table", TABLE], check=True)
    subprocess.run(["ip", "rule", "add", *rule], check=True)
    print("ready", flush=True)
    hold_back(device, float(seconds))
    subprocess.run(["ip", "rule", "del", *rule], check=True)


if __name__ == "__main__":
    main()
