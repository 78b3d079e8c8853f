"""Has a direct and a tunnelled program take turns on one UDP port, towards one destination."""

import asyncio
import contextlib
import itertools

from soak import plan
from soak.load import RETRY_SECONDS

PAUSE_SECONDS = 0.2
_SITES = [(route, address) for route, site in plan.BY_DIRECT_APP.items() for address in site]


class PortReuse:
    def __init__(self, stage, apps, arrivals):
        self._findings, self._apps, self._arrivals = stage.findings, apps, arrivals

    async def run(self):
        """During faults, when only a tunnelled datagram's route is certain."""
        async with self._programs() as programs:
            for route, address in itertools.cycle(_SITES):
                await asyncio.sleep(PAUSE_SECONDS)
                await self._take_turns(programs, route, address, RETRY_SECONDS)

    async def check(self, seconds):
        """With no fault, each datagram must arrive by its own program's route."""
        async with self._programs() as programs:
            for route, address in _SITES:
                for wanted, taken in await self._take_turns(programs, route, address, seconds):
                    if taken is None or (wanted == "direct" and taken != wanted):
                        what = f"a datagram to {address} from a reused port took {taken}"
                        kind = "wrong route" if taken else "no answer"
                        self._findings.add(kind, f"{what}, not {wanted}")

    @contextlib.asynccontextmanager
    async def _programs(self):
        async with (
            self._apps.running(plan.APPS["direct"]) as direct,
            self._apps.running(plan.OTHER_APP) as tunnelled,
        ):
            yield direct, tunnelled

    async def _take_turns(self, programs, tunnel, address, seconds):
        """Each goes first once. Returns the wanted and the taken route of each second turn."""
        turns, routes = list(zip(programs, ("direct", tunnel), strict=True)), []
        for first, second in (turns, reversed(turns)):
            port, taken = await self._send(*first, address, 0, seconds)
            if taken is None:
                routes.append((first[1], taken))
            reused, taken = await self._send(*second, address, port, seconds)
            if reused == port:  # else a third socket has taken it
                self._findings.counts["ports reused"] += 1
                routes.append((second[1], taken))
        return routes

    async def _send(self, tell, route, address, port, seconds):
        what = f"a datagram from a {'reused' if port else 'new'} port"
        payload = self._arrivals.new_payload(what, route)
        used = await tell("send", address, plan.ARRIVAL_PORT, port, payload.decode(), seconds)
        return int(used), await self._arrivals.route_of(payload, 0)
