"""Shows that each check can see what it looks for, by making that happen."""

import asyncio
import time

from soak import plan
from soak.hellos import KINDS
from soak.load import ATTEMPT_SECONDS
from soak.roaming import watching_open_flows
from tests.lab.machine import TIMEOUT
from tests.lab.neighbours import load_rules

STALL_SECONDS = 0.3


class Controls:
    def __init__(self, stage, sites, resolvers, load, leaks, hellos, apps, reuse):
        self._stage, self._findings, self._service = stage, stage.findings, stage.service
        self._sites, self._resolvers, self._load = sites, resolvers, load
        self._leaks, self._hellos, self._apps, self._reuse = leaks, hellos, apps, reuse

    async def run(self):
        self._findings.begin("the controls")
        await self._flipped_bit()
        await self._stalled_flows()
        if not self._stage.lockdown:
            await self._direct_without_a_tunnel_rule()
        await self._leaks_with_no_guard()

    def _fail(self, what):
        self._findings.add("control", what)

    async def _flipped_bit(self):
        self._sites.tampering = True
        for lane in self._load.lanes:
            if lane.name.startswith("host xray v4") and not lane.name.endswith("dns"):
                with self._findings.expecting("corruption") as seen:
                    await self._load.attempt(lane)
                if not seen:
                    self._fail(f"a flipped bit went unseen on {lane.name}")
        self._sites.tampering = False

    async def _stalled_flows(self):
        with self._findings.expecting("hang") as seen:
            async with watching_open_flows(self._stage, self._load, STALL_SECONDS):
                self._sites.stalling = True
        self._sites.stalling = False
        if not seen:
            self._fail("stalled connections went unseen")

    async def _direct_without_a_tunnel_rule(self):
        """Only the name, or the launcher, keeps such traffic in the tunnel."""
        routes = await self._hellos.send_each_kind("direct", ATTEMPT_SECONDS)
        if set(routes.values()) != {"direct"}:
            self._fail(f"hellos with direct names took {routes}")
        async with self._apps.running(plan.OTHER_APP) as tell:
            routes = await self._apps.routes_of(await self._apps.start_children(tell, "direct"))
        if routes != {"direct"}:
            self._fail(f"the children of an app with no rule took {routes}")

    async def _leaks_with_no_guard(self):
        findings = self._findings
        self._leaks.read()
        with findings.expecting("leak") as seen, findings.expecting("wrong route"):
            self._service.holds += 1
            self._service.kill()
            load_rules(self._stage.lab.host, "flush ruleset\n")
            await self._unanswered_names()
            await self._hellos.send_each_kind("xray", ATTEMPT_SECONDS)
            async with self._apps.running(plan.APPS["wireguard"]) as tell:
                await self._apps.routes_of(await self._apps.start_children(tell))
            await self._reuse.check(ATTEMPT_SECONDS)
            # What is left of WireGuard's routing holds only marked packets, and none is now.
            unseen = {f"{address} port" for address in self._leaks.addresses} | {" port 53:"}
            unseen |= {f"a {kind} hello" for kind in KINDS} | {"app's child", "app's orphan"}
            unseen |= {f"mixed.{plan.zone(route)} was asked" for route in plan.ROUTES[1:]}
            unseen.add("from a reused port")
            give_up = time.monotonic() + TIMEOUT
            while unseen and time.monotonic() < give_up:
                await asyncio.sleep(0.1)
                unseen = {each for each in unseen if not any(each in leak for leak in seen)}
            self._service.holds -= 1
            await asyncio.wait_for(self._service.ready(), TIMEOUT)
            self._leaks.read()
        findings.counts["leaks seen by the control"] += len(seen)
        if unseen:
            self._fail(f"with no guard, these leaks went unseen: {sorted(unseen)}")

    async def _unanswered_names(self):
        """With no guard, every name of the mix also reaches the direct resolver."""
        direct = self._resolvers[0]
        direct.silent = True
        with self._findings.expecting("no answer") as seen:
            await self._load.look_up_mixed(STALL_SECONDS)
        direct.silent = False
        if not seen:
            self._fail("a silent resolver went unseen")
