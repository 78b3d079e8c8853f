"""A program for app rules to match. It runs under a copy of Python that has the rule's name.

Each line on its input is a command, and is answered with a line once it is done.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time

RESEND_SECONDS = 0.2
CHILD_SECONDS = 10
# Each is an event of 40 bytes, and the daemon's buffer for one processor has at most 512 KiB.
RENAMES, RENAMES_AT_ONCE = 16_000, 250


def send(address, port, source_port, payload, seconds):
    """Repeats a datagram until it is echoed, and closes the socket. Returns the source port."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as sender:
        with contextlib.suppress(OSError):
            sender.bind(("", int(source_port)))
            sender.connect((address, int(port)))
            sender.settimeout(RESEND_SECONDS)
            give_up = time.monotonic() + float(seconds)
            while time.monotonic() < give_up:
                try:
                    sender.send(payload.encode())
                    if sender.recv(4096) == payload.encode():
                        break
                except TimeoutError:
                    pass
                except OSError:  # refused while a node or a link is down
                    time.sleep(RESEND_SECONDS)
        return sender.getsockname()[1]


def overflow():
    """Fills one processor's buffer of process events, and stays on that processor."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with open("/proc/self/comm", "r+b", buffering=0) as name:
        own = name.read().strip()
        for count in range(RENAMES):
            name.write(own)
            if count % RENAMES_AT_ONCE == 0:
                time.sleep(0.005)  # other daemons on this machine get the same events


def spawn(kind, python, address, port, payload):
    """Starts another program that sends the payload: as a child, or with no parent or session."""
    command = [python, "-IS", __file__, address, port, "0", payload, str(CHILD_SECONDS)]
    if kind == "child":
        subprocess.Popen(command)
    else:
        subprocess.run(["setsid", "--fork", *command], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        send(*sys.argv[1:])
    else:
        for verb, *arguments in map(str.split, sys.stdin):
            done = {"send": send, "overflow": overflow, "spawn": spawn}[verb](*arguments)
            print(done, flush=True)
