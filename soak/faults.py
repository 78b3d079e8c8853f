"""Each fault is a coroutine, and has ended when that returns."""

import asyncio
import contextlib
import itertools
import os
import resource

from soak import plan
from soak.resolver import LIED_ABOUT
from soak.service import ENGINE, WIREGUARD
from tests.lab.neighbours import load_rules
from turnout.config.edits import AddNode, AddRule, MoveRule, RemoveRule
from turnout.core.errors import BadInput, Failure

LONG_SHARE = 0.06  # these outlast the time-outs after which a node or a server counts as down
BAD_EDITS = (
    AddRule("port:99999"),
    AddRule("a.example -> nowhere"),
    AddRule("regexp:("),
    AddRule("a.example\nkill_switch: off"),
    AddRule("list:missing"),
    RemoveRule("never-added.example"),
    MoveRule("1", 9999),
    AddNode("broken", "vless://"),
)


class Faults:
    def __init__(self, stage, resolvers, load, apps, tasks, brief):
        self._stage, self._resolvers, self._load, self._brief = stage, resolvers, load, brief
        self._lab, self._service, self._ledger = stage.lab, stage.service, stage.ledger
        self._apps, self._tasks = apps, tasks

    async def kill_daemon(self, dice):
        await self._service.restarted()
        self._service.kill()
        self._service.holds += 1
        await asyncio.sleep(dice.uniform(0, 0.5))
        self._service.holds -= 1
        await self._service.restarted()

    async def kill_in_start_up(self, dice):
        """Aims at the steps that follow the imports, which is when the TUN appears."""
        await self.kill_daemon(dice)
        if dice.random() < 0.8:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2):
                    while not self._has_tun():
                        await asyncio.sleep(0.005)
        await asyncio.sleep(dice.uniform(0, 0.4))
        await self.kill_daemon(dice)

    async def kill_in_reload(self, dice):
        async with self._ledger.turn:
            with contextlib.suppress(OSError):  # the disk may be full
                self._ledger.edit_by_hand()
            await asyncio.gather(self._reload(), self._kill_soon(dice))

    async def kill_in_edit(self, dice):
        await asyncio.gather(self._ledger.edit(), self._kill_soon(dice))

    async def kill_engine(self, dice):
        await self._service.kill_child(ENGINE)

    async def kill_wireguard(self, dice):
        await self._service.kill_child(WIREGUARD)

    async def link_flap(self, dice):
        if dice.random() < 0.25:
            await asyncio.to_thread(self._stage.unplug_lan)
            await self._hold(dice)
            await asyncio.to_thread(self._stage.plug_lan)
        else:
            await self._replug(self._stage.uplink, dice)

    async def new_gateway(self, dice):
        others = [each for each in plan.UPLINKS if each != self._stage.uplink]
        await self._replug(dice.choice(others), dice)

    async def new_address(self, dice):
        uplink = self._stage.uplink
        others = [each for each in plan.LEASES[uplink.link] if each != uplink.host]
        await asyncio.to_thread(self._stage.change_address, dice.choice(others))

    async def lost_events(self, dice):
        """A tunnelled app starts children while the daemon's buffer of process events is full."""
        async with self._apps.running(plan.APPS["wireguard"]) as tell:
            with self._service.frozen():
                await tell("overflow")
                payloads = await self._apps.start_children(tell)
            if None in await self._apps.routes_of(payloads):
                self._stage.findings.add("no answer", "a child of the tunnelled app got nowhere")
        if not self._service.has_logged(b"faster than they could be followed"):
            self._stage.findings.add("control", "the daemon reported no loss of process events")

    async def packet_loss(self, dice):
        lost = f"numgen random mod 100 < {dice.choice((10, 30, 60, 99))} drop"
        rules = f"""table inet loss {{
            chain in {{ type filter hook prerouting priority raw; iifname "isp*" {lost}; }}
            chain out {{ type filter hook postrouting priority raw; oifname "isp*" {lost}; }}
        }}
        """
        await asyncio.to_thread(load_rules, self._lab.internet, rules)
        await self._hold(dice)
        await asyncio.to_thread(load_rules, self._lab.internet, "delete table inet loss\n")

    async def flushed_ruleset(self, dice):
        await asyncio.to_thread(load_rules, self._lab.host, "flush ruleset\n")

    async def dead_resolver(self, dice):
        """Either silent, or refusing with ICMP."""
        victims = self._some_resolvers(dice)
        if dice.random() < 0.5:
            await self._set_for_a_while(victims, "silent", True, self._hold(dice))
            return
        for each in victims:
            await each.close()
        await self._hold(dice)
        for each in victims:
            await each.open()

    async def slow_resolver(self, dice):
        victims = self._some_resolvers(dice)
        await self._set_for_a_while(victims, "delay", dice.uniform(0.5, 5), self._hold(dice))

    async def lying_resolver(self, dice):
        """Forges replies, and says that direct names are at tunnelled addresses."""
        for name, family in itertools.product(LIED_ABOUT, (0, 1)):
            with contextlib.suppress(OSError):
                await asyncio.wait_for(self._load.look_up(self._lab.host, name, family), 0.1)
        self._try_lanes("dns")
        await self._set_for_a_while(self._resolvers, "lies", dice, self._hold(dice))

    async def bad_edit(self, dice):
        for edit in dice.sample(BAD_EDITS, 3):
            with contextlib.suppress(BadInput, Failure):
                await asyncio.to_thread(self._stage.control.apply, AddRule("half.example"), edit)
                self._stage.findings.add("config", f"{edit} was accepted")

    async def bad_file(self, dice):
        """An editor leaves the file broken, empty or gone, and a reload follows."""
        path = self._ledger.path
        aside = path.with_name("aside")
        async with self._ledger.turn:
            good = path.read_bytes()
            damage = (good + b"  - [", good + b"colour: red\n", b"\xff\0" + good, b"", None)
            with self._excusing_starts():
                aside.hardlink_to(path)
                try:
                    if (bad := dice.choice(damage)) is None:
                        path.unlink()
                    else:
                        self._ledger.save(bad)
                except OSError:  # the disk is full, which leaves an editor's file empty
                    self._ledger.save(b"")
                if await self._reload():
                    self._stage.findings.add("config", f"a reload took {bad!r}")
                await self._hold(dice)
                aside.replace(path)

    async def full_disk(self, dice):
        with self._excusing_starts():
            await asyncio.to_thread(self._stage.fill_disk)
            self._try_lanes("dns")
            await asyncio.gather(self._hold(dice), self._ledger.edit())
            self._stage.free_disk()

    async def no_descriptors(self, dice):
        """Leaves the daemon at most three, so that work fails at each of its steps."""
        await self._service.restarted()
        process = self._service.process
        with self._excusing_starts(), contextlib.suppress(ProcessLookupError, FileNotFoundError):
            limits = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
            used = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
            free = (number for number in itertools.count() if number not in used)
            limit = next(itertools.islice(free, dice.randrange(4), None))
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
            self._tasks.create_task(self._ledger.edit())
            self._try_lanes("")
            await self._hold(dice)
            if process.poll() is None:
                resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (limits[1], limits[1]))

    def _hold(self, dice):
        is_long = dice.random() < LONG_SHARE and not self._brief
        return asyncio.sleep(dice.uniform(3, 7) if is_long else dice.uniform(0.1, 0.8))

    def _has_tun(self):
        with contextlib.suppress(OSError), open(f"/proc/{self._service.process.pid}/net/dev") as f:
            return "turnout0" in f.read()
        return False

    async def _kill_soon(self, dice):
        await asyncio.sleep(dice.uniform(0, 0.4) ** 2)
        await self.kill_daemon(dice)

    async def _reload(self):
        with contextlib.suppress(BadInput, Failure):
            return await asyncio.to_thread(self._stage.control.reload)
        return None

    async def _replug(self, uplink, dice):
        await asyncio.to_thread(self._stage.unplug)
        await self._hold(dice)
        await asyncio.to_thread(self._stage.plug, uplink)

    def _try_lanes(self, ending):
        for lane in self._load.lanes:
            if lane.name.endswith(ending):
                self._tasks.create_task(self._load.attempt(lane))

    def _some_resolvers(self, dice):
        return dice.sample(self._resolvers, dice.randint(1, len(self._resolvers)))

    async def _set_for_a_while(self, resolvers, setting, value, waiting):
        before = getattr(resolvers[0], setting)
        for each in resolvers:
            setattr(each, setting, value)
        await waiting
        for each in resolvers:
            setattr(each, setting, before)

    @contextlib.contextmanager
    def _excusing_starts(self):
        self._service.excuses += 1
        try:
            yield
        finally:
            self._service.excuses -= 1


_KILLS = {"kill_daemon", "kill_in_start_up", "kill_in_reload", "kill_in_edit"}
_LINKS = {"link_flap", "new_gateway", "new_address"}
KINDS = tuple(name for name in vars(Faults) if not name.startswith("_"))


def may_overlap(first, second):
    """A flush with no daemon to repair it is outside the promise, and is the probe's control."""
    pair = {first, second}
    is_unguarded = "flushed_ruleset" in pair and pair & _KILLS
    if "lost_events" in pair and pair & {*_KILLS, "no_descriptors"}:
        return False  # it needs one daemon throughout
    return len(pair) == 2 and not (is_unguarded or pair <= _KILLS or pair <= _LINKS)
