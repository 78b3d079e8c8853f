"""What comes before its node has been started waits for it, and is told the truth."""

import asyncio

import pytest

from tests.routing import loopback_router
from turnout.core.protocols import Refused
from turnout.router import router as router_module


def test_a_query_waits_until_the_start_is_over(monkeypatch):
    monkeypatch.setattr(router_module, "START_TIMEOUT", 60)
    asyncio.run(start_late())


async def start_late():
    async with loopback_router(["a.example"], selected="late") as router:
        with router.starting():
            query = asyncio.create_task(router.route_name("a.example", None, "udp"))
            direct = asyncio.create_task(router.route_name("b.example", None, "udp"))
            assert (await direct).route == "direct"
            assert not query.done()
            with pytest.raises(Refused, match="late is still being started"):
                router.dialer("late")
        assert (await query).route == "late"
        with pytest.raises(Refused, match="no node named late"):
            router.dialer("late")
