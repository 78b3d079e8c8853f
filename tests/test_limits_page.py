"""docs/limits.md gives the values that the code uses."""

import re
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20}
# The start of each row, then its constants in the order in which the row gives them.
ROWS = """
open flows: router.table.MAX_FLOWS
descriptors: router.shares.SPARE_DESCRIPTORS
new flows: router.turnstile.EACH_TURN
captured connections: tun.tcp.MAX_PENDING
a captured client: tun.tcp.HANDSHAKE_PATIENCE
first packets: tun.hand_off_linux.MAX_HELD
packets of direct: tun.hello_check_linux.MAX_HELD
TCP sessions: tun.sessions.MAX_SESSIONS
conntrack: tun.crowding_linux.COUNT_SECONDS
handed-off: tun.kernel_flows.MAX_REMEMBERED
UDP mappings: tun.udp.MAX_SOCKETS
an idle UDP: router.datagrams.SWEEP_INTERVAL*IDLE_SWEEPS
destinations: router.datagrams.MAX_DESTINATIONS
UDP flows: router.datagrams.MAX_OPENING
datagrams held for one: router.datagrams.MAX_HELD router.datagrams.MAX_HELD_BYTES
datagrams held for all: router.datagrams.MAX_ALL_HELD_BYTES
a QUIC hello: core.sniffing.MAX_QUIC_DATAGRAMS core.sniffing.MAX_QUIC_BYTES \
    router.datagrams.HELLO_PATIENCE
QUIC names: router.datagrams.MAX_SNIFFED_NAMES
packets in: tun.fragments.MAX_UNFINISHED tun.fragments.MAX_PIECES tun.fragments.PATIENCE
pings: tun.portless.MAX_PENDING
packets between: tun.backlog_linux.MAX_PARCELS tun.backlog_linux.MAX_BYTES
MAC: router.neighbours.MAX_SOUGHT router.neighbours.MAX_REMEMBERED
searches: apps.owners.MAX_SEARCHES
owners: apps.owners.MAX_REMEMBERED apps.lineage.MAX_PROCESSES
commands: daemon.pins.MAX_PINS
decisions: router.table.MAX_DECISIONS router.table.MAX_EVENTS
warnings: daemon.log_limit.MAX_REPEATS daemon.log_limit.WINDOW_SECONDS
lines that: daemon.log_writer.MAX_WAITING_LINES
limits shown: router.shares.MAX_SHORTAGES
rows: daemon.activity.ledger.MAX_KEYS
applications: daemon.activity.app_traffic.MAX_APPS daemon.activity.app_traffic.MAX_FLOWS_EACH_WAY
notices: daemon.activity.notices.MAX_NOTICES
API connections: daemon.control_server.MAX_CONNECTIONS_PER_USER
an API request: control.limits.MAX_REQUEST_BYTES daemon.web_site.MAX_ANONYMOUS_BYTES
sending: daemon.control_server.PEER_SECONDS
one user's unread: daemon.control_server.MAX_UNREAD_BYTES
event streams: daemon.activity.events.MAX_STREAMS
browser sessions: daemon.web_sessions.MAX_PER_USER
"""


def value_of(constant):
    module, _, expression = f"turnout.{constant}".rpartition(".")
    if (native := ROOT / f"{module.replace('.', '/')}.pyx").exists():  # its enums are not exported
        return eval(re.search(rf"^ +{expression} = (.+)$", native.read_text(), re.M)[1])
    return eval(expression, vars(import_module(module)).copy())


def test_every_row_gives_the_values_of_its_constants():
    table = (ROOT / "docs/limits.md").read_text().split("## Every limit")[1].split("\n## ")[0]
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| ")][1:]
    for (what, limit, _), expected in zip(rows, ROWS.strip().splitlines(), strict=True):
        start, constants = expected.split(": ")
        figures = re.findall(r"(\d[\d,]*) ?([KM]iB|)", limit)
        stated = [int(number.replace(",", "")) * UNITS[unit] for number, unit in figures]
        assert what.startswith(f"| {start}")
        assert stated == list(map(value_of, constants.split())), what
