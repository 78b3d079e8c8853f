"""Keeps each group's pick, and decides which of its members to check and when.

Checks follow use. A group that carries nothing sleeps, and all such groups together cost one
check in `IDLE_INTERVAL`.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import Final

from turnout.config.groups import inner_first, routes_in_use, why_empty
from turnout.config.model import Config, Group
from turnout.core.addresses import as_address
from turnout.core.names import registrable
from turnout.core.protocols import Carrier, Dialer, Refusal, Refused
from turnout.core.tasks import supervise
from turnout.core.verdict import BLOCK, DIRECT
from turnout.upstream.checks import Checks, Clock, Key, Measure
from turnout.upstream.manager import MAX_EAGER_NODES, Upstreams
from turnout.upstream.picking import Balancer, Record, beats, choose

TICK, IDLE_TICK = 0.25, 2.0
BUSY_SECONDS: Final = 2.0  # after its last use, a group's spares are checked for this long
ALERT_SECONDS: Final = 15.0  # after a use, a change or a failure, it looks for its best member
IDLE_INTERVAL: Final = 30.0
RETRY_INTERVAL: Final = 2.0  # for a member that is coming back, and in a group that is down
FEW_MEMBERS: Final = 8
SPARE_GAP_FEW, SPARE_GAP_MANY = 5.0, 15.0  # between two checks of a group's spares
EAGER_EVERY: Final = 10.0  # a group of few nodes with a shorter `every` never sleeps
SEARCHES_PER_TICK: Final = 4  # while a group has no member that is known to work
MAX_PARALLEL_CHECKS: Final = 16  # of spare members; one in use never queues
FIRST_PICK_WAIT: Final = 1.0
STALE_SECONDS: Final = 10.0  # with no sign of life from the pick; then a flow waits for a check
PROOF_WAIT, PROOF_CHECKS = 8.0, 6  # the most that it waits for

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _State:
    """Of a group that picks by itself."""

    pick: str | None = None
    is_stale: bool = True  # a check has ended since `pick` was made
    is_awake: bool = False  # it has been wanted, so its pick follows each check at once
    used_at: float = -math.inf
    alert_at: float = -math.inf
    doubted_at: float = -math.inf  # when its pick last failed
    spare_checked_at: float = -math.inf
    rests_until: float = -math.inf  # its members are not gone through again, unless a check ends
    balancer: Balancer = field(default_factory=Balancer)


class Groups:
    def __init__(
        self,
        upstreams: Upstreams,
        measure: Measure,
        on_pick: Callable[[], None],
        clock: Clock = time.monotonic,
    ) -> None:
        self._upstreams, self._on_pick, self._clock = upstreams, on_pick, clock
        self._checks = Checks(measure, self._server_problem, self._checked, clock)
        self._groups: dict[str, Group] = {}
        self._states: dict[str, _State] = {}  # inner groups first
        self._holders: dict[str, list[str]] = {}  # each node's groups, in that order
        self._inner: dict[str, list[str]] = {}  # the automatic groups that each one holds
        self._named: list[str] = []  # those that the rules send traffic to
        self._idle_checked_at = clock()
        self._is_only_asking = False
        self._wake, self._news = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def configure(self, config: Config, changed_nodes: Collection[str]) -> None:
        before, states = self._groups, self._states
        self._groups = {n: replace(g, url=g.url or config.probe) for n, g in config.groups.items()}
        self._states, self._holders, self._inner = {}, {}, {}
        for name in inner_first(self._groups):
            if (group := self._groups[name]).pick == "manual":
                continue
            is_kept = name in states and before[name].pick == group.pick
            self._states[name] = states[name] if is_kept else _State()
            self._states[name].is_stale = True
            ends = (config.follow_choices(m) for m in group.members if m in self._groups)
            self._inner[name] = [end for end in ends if end in self._states]
            for node in group.usable_nodes:
                self._holders.setdefault(node, []).append(name)

        def is_wanted(key: Key) -> bool:
            urls = (self._groups[name].url for name in self._holders.get(key[0], ()))
            return key[0] not in changed_nodes and key[1] in urls

        self._checks.keep_only(is_wanted)
        self._named = [route for route in routes_in_use(config) if route in self._states]
        # So few nodes cost little, and a new group can then show at once how it fares.
        cheap = [n for n in self._states if n not in config.subscriptions]
        for name in (*self._named, *(cheap if len(config.nodes) <= MAX_EAGER_NODES else ())):
            self._alert(name)
        self._repick_awake(self._states)
        if self._states and self._task is None:
            self._task = supervise("check the members of groups", self._run)
        self._wake.set()

    async def settled(self) -> None:
        """Gives new groups a moment to find a member that works."""
        awake = [name for name, state in self._states.items() if state.is_awake]
        for name in filter(self._is_untried, awake):
            self._search(name)
        await self._wait_while(lambda: any(map(self._is_untried, awake)))

    def in_use(self, route: str, host: str | None = None) -> str:
        """The node that takes a route's traffic to `host`, and counts that as use of its groups.

        Any other route, and a group with no node to use, stands for itself.
        """
        if route not in self._groups:
            return route
        passed, node = self._follow(route, host)
        for name in () if self._is_only_asking else passed:
            self._states[name].used_at = self._clock()
            self._alert(name)
            if node is not None:
                self._checks.used((node, self._groups[name].url), self._groups[name].every)
        return node or route

    def picks_by_site(self, route: str) -> bool:
        return any(self._groups[name].pick == "balance" for name in self._follow(route)[0])

    def pick(self, name: str) -> str | None:
        """The member that a group uses, which may be a group in turn."""
        if (state := self._states.get(name)) is None:
            return self._groups[name].chosen if name in self._groups else None
        if state.is_stale:
            self._repick(name)
        return state.pick

    def node_of(self, name: str) -> str | None:
        """The node that a group's picks lead to. None for a name that is no group's."""
        return self._follow(name)[1] if name in self._groups else None

    def dialer(self, route: str) -> Dialer:
        node = self.in_use(route)
        if node in self._groups:
            why = self.front_problem(route) or "its choice is not a node"
            raise Refused(Refusal.NODE_DOWN, f"group {route} is down: {why}")
        return self._upstreams.dialer(node)

    def problem(self, name: str) -> str | None:
        """Of a group, or of a node as its checks see it too."""
        if (group := self._groups.get(name)) is None:
            return self._server_problem(name) or self._checks.problem(name)
        if why := why_empty(group):
            return why
        if group.chosen:
            why = None if group.chosen in (DIRECT, BLOCK) else self.problem(group.chosen)
            return why and f"its chosen member {group.chosen} is down: {why}"
        if not all(self._record(name, member).problem for member in group.members):
            return None
        member = self.pick(name) or group.members[0]
        return f"no member passes its check ({member}: {self._record(name, member).problem})"

    def front_problem(self, name: str) -> str | None:
        """Like `problem`, for a chain: a choice that is no node cannot carry one."""
        end = name
        while (group := self._groups.get(end)) and group.chosen:
            end = group.chosen
        return f"it is set to {end}" if end in (DIRECT, BLOCK) else self.problem(name)

    def carried(self, node: str, carrier: Carrier) -> None:
        """A flow has opened through a member. An answer to it is as good as a check."""
        if node in self._holders:
            self._checks.carried(node, carrier)

    def suspect(self, node: str) -> None:
        self._checks.suspect(node)
        self._wake.set()

    def look_again(self, node: str) -> None:
        """Probes and checks a node that is down, without waiting for a flow to ask for it."""
        self._upstreams.suspect(node)
        self.suspect(node)

    def has_handshake(self, node: str) -> bool:
        return self._upstreams.has_handshake(node)

    async def recheck(self, route: str, host: str | None, node: str) -> None:
        """After a flow could not go through `node`: returns once the pick allows for that."""
        passed, in_use = self._follow(route, host)
        if passed and in_use == node:
            await asyncio.wait({self._checks.start((node, self._groups[n].url)) for n in passed})

    async def revive(self, route: str, host: str | None = None) -> None:
        """Before a flow: looks again, since members may have died or come back during a sleep."""
        await self._prove(route, host)
        passed, node = self._follow(route)
        if passed and node is None and self._groups[passed[-1]].usable_nodes:
            self._alert(passed[0])
            for name in (*passed, *self._inner[passed[-1]]):
                self._search(name)
            await self._wait_while(lambda: bool(self._checks.running) and not self.node_of(route))

    def tick(self) -> bool:
        """Starts the checks that are due. Returns whether more may be due soon."""
        now, checks = self._clock(), self._checks
        for name in filter(self._never_sleeps, self._states):
            self.in_use(name)
        checks.follow_servers()
        is_busy = checks.follow_traffic()
        alert = [n for n, state in self._states.items() if now - state.alert_at < ALERT_SECONDS]
        may_survey = True  # one member in each tick, however many groups there are
        for name in sorted(alert, key=lambda name: -self._states[name].used_at):
            state = self._states[name]
            if self._is_lost(name):
                self._search(name)
            elif now >= state.rests_until and not self._start(name, self._promising(name), 1):
                if may_survey and self._start(name, self._unmeasured(name), 1):
                    may_survey = False
                else:
                    state.rests_until = now + RETRY_INTERVAL
            if now - state.used_at < BUSY_SECONDS:
                self._check_a_spare(name)
        if now - self._idle_checked_at >= IDLE_INTERVAL:
            self._idle_checked_at = now
            self._check_while_idle()
        return is_busy or bool(alert)

    async def close(self) -> None:
        tasks = self._checks.keep_only(lambda _key: False)
        self._groups, self._states, self._holders, self._named = {}, {}, {}, []
        if self._task:
            self._task.cancel()
            tasks.append(self._task)
        await asyncio.gather(*tasks, return_exceptions=True)

    # Picks.

    def _follow(self, route: str, host: str | None = None) -> tuple[list[str], str | None]:
        """The automatic groups on the way to a node, and that node.

        Never `direct` or `block`: the rules apply those choices, so that lockdown sees them.
        """
        passed: list[str] = []
        member: str | None = route
        while member in self._groups:
            name, member = member, self.pick(member)
            if name in self._states:
                passed.append(name)
            if host and self._groups[name].pick == "balance":
                site = as_address(host) or registrable(host)
                member = self._states[name].balancer.member_for(site or host) or member
        return passed, None if member in (DIRECT, BLOCK) else member

    def _key(self, name: str, member: str) -> Key | None:
        node = self.node_of(member) if member in self._groups else member
        return None if node is None else (node, self._groups[name].url)

    def _record(self, name: str, member: str) -> Record:
        if key := self._key(name, member):
            return self._checks.record(key)
        return Record(problem="it has no node to use", unreachable=True)

    def _records(self, name: str) -> dict[str, Record]:
        return {member: self._record(name, member) for member in self._groups[name].members}

    def _repick(self, name: str) -> None:
        group, state, records = self._groups[name], self._states[name], self._records(name)
        old, state.is_stale, state.rests_until = state.pick, False, -math.inf
        new = state.pick = choose(group.pick, records, old, group.tolerance)
        up = [member for member, record in records.items() if not record.problem]
        has_moved = group.pick == "balance" and state.balancer.use(up)
        if not state.is_awake or (new == old and not has_moved):
            return
        self._on_pick()
        if new is None:
            log.warning("group %s is down, so its traffic is refused: %s", name, self.problem(name))
        elif group.pick != "balance":
            why = records[old].problem if old in records else None
            since = f", since {old} is down: {why}" if why else ""
            log.info("group %s uses %s%s", name, new, since)

    def _repick_awake(self, names: Collection[str]) -> None:
        for name in names:
            self._states[name].is_stale = True
        for name in names:
            if self._states[name].is_awake:
                self.pick(name)

    def _checked(self, key: Key, has_changed: bool) -> None:
        holders, record = self._holders.get(key[0], []), self._checks.record(key)
        for name in holders:
            state = self._states[name]
            if not state.is_awake or self._groups[name].url != key[1]:
                continue
            has_failed = record.failures and (has_changed or not record.problem)
            if has_failed and state.pick and self._key(name, state.pick) == key:
                if self._clock() - state.doubted_at >= RETRY_INTERVAL:
                    state.doubted_at = self._clock()
                self._alert(name)
            elif has_changed and not record.problem:
                self._alert(name)
        self._repick_awake(holders)
        self._news.set()
        self._wake.set()

    # Checks.

    async def _prove(self, route: str, host: str | None) -> None:
        """Holds a flow back from a pick that has long been quiet, until a member answers.

        An engine accepts a flow before its server does, so that flow could not be tried again.
        """
        key = self._unproven(route, host)
        if key is None or not self._checks.record(key).latencies:
            return  # checks that have never passed may be at fault themselves
        self.in_use(route, host)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PROOF_WAIT):
                for _ in range(PROOF_CHECKS):
                    await asyncio.wait([self._checks.start(key)])
                    if (key := self._unproven(route, host)) is None:
                        return

    def _unproven(self, route: str, host: str | None) -> Key | None:
        """The check that a route's node is overdue for, if another node could take its place."""
        passed, node = self._follow(route, host)
        if not passed or node is None or len(self._groups[passed[0]].nodes) < 2:
            return None
        record = self._checks.record(key := (node, self._groups[passed[-1]].url))
        passed_at = -math.inf if record.failures else record.checked_at
        is_fresh = self._clock() - max(passed_at, self._checks.answered_at(node)) < STALE_SECONDS
        return None if is_fresh or record.problem else key

    def _server_problem(self, node: str) -> str | None:
        """A chained node asks its front in turn, which must not keep that group awake."""
        before, self._is_only_asking = self._is_only_asking, True
        try:
            return self._upstreams.problem(node)
        finally:
            self._is_only_asking = before

    def _alert(self, name: str) -> None:
        now, pending = self._clock(), [name]
        while pending:
            state = self._states[name := pending.pop()]
            if state.alert_at != now:
                state.alert_at, state.is_awake = now, True
                pending += self._inner[name]
        self._wake.set()

    def _never_sleeps(self, name: str) -> bool:
        group = self._groups[name]
        return (group.every or math.inf) < EAGER_EVERY and len(group.nodes) <= FEW_MEMBERS

    def _is_untried(self, name: str) -> bool:
        pick = self.pick(name) if name in self._states else None
        return pick is not None and self._record(name, pick) == Record()

    def _is_lost(self, name: str) -> bool:
        """Whether nothing shows that the group's pick works."""
        pick, since = self.pick(name), self._states[name].doubted_at
        if pick is None or (key := self._key(name, pick)) is None:
            return True
        record = self._checks.record(key)
        if record.latencies and not record.failures and record.checked_at >= since:
            return False
        return self._checks.answered_at(key[0]) < max(since, self._clock() - ALERT_SECONDS)

    def _search(self, name: str) -> None:
        """Checks several members at once, the likeliest first, until one is seen to work."""
        group, state, records = self._groups[name], self._states[name], self._records(name)
        retry_before = self._clock() - max(RETRY_INTERVAL, len(records) / 2)

        def is_due(member: str) -> bool:
            record = records[member]
            if record.problem:
                return record.checked_at <= retry_before
            return record.checked_at < state.doubted_at or not record.latencies

        def rank(member: str) -> tuple[bool, bool, float]:
            record = records[member]
            latency = (record.latency or math.inf) if group.pick != "failover" else 0
            order = record.checked_at if record.problem else latency
            return member != state.pick, bool(record.problem), order

        due = sorted(filter(is_due, records), key=rank)
        if any(not records[member].problem for member in due):
            state.alert_at = self._clock()  # it does not sleep while a member may work
        self._start(name, iter(due), SEARCHES_PER_TICK)

    def _rivals(self, name: str) -> dict[str, Record]:
        """The members that could take traffic from a pick that works."""
        group, pick = self._groups[name], self.pick(name)
        members = group.members
        if group.pick == "failover":
            members = tuple(takewhile(lambda member: member != pick, members))
        return {member: self._record(name, member) for member in members if member != pick}

    def _promising(self, name: str) -> Iterator[str]:
        """The members that a few more passes would make the pick."""
        group, pick = self._groups[name], self.pick(name)
        if pick is None or group.pick == "balance":
            return
        current, retry_before = self._record(name, pick), self._clock() - RETRY_INTERVAL
        rising = {m: r for m, r in self._rivals(name).items() if r.latencies and not r.is_stable}
        for member in sorted(rising, key=lambda member: max(rising[member].latencies))[:2]:
            record = rising[member]
            would_win = beats(max(record.latencies), current, group.tolerance)
            is_due = not record.has_fallen or record.checked_at <= retry_before
            if is_due and (would_win or group.pick == "failover"):
                yield member

    def _unmeasured(self, name: str) -> Iterator[str]:
        group = self._groups[name]
        records = self._records(name) if len(group.members) <= FEW_MEMBERS else self._rivals(name)
        return (member for member, record in records.items() if record.checked_at == -math.inf)

    def _check_a_spare(self, name: str) -> None:
        group, state, now = self._groups[name], self._states[name], self._clock()
        is_small = len(group.members) <= FEW_MEMBERS
        gap = SPARE_GAP_FEW if is_small else SPARE_GAP_MANY
        if group.every:
            gap = group.every / max(1, len(group.members))
        if now - state.spare_checked_at < gap:
            return
        state.spare_checked_at = now
        # A failover group's later members are looked for when they are needed.
        records = self._rivals(name)
        if is_small and (group.every or not records):
            records = {m: r for m, r in self._records(name).items() if m != state.pick}
        due = [m for m, r in records.items() if now - r.checked_at >= (group.every or gap)]
        self._start(name, iter(sorted(due, key=lambda member: records[member].checked_at)), 1)

    def _check_while_idle(self) -> None:
        """Of the picks, and the members that a group waits for, checks the longest unseen."""
        now, seen = self._clock(), {}
        for name in self._named:
            group, pick = self._groups[name], self.pick(name)
            members = [pick] if pick else []
            if self.problem(name):
                members = [*group.members]
            elif group.pick == "failover":
                members += self._rivals(name)
            for key in filter(None, (self._key(name, member) for member in members)):
                at = max(self._checks.record(key).checked_at, self._checks.answered_at(key[0]))
                if now - at >= (group.every or IDLE_INTERVAL / 2):
                    seen[key] = at
        if seen:
            self._checks.start(min(seen, key=seen.__getitem__))

    def _start(self, name: str, members: Iterator[str], most: int) -> bool:
        """Checks the first few of `members`, as far as there is room. Returns whether it did."""
        running = self._checks.running
        keys = (key for m in members if (key := self._key(name, m)) and key not in running)
        room = max(0, min(most, MAX_PARALLEL_CHECKS - len(running)))
        return bool([self._checks.start(key) for key in islice(keys, room)])

    async def _wait_while(self, holds: Callable[[], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_PICK_WAIT):
                while holds():
                    self._news.clear()
                    await self._news.wait()

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            is_busy = self.tick()
            await asyncio.sleep(TICK)
            if not is_busy:
                is_awake = any(state.is_awake for state in self._states.values())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(IDLE_TICK if is_awake else None):
                        await self._wake.wait()
