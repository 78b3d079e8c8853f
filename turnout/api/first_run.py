"""What this daemon could switch on. Finding out blocks."""

import ctypes
import os
import sys

from turnout.api import live_encryption
from turnout.config.host_support import HAS_HOST, unsupported
from turnout.config.model import Config
from turnout.control.setup_messages import Setup
from turnout.storage.keys import service_key_file
from turnout.storage.private import is_encrypted

_NEEDS_ROOT = "the gateway needs root: stop Turnout and run `sudo turnout service install`"


def setup_of(config: Config) -> Setup:
    has_rules = any(each.rules for each in (config.split_tunnel, *config.profiles.values()))
    setup = Setup(
        fresh=not (config.nodes or config.subscriptions or has_rules),
        encrypted=is_encrypted(config.path),
        gateway_problem=None if config.gateway.enabled else _gateway_problem(),
    )
    if not setup.encrypted:
        setup.encryption_problem = live_encryption.obstacle(config.path)
        if setup.encryption_problem is None:
            setup.encryption_key = "service" if service_key_file(config.path) else "keyring"
    return setup


def _gateway_problem() -> str | None:
    if not HAS_HOST:
        return unsupported("the gateway")
    if sys.platform == "darwin":
        return _NEEDS_ROOT if os.geteuid() else None
    if sys.platform != "linux":
        return "the gateway works only on Linux and macOS"
    from turnout.firewall.privileges_linux import missing_capabilities

    if missing_capabilities():
        return _NEEDS_ROOT
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "the gateway needs /dev/net/tun: run `sudo modprobe tun`"
    try:
        ctypes.CDLL("libnftables.so.1")
    except OSError:
        return "the gateway needs nftables (on Debian: `sudo apt install nftables`)"
    return None
