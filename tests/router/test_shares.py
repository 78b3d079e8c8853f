import logging
import time
from types import SimpleNamespace

import pytest

from turnout.core import log_throttle
from turnout.core.protocols import Refusal, Refused
from turnout.router import shares
from turnout.router.flow import Flow
from turnout.router.table import FlowTable

MACHINE, GREEDY, QUIET = "127.0.0.1", "192.0.2.201", "192.0.2.202"


def fill(table, source, transport="udp"):
    """Opens flows until one is refused, and returns them with the refusal."""
    flows = []
    with pytest.raises(Refused) as refusal:
        for port in range(1000):
            table.number(flow := Flow("tun", transport, (source, port), "198.51.100.1", 80))
            table.add(flow)
            flows.append(flow)
    assert refusal.value.refusal is Refusal.OVERLOADED
    return flows, str(refusal.value)


@pytest.fixture
def table():
    table = FlowTable()
    table.flows.limit = 240
    return table


def test_a_host_that_takes_all_it_can_leaves_room_for_the_next(table):
    flows, why = fill(table, GREEDY)
    assert len(flows) == 70 and why.startswith(f"{GREEDY} has used its share of the 240 open")
    assert table.room == 0  # or the relay would go on opening its flows unasked
    table.remove(flows.pop())
    assert table.room == 171
    assert len(fill(table, QUIET)[0]) == 47


def test_any_number_of_hosts_leave_the_machine_its_part(table):
    for number in range(100):
        fill(table, f"203.0.113.{number}")
    flows, why = fill(table, MACHINE)
    assert len(flows) == 30 and "the limit of 240 open flows" in why
    for flow in table:
        assert table.remove(flow) and not table.remove(flow)
    assert len(fill(table, MACHINE)[0]) == 240


def test_tcp_flows_stop_short_of_the_descriptor_limit(table):
    table.descriptors.limit = 100
    flows, why = fill(table, MACHINE, "tcp")
    assert len(flows) == 50 and "descriptors" in why


def test_a_shortage_is_logged_once_and_shown_while_it_lasts(table, caplog, monkeypatch):
    with caplog.at_level(logging.WARNING):
        why = fill(table, GREEDY)[1]
        fill(table, GREEDY)
    assert caplog.messages == table.shortages.current() == [why]
    clock = SimpleNamespace(monotonic=time.monotonic)
    monkeypatch.setattr(log_throttle, "time", clock)
    start = time.monotonic()
    clock.monotonic = lambda: start + shares.SHORTAGE_SECONDS - 1
    fill(table, GREEDY)
    clock.monotonic = lambda: start + shares.SHORTAGE_SECONDS + 1
    assert caplog.messages == table.shortages.current() == [why]
    clock.monotonic = lambda: start + 2 * shares.SHORTAGE_SECONDS
    assert table.shortages.current() == []
