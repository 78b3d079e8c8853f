"""Each host's share of the portable path's sessions, and of conntrack."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from tests.ext.test_translation import SERVER, segment, translation
from turnout.core.protocols import Refused
from turnout.ext.packets import parse
from turnout.router.shares import Shortages
from turnout.tun import path

GREEDY, QUIET = "192.0.2.201", "192.0.2.202"


def test_sessions_that_outlast_their_flows_count_against_their_host(monkeypatch):
    table, shortages = translation(), Shortages()
    monkeypatch.setattr(path, "MAX_SESSIONS", 24)

    def open_from(*client):
        return path.open_session(table, parse(segment(client, SERVER, "S")), shortages)

    slots = [open_from(GREEDY, port) for port in range(1, 8)]
    with pytest.raises(Refused, match=f"{GREEDY} has used its share"):
        open_from(GREEDY, 8)
    table.close(slots[0])
    assert open_from(GREEDY, 8) and open_from(QUIET, 1) and len(shortages.current()) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="conntrack is Linux's")
def test_a_host_that_crowds_conntrack_is_refused_until_it_empties(monkeypatch):
    from turnout.tun import path_linux

    sources = [GREEDY] * 300 + [QUIET] * 50 + ["127.0.0.1"] * 300

    async def digest_carried(digest):
        return digest([SimpleNamespace(ends=SimpleNamespace(source=each)) for each in sources])

    def read(key):
        return str(len(sources) if key.endswith("count") else 1000)

    monkeypatch.setattr(path_linux, "digest_carried", digest_carried)
    monkeypatch.setattr(path_linux.sysctl_linux, "read", read)
    quota = path_linux.ConntrackQuota(shortages := Shortages())
    assert asyncio.run(quota.look())
    quota.check(QUIET), quota.check("127.0.0.1")
    with pytest.raises(Refused) as refusal:
        quota.check(GREEDY)
    assert shortages.current() == [str(refusal.value)]
    del sources[:200]
    assert not asyncio.run(quota.look())
    quota.check(GREEDY)
