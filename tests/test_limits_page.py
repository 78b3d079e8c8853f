"""docs/limits.md gives the values that the code uses."""

import re
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20}
# The start of each row, then its constants in the order in which the row gives them.
ROWS = """
changes that: config.changes.MAX_CHANGES config.changes.MAX_BYTES
open flows: router.table.MAX_FLOWS
descriptors: router.shares.SPARE_DESCRIPTORS
new flows: router.router.EACH_TURN
captured connections: tun.tcp.MAX_PENDING
a captured client: tun.tcp.HANDSHAKE_TIMEOUT
first packets: tun.hand_off_linux.MAX_HELD
packets of direct: tun.hello_check_linux.MAX_HELD
TCP sessions: tun.path.MAX_SESSIONS
conntrack: tun.path_linux.COUNT_SECONDS
handed-off: tun.kernel_flows_linux.MAX_REMEMBERED
UDP mappings: tun.intakes.MAX_SOCKETS
an idle UDP: router.associations.SWEEP_INTERVAL*IDLE_SWEEPS
destinations: router.datagrams.MAX_DESTINATIONS
UDP flows: router.associations.MAX_OPENING
datagrams held for one: router.datagrams.MAX_HELD router.datagrams.MAX_HELD_BYTES
datagrams held for all: router.associations.MAX_ALL_HELD_BYTES
a QUIC hello: core.sniffing.MAX_QUIC_DATAGRAMS core.sniffing.MAX_QUIC_BYTES \
    router.datagrams.HELLO_TIMEOUT
QUIC names: router.associations.MAX_SNIFFED_NAMES
protocols of UDP: router.associations.MAX_SNIFFED_NAMES
packets in: tun.crafting.MAX_UNFINISHED tun.crafting.MAX_PIECES tun.crafting.TIMEOUT
pings: tun.portless.MAX_PENDING
packets between: tun.backlog_linux.MAX_PACKETS tun.backlog_linux.MAX_BYTES
MAC: router.neighbours.MAX_SOUGHT router.neighbours.MAX_REMEMBERED
searches: apps.owners.lookup.MAX_SEARCHES
owners: apps.owners.lookup.MAX_REMEMBERED apps.lineage.tree.MAX_PROCESSES
commands: daemon.overrides.MAX_PINS
blocked names: router.blocked_names.MAX_NAMES_EACH router.blocked_names.MAX_NAMES
decisions: router.table.MAX_DECISIONS router.table.MAX_EVENTS
warnings: core.log_throttle.MAX_REPEATS core.log_throttle.WINDOW_SECONDS
lines that: daemon.console.MAX_WAITING_LINES
limits shown: router.shares.MAX_SHORTAGES
rows in: monitoring.metrics.MAX_KEYS
rows of: monitoring.usage_store.MAX_ROWS['device'] monitoring.usage_store.MAX_ROWS['app'] \
    monitoring.usage_store.MAX_ROWS['site'] monitoring.usage_store.MAX_ROWS['node']
applications: monitoring.app_traffic.MAX_APPS monitoring.app_traffic.MAX_FLOWS_EACH_WAY
notices: monitoring.events.MAX_NOTICES
API connections: api.server.MAX_CONNECTIONS_PER_USER
an API request: control.messages.MAX_REQUEST_BYTES control.messages.MAX_UPLOAD_BYTES \
api.web_site.MAX_ANONYMOUS_BYTES
sending: api.server.PEER_SECONDS
one user's unread: api.server.MAX_UNREAD_BYTES
event streams: monitoring.events.MAX_STREAMS
browser sessions: api.web_sessions.MAX_PER_USER
paired devices: api.web_pairings.MAX_PAIRINGS
wrong links: api.web_pairings.MAX_GUESSES api.web_pairings.GUESS_SECONDS
connections from the LAN: api.tls_acceptor.MAX_PER_ADDRESS api.tls_acceptor.MAX_CONNECTIONS
"""


def value_of(constant):
    module, _, expression = f"turnout.{constant}".rpartition(".")
    if (native := ROOT / f"{module.replace('.', '/')}.pxi").exists():  # its enums are not exported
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
