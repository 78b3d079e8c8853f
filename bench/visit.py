"""Looks a name up as any program does, sends a request, and times the reply's first byte.

usage: visit.py NAME PORT. Prints JSON, with the source address that the site saw.
"""

import json
import os
import socket
import sys
import time

TAG = b"loadgen-"  # the load generator's
NOBODY = 65534


def visit(name: str, port: int) -> dict:
    began = time.perf_counter()
    family, kind, _, _, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
    resolved = time.perf_counter()
    with socket.socket(family, kind) as site:
        site.settimeout(5)
        site.connect(address)
        site.sendall(b"GET /%sE HTTP/1.1\r\nHost: %s\r\n\r\n" % (TAG, name.encode()))
        reply = site.makefile("rb").read(len(TAG) + 4)
        answered = time.perf_counter()
    if len(reply) < len(TAG) + 4 or not reply.startswith(TAG):
        raise OSError("the site did not answer")
    seen = socket.inet_ntoa(reply[len(TAG) :])
    return {"seen": seen, "look_up": resolved - began, "first_byte": answered - began}


if __name__ == "__main__":
    socket.getaddrinfo("localhost", 0)  # loads the resolver's libraries before the clock starts
    os.setuid(NOBODY)  # like the other scenarios' load
    try:
        print(json.dumps(visit(sys.argv[1], int(sys.argv[2]))))
    except OSError as error:
        print(json.dumps({"error": str(error)}))
