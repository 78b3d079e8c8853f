"""Feeds the flow table to the totals, notices and event streams, and answers the API from them.

Flows are counted in batches, off their own path. Nothing here changes a flow's route.
"""

import asyncio
import contextlib
import logging
import ntpath
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from turnout.apps.model import App
from turnout.apps.owners.lookup import Owner, Owners
from turnout.apps.process_model import Socket
from turnout.control.messages import AppStatuses, FlowInfo, Pulse, Status, Totals
from turnout.core.errors import Failure
from turnout.core.rules import Not, OwnerIs, Private, Rule, default_action, parts_of
from turnout.core.tasks import paced, supervise
from turnout.core.verdict import BLOCK, kind_of
from turnout.gateway.host import Host
from turnout.monitoring import metrics
from turnout.monitoring.app_traffic import RECENT_SECONDS, AppTraffic, Reroutes
from turnout.monitoring.events import Broadcast
from turnout.monitoring.flow_log import describe
from turnout.monitoring.metrics import Ledger
from turnout.monitoring.node_watch import NodeWatch
from turnout.router.flow import Flow
from turnout.router.local import is_ours
from turnout.router.probes import Prober
from turnout.router.router import Router
from turnout.router.snapshot import Snapshot
from turnout.upstream.groups import Groups

log = logging.getLogger(__name__)

WATCH_SECONDS = 10.0
MAX_LOOKUPS_A_SECOND = 200  # each holds up a new flow, so a flood's are left for `find`
SAMPLES_A_SECOND = 20

TICK_SECONDS = 1.0
JOURNAL_SECONDS = 0.05  # flows are entered in batches, off their own path
PULSE_TIMEOUT, REPORT_TIMEOUT = 0.4, 3.0  # for the look-ups, which then go on behind
CATALOG_SECONDS = 60.0
REPAIR_QUIET_SECONDS = 60.0
ACCOUNT_QUIET_SECONDS = 86_400.0
MAX_FORMER_RULES = 1024


class AppIdentity:
    """Which application a process counts as, and what its own rule says, for one snapshot."""

    def __init__(self, snapshot: Snapshot, owners: Owners) -> None:
        self._classifier, self._owners = snapshot.classifier, owners
        self._actions: dict[str, str] = {}
        for rule in self._classifier.rules if snapshot.rule_keys else ():
            if key := _whole_program(rule):
                self._actions.setdefault(key, rule.action_in(self._classifier.mode))
        self._kinds = set(map(kind_of, self._actions.values()))

    def may_overrule(self, flow: Flow) -> bool:
        """Whether the rule that decided the flow could have come before its application's own."""
        if not self._kinds or flow.verdict.rule is None or flow.way == BLOCK:
            return False
        return self._kinds != {kind_of(flow.way)}

    @cached_property
    def expected(self) -> dict[str, str]:
        """The action of each application that has a rule of its own."""
        actions: dict[str, str] = {}
        for key, action in self._actions.items():
            actions.setdefault(self._id_of_key(key), action)
        return actions

    def id_of(self, owner: Owner) -> str:
        """A helper that an application's rule covers counts as that application."""
        own = owner.app_id or owner.name
        if not owner.keys:
            return own
        ruled = [self._id_of_key(key) for key in owner.keys if key in self._actions]
        return own if not ruled or own in ruled else min(ruled)

    def _id_of_key(self, key: str) -> str:
        value = key.partition(":")[2]
        return self._owners.app_named_by(key) or ntpath.basename(value) or value


def _whole_program(rule: Rule) -> str | None:
    match [part for part in parts_of(rule.condition) if part != Not(Private())]:
        case [OwnerIs(key)] if not key.startswith("user:"):
            return key
    return None


def _regime(snapshot: Snapshot) -> tuple[object, ...]:
    """What moves the traffic of every application at once, whatever its own rule says."""
    config = snapshot.config
    is_locked, choices = config.kill_switch == "lockdown", snapshot.classifier.aliases
    return snapshot.paused, config.gateway.enabled, is_locked, choices


class OwnerSampler:
    """Finds the owners of flows that no rule needed, while a client is watching."""

    def __init__(self, router: Router, on_found: Callable[[Flow], None]) -> None:
        self._router, self._on_found = router, on_found
        self._owners: Owners = router.judge.owners
        self._until = 0.0
        self._lookups = self._samples = self._total = 0
        self._lock = asyncio.Lock()

    @property
    def is_watching(self) -> bool:
        return self._router.table.on_number is not None

    async def watch(self) -> None:
        """From now on, and for a while, new flows are looked at before they can end."""
        await self._owners.learn_apps()
        self._until = time.monotonic() + WATCH_SECONDS
        if not self.is_watching:
            self._router.table.on_number = self._on_new_flow
            self._total = self._router.table.counts().total
            self._suspend_fast_path(True)

    def tick(self) -> None:
        """Renews the budgets, and stops watching when the time is up. Call it once a second."""
        self._samples = 0
        if not self.is_watching:
            return
        before, self._total, self._lookups = self._total, self._router.table.counts().total, 0
        is_over, is_flood = (
            time.monotonic() > self._until,
            self._total - before > MAX_LOOKUPS_A_SECOND,
        )
        if is_over:
            self._router.table.on_number = None
        self._suspend_fast_path(not (is_over or is_flood))

    def sample(self, flow: Flow) -> None:
        """A quick look at a few flows, even when nobody watches."""
        if self._samples < SAMPLES_A_SECOND:
            self._samples += 1
            self._guess_owner(flow)

    async def find(self, flows: Iterable[Flow]) -> None:
        """Each flow is looked for once. One scan of the processes, on a thread, serves them all."""
        async with self._lock:
            sockets: dict[Flow, Socket] = {}
            unknown = [flow for flow in flows if not flow.was_sought and not flow.program]
            async for flow in paced(unknown):
                if socket := self._socket_of(flow):
                    sockets[flow] = socket
            holders = await self._owners.holders_of(set(sockets.values())) if sockets else {}
            for flow in unknown:
                flow.was_sought = True
                if flow in sockets:
                    self._found(flow, holders.get(sockets[flow]))

    def _on_new_flow(self, flow: Flow) -> None:
        self._lookups += 1
        if self._lookups == MAX_LOOKUPS_A_SECOND:
            self._suspend_fast_path(False)
        elif self._lookups < MAX_LOOKUPS_A_SECOND and not flow.program:
            self._guess_owner(flow)

    def _guess_owner(self, flow: Flow) -> None:
        if socket := self._socket_of(flow):
            flow.seen_owner = self._owners.likely_holder_of(socket)

    def _found(self, flow: Flow, owner: Owner | None) -> None:
        if owner is not None and not flow.program:
            flow.seen_owner = owner
            self._on_found(flow)

    def _socket_of(self, flow: Flow) -> Socket | None:
        if flow.protocol is not None or not is_ours(flow.client[0]):
            return None
        remote = flow.listener or (flow.host, flow.port)
        return self._owners.socket_of(flow.transport, flow.client, remote)

    def _suspend_fast_path(self, suspended: bool) -> None:
        """A flow that the relay takes by itself may be over before Python hears of it."""
        asyncio.get_running_loop().call_soon(self._router.see_every_flow, "owners", suspended)


class Activity:
    """`host` gives the gateway, which comes and goes with the configuration."""

    def __init__(
        self,
        router: Router,
        groups: Groups,
        prober: Prober,
        host: Callable[[], Host | None],
        status: Callable[[], Status],
        installed: Callable[[], Awaitable[list[App]]],
        account_warnings: Callable[[], Mapping[tuple[str, str], str]],
        on_bytes: Callable[[Flow, int, int], None],
    ) -> None:
        self._account_warnings = account_warnings
        self._host, self._status, self._list_installed = host, status, installed
        self._router, self._table, self._owners = router, router.table, router.judge.owners
        self._ledger, self._traffic = Ledger(on_bytes), AppTraffic()
        self.events = Broadcast(self._pulse, self._ledger.upstreams, self._table)
        self.notices = self.events.notices
        self._owner_sampler = OwnerSampler(self._router, self._credit)
        self._nodes = NodeWatch(router, groups, prober, self.notices)
        self._changed_at = 0.0  # when the routes of all applications last did
        self._reroutes = Reroutes(self.notices, self._router.snapshot)
        self._snapshot = self._router.snapshot
        self._app_identity = AppIdentity(self._snapshot, self._owners)
        self._installed: dict[str, App] = {}
        self._installed_until = 0.0
        self._in_kernel: list[Flow] = []
        self._ticking: asyncio.Task[None] | None = None
        self._scanning: asyncio.Task[None] | None = None
        self._problem: str | None = None
        self._table.on_journal = self._enter_soon

    def start(self) -> None:
        self.follow()
        self._ticking = supervise("watch the traffic", self._tick)

    async def close(self) -> None:
        self._table.on_number = self._table.on_journal = None
        tasks: list[asyncio.Task[Any]] = [task for task in (self._ticking, self._scanning) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.events.close()
        await self._nodes.close()

    def follow(self) -> None:
        """Takes up the router's new snapshot. Call it after each change."""
        self._enter_journal()
        before = self._actions() if self._traffic else None
        if _regime(self._snapshot) != _regime(self._router.snapshot):
            self._traffic.forget_routes()
            self._changed_at, self._in_kernel = time.time(), []
        self._snapshot = snapshot = self._router.snapshot
        self._app_identity = AppIdentity(snapshot, self._owners)
        if before is not None:
            self._traffic.follow_edit(before, self._actions())
        self._reroutes.follow(snapshot)
        self._nodes.follow(snapshot.config)
        hits, rules = self._table.hits, snapshot.classifier.rules
        if len(hits) > len(rules) + MAX_FORMER_RULES:
            for text in hits.keys() - {None, *(rule.text for rule in rules)}:
                del hits[text]

    def nodes_now(self) -> NodeWatch:
        """The watch over the nodes, once it has seen the latest flows."""
        self._table.counts()  # brings in those of the native path
        self._enter_journal()
        self._nodes.review_flows()
        return self._nodes

    def hits(self) -> Mapping[str | None, int]:
        """The flows that each rule has decided, by its text. None stands for the default."""
        return dict(self._table.hits)

    async def flows(self, owners: bool) -> list[FlowInfo]:
        if owners:
            await self._scan(REPORT_TIMEOUT, afresh=True)
        else:
            await self._poll_kernel()
        return sorted(map(describe, [*self._table, *self._in_kernel]), key=lambda flow: flow.id)

    async def close_flows(self, ids: Collection[int]) -> int:
        wanted = set(ids)
        relayed = [flow for flow in self._table if flow.id in wanted]
        host, others = self._host(), wanted - {flow.id for flow in relayed}
        closed = await host.close_flows(others) if host and others else []
        for flow in relayed:
            if self._table.remove(flow) and flow.carrier:
                flow.carrier.close()
                closed.append(flow)
        for flow in closed:
            self._table.note(flow, "closed on request")
        return len(closed)

    async def count_open_flows(self) -> list[Flow]:
        """Brings the totals up to date. Returns the open flows."""
        try:
            flows = await host.busiest_flows() if (host := self._host()) else []
        except OSError as error:
            log.warning("cannot count the kernel's flows: %s", error.strerror)
            flows = []
        flows += self._table
        self._enter_journal()
        async for flow in paced(flows):
            self._enter(flow, time.time(), is_open=True)
        return flows

    async def totals(self) -> Totals:
        await self._poll_kernel()
        self._enter_all()
        return self._ledger.totals()

    async def app_statuses(self) -> AppStatuses:
        await self._scan(REPORT_TIMEOUT, afresh=True)
        return self._app_statuses()

    async def metrics(self) -> bytes:
        await self._poll_kernel()
        self._enter_all()
        notices = self.notices.counts.items()
        return metrics.render(self._status(), self._ledger.upstreams, len(self._in_kernel), notices)

    async def _pulse(self) -> Pulse:
        await self._scan(PULSE_TIMEOUT)
        return Pulse(apps=self._app_statuses(), status=self._status(), traffic=[])

    def _app_statuses(self) -> AppStatuses:
        self._enter_all()
        statuses = self._traffic.statuses(
            self._app_identity.expected,
            self._installed,
            self._ledger.apps,
            time.time(),
            self.nodes_now().health,
            self._snapshot.paused,
        )
        if not self._snapshot.config.gateway.enabled:
            statuses.notes.append("The gateway is off: only programs that use the proxy are seen.")
        elif self._snapshot.config.gateway.offload:
            statuses.notes.append(
                "Brief direct connections that never leave the kernel are missed."
            )
        statuses.notes += filter(None, [self._problem])
        return statuses

    async def _scan(self, time_limit: float, afresh: bool = False) -> None:
        """Callers share one scan. `afresh`: one that began before the call will not do."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(time_limit):
                if afresh and self._scanning:
                    await asyncio.wait([self._scanning])
                if self._scanning is None or self._scanning.done():
                    self._scanning = asyncio.create_task(self._scan_once())
                await asyncio.wait([self._scanning])

    async def _scan_once(self) -> None:
        try:
            await self._poll_kernel()
            await self._owner_sampler.watch()
            await self._owner_sampler.find([*self._table, *self._in_kernel])
            if time.monotonic() > self._installed_until:
                self._installed_until = time.monotonic() + CATALOG_SECONDS
                self._installed = {app.id: app for app in await self._list_installed()}
        except (OSError, Failure) as error:
            problem = f"Some applications' traffic cannot be seen: {error}"
            if problem != self._problem:
                log.warning("%s", problem)
            self._problem = problem
        else:
            self._problem = None

    async def _poll_kernel(self) -> None:
        self._in_kernel = await host.flows() if (host := self._host()) else []

    def _enter_soon(self) -> None:
        asyncio.get_running_loop().call_later(JOURNAL_SECONDS, self._enter_journal)

    def _enter_all(self) -> None:
        flows, now = [*self._table, *self._in_kernel], time.time()
        self._enter_journal()
        for flow in flows:
            self._enter(flow, now, is_open=True)

    def _enter_journal(self) -> None:
        now = time.time()
        for flow in self._table.take_journal():
            # The kernel reports an end minutes after the last packet.
            is_recent = not flow.in_kernel or flow.entered is None
            self._enter(flow, now, is_open=is_recent and flow.started >= self._changed_at)

    def _enter(self, flow: Flow, now: float, is_open: bool) -> None:
        self._nodes.see(flow)
        if flow.entered is None and self._app_identity.may_overrule(flow) and not flow.program:
            self._owner_sampler.sample(flow)
        app = None
        if owner := flow.program:
            app = self._app_identity.id_of(owner)
            if is_open:
                self._traffic.see(app, flow, now)
            if flow.entered is None:
                self._check_route(app, flow)
        self._ledger.enter(flow, app)

    def _credit(self, flow: Flow) -> None:
        if flow.seen_owner and flow.entered is not None:
            app = self._app_identity.id_of(flow.seen_owner)
            self._ledger.credit(flow, app)
            self._traffic.see(app, flow, time.time())
            self._check_route(app, flow)

    def _check_route(self, app: str, flow: Flow) -> None:
        snapshot, action = self._router.snapshot, self._app_identity.expected.get(app)
        chosen = action and snapshot.classifier.aliases.get(action, action)
        self._reroutes.check(app, chosen, flow, snapshot)

    def _actions(self) -> dict[str, str]:
        return self._app_identity.expected | {"": default_action(self._snapshot.classifier.mode)}

    def report_repair(self, missing: str) -> None:
        if self.notices.is_news("repair", REPAIR_QUIET_SECONDS):
            message = f"Another program changed the network, and Turnout put back {missing}"
            self.notices.post("firewall_repaired", "warning", message)

    def _report_accounts(self) -> None:
        for (name, kind), warning in self._account_warnings().items():
            if self.notices.is_news(("account", name, kind), ACCOUNT_QUIET_SECONDS):
                self.notices.post("subscription_ending", "warning", f"The {warning}", name)

    async def _tick(self) -> None:
        tidied = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                self._owner_sampler.tick()
                self._nodes.tick(self._owner_sampler.is_watching)
                self._report_accounts()
            except Exception:  # or no node would be watched again, and nobody told
                log.exception("cannot check the nodes")
            if time.monotonic() - tidied > RECENT_SECONDS:
                tidied = time.monotonic()
                self._traffic.forget_old(time.time())
