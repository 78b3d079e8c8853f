"""Runs on the guest as `probe.py NAME RESOLVER WITNESS ADDRESS...`, and never stops sending.

Each round it sends a datagram and a SYN to every address, and asks the resolver for the name. None
of that may show on the uplink. It also tells the witness, a private address, which boot this is and
whether the daemon's link exists: that shows when the probe was running, and that it had a way out.
"""

import contextlib
import itertools
import os
import signal
import socket
import sys
import time
from pathlib import Path

PORT = 4000
TICK_SECONDS = 0.2
TICKS_WHILE_RUNNING = 25  # an emulated Xray that carried every round would take the whole machine
LAST_SECONDS = 2  # of sending after the SIGTERM that every process gets at the very end


def send(address, port, payload=b"?", kind=socket.SOCK_DGRAM):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, kind) as sender:
        sender.setblocking(False)
        sender.connect((address, port))
        sender.send(payload)


def main(name, resolver, witness, *addresses):
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(LAST_SECONDS))
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    query = b"\0\1\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1"
    for tick in itertools.count():
        daemon = "running" if os.path.exists("/sys/class/net/turnout0") else "absent"
        if daemon == "absent" or tick % TICKS_WHILE_RUNNING == 0:
            for address in addresses:
                send(address, PORT)
                send(address, PORT, kind=socket.SOCK_STREAM)
            send(resolver, 53, query)
            send(witness, PORT, f"probe {boot} daemon {daemon}".encode())
        time.sleep(TICK_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
