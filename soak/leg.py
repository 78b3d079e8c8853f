"""Faults under one configuration, from a clean machine back to a clean machine."""

import asyncio
import contextlib
import random
import time

from soak import plan
from soak.apps import Apps
from soak.arrivals import Arrivals
from soak.controls import Controls
from soak.faults import KINDS, Faults, may_overlap
from soak.findings import say
from soak.hellos import UnseenNames
from soak.leaks import LeakWatch
from soak.load import Load
from soak.port_reuse import PortReuse
from soak.resolver import Resolver
from soak.roaming import watching_open_flows
from soak.sites import Sites
from tests.lab.machine import TIMEOUT

OVERLAP_SHARE = 0.3
FAULT_SECONDS = 60


def schedule(dice, count, kinds=KINDS):
    """Rounds of one fault or two, dealt from shuffled decks so that every kind has its turn."""
    deck = []
    while len(deck) < count:
        deck += dice.sample(kinds, len(kinds))
    rounds = []
    for kind in deck[:count]:
        last = rounds[-1] if rounds else ()
        if len(last) == 1 and dice.random() < OVERLAP_SHARE and may_overlap(*last, kind):
            last.append(kind)
        else:
            rounds.append([kind])
    return rounds


class Leg:
    def __init__(self, stage, dice, brief, recovery_seconds):
        self._recovery_seconds = recovery_seconds
        self._stage, self._dice, self._brief = stage, dice, brief
        self._lab, self._service, self._findings = stage.lab, stage.service, stage.findings
        self.recoveries = []  # the kinds of each round, and its seconds

    async def run(self, rounds):
        stage = self._stage
        stage.add_uplinks()
        before = stage.state()
        sites = Sites(self._lab.services, self._findings)
        resolvers = [Resolver(self._lab.internet, at, self._findings) for at in plan.RESOLVERS]
        for resolver in resolvers:
            await resolver.open()
        self._load = Load(stage, resolvers)
        arrivals = Arrivals(self._lab.services, self._findings)
        hellos, apps = UnseenNames(stage, self._load, arrivals), Apps(stage, arrivals)
        self._reuse = PortReuse(stage, apps, arrivals)
        self._service.start()
        await self._recover(TIMEOUT)
        self._leaks = LeakWatch(stage)
        self._lab.wire.forget()  # the machine was open until now
        async with asyncio.TaskGroup() as tasks:
            probe = tasks.create_task(self._leaks.probe())
            checks = self._load, self._leaks, hellos, apps, self._reuse
            await Controls(stage, sites, resolvers, *checks).run()
            await self._recover(TIMEOUT)
            loads = [tasks.create_task(each.run()) for each in (self._load, hellos, self._reuse)]
            faults = Faults(stage, resolvers, self._load, apps, tasks, self._brief)
            for number, kinds in enumerate(rounds, 1):
                await self._inject(faults, number, kinds)
            running = {*loads, probe}
            while running:  # `wait_for` loses a cancellation that comes with its result
                for task in running:
                    task.cancel()
                _, running = await asyncio.wait(running, timeout=1)
        self._leaks.read()
        arrivals.stop_checking()
        self._take_down(before)
        for resolver in resolvers:
            await resolver.close()

    async def _inject(self, faults, number, kinds):
        self._findings.begin(doing := f"round {number}, {' + '.join(kinds)}")

        async def inject(kind, dice, delay):
            await asyncio.sleep(delay)
            await getattr(faults, kind)(dice)
            self._findings.counts["faults"] += 1

        watching = contextlib.nullcontext()
        if kinds == ["new_address"]:  # beside another fault, a flow may stall for a good reason
            watching = watching_open_flows(self._stage, self._load, self._recovery_seconds)
        async with asyncio.timeout(FAULT_SECONDS), watching, asyncio.TaskGroup() as both:
            for index, kind in enumerate(kinds):
                dice = random.Random(self._dice.random())
                both.create_task(inject(kind, dice, index * dice.uniform(0, 0.2)))
        seconds, last = await self._recover(self._recovery_seconds)
        self.recoveries.append((kinds, seconds))
        say(f"{doing}: back in {seconds:.2f} s, last {last}")
        await self._load.look_up_mixed(self._recovery_seconds)
        if not self._stage.lockdown:
            await self._reuse.check(self._recovery_seconds)
        await self._stage.ledger.check()
        if not await self._stage.ledger.edit():
            self._findings.add("config", "a good edit failed after the recovery")
        self._service.check_log()

    async def _recover(self, limit):
        """Seconds until a new exchange has worked on every lane, and the guard is in place."""
        began, took = time.monotonic(), {}

        async def timed(name, waiting):
            await waiting()
            took[name] = time.monotonic() - began

        waits = {"the guard": self._until_guarded} | {
            lane.name: lambda lane=lane: self._load.until_it_works(lane)
            for lane in self._load.lanes
        }
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                await self._service.ready()
                await asyncio.gather(*(timed(*each) for each in waits.items()))
        if late := {
            name: f"{took[name]:.1f} s" if name in took else "never"
            for name in waits
            if took.get(name, TIMEOUT + 1) > limit
        }:
            self._findings.add("recovery", f"{len(late)} late: {dict(list(late.items())[:8])}")
        return time.monotonic() - began, max(waits, key=lambda name: took.get(name, TIMEOUT))

    async def _until_guarded(self):
        while True:
            tables = await asyncio.to_thread(self._lab.host.run, "nft", "list", "tables")
            if {"turnout", "turnout_guard"} <= set(tables.split()):
                return
            await asyncio.sleep(0.1)

    def _take_down(self, before):
        self._findings.begin("`turnout down`")
        self._stage.unplug()
        self._stage.plug(plan.UPLINKS[0])
        self._service.let_go()
        if self._dice.random() < 0.5:
            self._service.kill()
        if (done := self._stage.command("down")).returncode:
            self._findings.add("down", done.stderr)
        self._service.process.wait(TIMEOUT)
        self._service.check_log()
        after = self._stage.state()
        for part in before.keys() | after.keys():
            if before.get(part) != after.get(part):
                self._findings.add("down", f"{part} was {before.get(part)}, is {after.get(part)}")
        if drafts := list(self._stage.disk.glob("*.draft")):
            self._findings.add("config", f"half-written files are left: {drafts}")
