"""Tells the service manager how the daemon is doing."""

import logging
import os
import socket
import sys

log = logging.getLogger(__name__)

SEND_SECONDS = 1.0


def notify(state: str) -> None:
    """Sends a state such as `READY=1`. Does nothing unless systemd asked for it."""
    if sys.platform == "win32" or not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):  # the abstract namespace
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(SEND_SECONDS)
            sender.sendto(state.encode(), address)
    except OSError as error:
        log.warning("cannot report to the service manager: %s", error)
