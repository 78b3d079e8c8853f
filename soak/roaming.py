"""Checks that open tunnelled connections go on, or are reset, when the address changes."""

import asyncio
import contextlib
import itertools

from soak import plan


@contextlib.asynccontextmanager
async def watching_open_flows(stage, load, seconds):
    """Opens connections on entry. On exit each must echo or fail within `seconds`."""

    async def check(what, exchange):
        with contextlib.suppress(OSError, EOFError):
            limit = asyncio.timeout(seconds)
            async with limit:
                await exchange()
        stage.findings.counts["flows open at a new address"] += 1
        if limit.expired():
            stage.findings.add("hang", f"{what} neither went on nor was reset")

    places = {"host": stage.lab.host, "lan": stage.lab.lan}
    async with contextlib.AsyncExitStack() as closing:
        flows = {}
        for place, route, family in itertools.product(places, plan.ROUTES[1:], (0, 1)):
            opening = load.open_stream(places[place], plan.LISTED[route][family], route)
            flows[f"{place} {route} v{'46'[family]}"] = await closing.enter_async_context(opening)
        yield
        await asyncio.gather(*itertools.starmap(check, flows.items()))
