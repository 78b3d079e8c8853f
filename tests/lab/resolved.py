"""The real systemd-resolved, nss-resolve and a system bus on the lab's host.

From then on the host's programs share a /run of their own, so none reaches this machine's.
"""

import os
from pathlib import Path

import pytest

from tests.lab.machine import SEARCH_PATH, need
from tests.lab.plan import ROUTER

UNPACKED = Path(__file__).parents[2] / "build/resolved"
BUS_CONFIG = """<busconfig>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <auth>EXTERNAL</auth>
  <policy context="default">
    <allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
  </policy>
</busconfig>"""
PRIVATE_RUN = """
    mount -t tmpfs -o mode=755 lab /run
    mkdir -p /run/dbus /run/systemd/resolved.conf.d
    cp -r "$1" /run/unpacked
    printf '[Resolve]\\nFallbackDNS=\\nLLMNR=no\\nMulticastDNS=no\\n%s\\n' "$2" \
        >/run/systemd/resolved.conf.d/lab.conf
    exec dbus-daemon --nofork --print-address --config-file=bus.conf
"""


def start_resolved(lab, setting=""):
    """`setting` is a line for resolved.conf. Returns resolved's process."""
    if not UNPACKED.is_dir():
        pytest.skip("needs systemd-resolved: run .ci/unpack-resolved")
    need("dbus-daemon")
    host, etc, log = lab.host, Path("/etc/netns", lab.host.name), lab.folder / "resolved.log"
    users = Path("/etc/passwd").read_text()
    if "systemd-resolve:" not in users:
        (etc / "passwd").write_text(f"{users}systemd-resolve:x:64053:64053::/:/bin/false\n")
    (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: resolve\n")
    host.set_resolvers("127.0.0.53")
    (lab.folder / "bus.conf").write_text(BUS_CONFIG)
    # `ip netns exec` gives it a mount namespace, which the later programs join.
    bus = host.spawn(
        *("sh", "-ec", PRIVATE_RUN, "-", UNPACKED, setting),
        log=log,
        ready=lambda: "unix:path" in log.read_text(),
    )

    def inside(pattern):
        return Path("/run/unpacked", next(UNPACKED.glob(pattern)).relative_to(UNPACKED))

    libraries = inside("**/libnss_resolve.so.2").parent, inside("**/libsystemd-shared-*").parent
    settings = {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PATH": f"{inside('**/bin/resolvectl').parent}:{SEARCH_PATH}",
        "SYSTEMD_LOG_TARGET": "console",
    }
    enter, plain = [need("nsenter"), f"-t{bus.pid}", "-m", "-n", "-w"], host.invocation
    host.invocation = lambda argv, env: (
        plain(argv, settings | (env or {})) | {"args": [*enter, *map(str, argv)]}
    )
    return host.spawn(
        inside("**/lib/systemd/systemd-resolved"),
        log=log,
        ready=lambda: host.attempt("resolvectl", "dns", "eth0", ROUTER.v4).returncode == 0,
    )
