"""What the control API can ask of the running program.

Changes are made one at a time, under one lock. Each is compiled off the event loop and handed to
`Runtime.switch`, which keeps it or rolls it back.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from turnout import __version__
from turnout.api.applications import Applications
from turnout.api.web_listener import WebListener
from turnout.config import summary
from turnout.config.chains import describe_node
from turnout.config.compiled import config_warnings
from turnout.config.edits import Edit, EditRequest, SetGateway, UndoRequest
from turnout.config.errors import ConfigError
from turnout.config.groups import describe_group
from turnout.config.members import read_accounts, with_members
from turnout.config.model import Config
from turnout.config.networks import circumstances_of, networks_used
from turnout.config.source import read_source
from turnout.config.store import ConfigStore, Edited
from turnout.control.accounts import account_warnings, subscription_statuses
from turnout.control.messages import (
    Applied,
    ExplainQuery,
    Explanation,
    FlowInfo,
    LeftoverGuard,
    Listener,
    LogEntry,
    NodeStatus,
    NodeTest,
    NodeTestRequest,
    Pinned,
    Status,
)
from turnout.control.outline import outcomes_of
from turnout.core import heap
from turnout.core.errors import BadInput, Failure
from turnout.core.neighbour_table import neighbour_table
from turnout.core.networks import UNIDENTIFIED, Attachment
from turnout.core.tasks import supervise
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL
from turnout.daemon.overrides import MAX_PINS, Deadline, Overrides, PinnedProcess, Pins, Switch
from turnout.daemon.refresher import Refresher
from turnout.daemon.rule_timer import RuleTimer, unexpired
from turnout.daemon.runtime import Runtime
from turnout.daemon.surroundings import Surroundings, network_warnings
from turnout.daemon.system_proxy import SystemProxy, target_of
from turnout.firewall import leftover
from turnout.monitoring.activity import Activity
from turnout.monitoring.flow_log import log_entries
from turnout.monitoring.history import History
from turnout.monitoring.node_watch import NodeWatch
from turnout.monitoring.state import present_state
from turnout.monitoring.usage_meter import UsageMeter
from turnout.monitoring.usage_store import TotalsStore
from turnout.nodes.account import Account
from turnout.router.attachment import identify
from turnout.router.download_dialer import DownloadDialer
from turnout.router.local import is_wildcard
from turnout.router.snapshot import Snapshot, load_snapshot

if TYPE_CHECKING:
    from turnout.monitoring.device_list import DeviceLister

_BLANK_BYTES = 64

log = logging.getLogger(__name__)

_STILL_RUNNING = "the old rules still run"


def require_file(path: Path, meanwhile: str) -> None:
    """Refuses a missing or empty file, which would turn all protection off."""
    if not path.exists():
        raise ConfigError.at(path, None, f"the file is gone; {meanwhile}")
    if path.stat().st_size <= _BLANK_BYTES and not read_source(path).text.strip():
        raise ConfigError.at(path, None, f"the file is empty; {meanwhile}")


def status_of(
    runtime: Runtime,
    revision: str,
    overrides: Overrides,
    started: float,
    warnings: list[str],
    watch: NodeWatch,
) -> Status:
    config = runtime.router.snapshot.config
    listeners = [
        Listener(kind, address, port, ["tcp"]) for kind, address, port in runtime.proxy.listeners
    ]
    if runtime.dns_port.endpoint:
        listeners.append(Listener("dns", *runtime.dns_port.endpoint, ["udp", "tcp"]))
    descriptions = {name: describe_node(config, name) for name in config.nodes}
    descriptions |= {name: describe_group(config, name) for name in config.groups}
    return Status(
        version=__version__,
        pid=os.getpid(),
        started=started,
        config=str(config.path),
        revision=revision,
        profile=config.profile,
        enabled=config.active.enabled,
        mode=config.active.mode,
        rules=len(config.active.rules),
        selected=config.selected,
        nodes=[
            NodeStatus(
                name=name,
                description=description,
                selected=name == config.selected,
                up=(problem := watch.problem(name)) is None,
                health=watch.health(name),
                problem=problem,
                tried=not runtime.upstreams.is_untried(name),
                member=runtime.groups.pick(name),
                latency_ms=runtime.prober.latencies_ms.get(runtime.groups.node_of(name) or name),
                title=group.title
                if (group := config.groups.get(name))
                else config.remarks.get(name),
                kind="subscription"
                if name in config.subscriptions
                else "group"
                if group
                else "node",
                pick=group.pick if group else None,
                members=list(group.members) if group else [],
            )
            for name, description in descriptions.items()
        ],
        listeners=listeners,
        gateway=config.gateway.enabled,
        kill_switch=config.kill_switch,
        flows=runtime.router.table.counts(),
        warnings=warnings,
        outcomes=outcomes_of(config),
        paused_until=overrides.pause.wall if overrides.pause else None,
        reverts_at=overrides.trial.wall if overrides.trial else None,
        on_trial=list(overrides.switches),
        kill_switch_is_set=config.chosen_kill_switch is not None,
    )


@dataclass(frozen=True, slots=True)
class Compiled:
    """The file's own settings, with no override."""

    snapshot: Snapshot
    warnings: list[str]
    accounts: dict[str, Account]  # apart from the snapshot, since they change no route
    attachment: Attachment = UNIDENTIFIED  # the network that the snapshot was made for

    @classmethod
    def of(
        cls, config: Config, previous: "Compiled | None" = None, unattended: bool = False
    ) -> "Compiled":
        before = previous.snapshot if previous else None
        attachment = previous.attachment if previous else UNIDENTIFIED
        snapshot = load_snapshot(config, before, unattended=unattended, attachment=attachment)
        return cls(snapshot, config_warnings(config), read_accounts(config), attachment)

    def now_on(self, attachment: Attachment) -> "Compiled":
        snapshot = self.snapshot.under(circumstances_of(self.snapshot.config, attachment))
        return replace(self, snapshot=snapshot, attachment=attachment)


class Daemon:
    def __init__(
        self, store: ConfigStore, state: Path, on_config: Callable[[Config], None] = lambda _: None
    ) -> None:
        """`on_config` is called after each change that is kept."""
        self._store, self._state, self._on_config = store, state, on_config
        self._compiled = Compiled.of(store.load(), unattended=True)
        self._overrides = Overrides()
        self._started = time.time()
        self._lock = asyncio.Lock()
        self.reporting = asyncio.Lock()  # one `check` or `doctor` at a time
        self._expiry: asyncio.Task[None] | None = None
        self._settling: asyncio.Task[None] | None = None
        self.runtime = Runtime(state, self._compiled.snapshot, self._report_repair)
        self._pins = Pins(state, self.runtime.owners)
        self.history = History(state, self.runtime.router.table)
        self.usage: UsageMeter = UsageMeter(
            TotalsStore(state),
            self.runtime.owners,
            self.runtime.devices,
            lambda: self.activity.count_open_flows(),
        )
        self.apps = Applications(state, self.runtime.catalog)
        self.activity = Activity(
            self.runtime.router,
            self.runtime.groups,
            self.runtime.prober,
            lambda: self.runtime.host,
            self.own_status,
            self.apps.installed,
            self._account_warnings,
            self.usage.count,
        )
        self.web = WebListener(self, state)
        self.system_proxy = SystemProxy(
            state, lambda: target_of(self.runtime.proxy.listeners, bool(self.config.proxy.users))
        )
        self._rule_timer = RuleTimer(self, store)
        self._surroundings = Surroundings(self)
        self.refresher = Refresher(
            self, DownloadDialer(self.runtime.router.judge, self.runtime.router.dialer)
        )

    @cached_property
    def devices(self) -> "DeviceLister":
        from turnout.monitoring.device_list import DeviceLister

        return DeviceLister(
            self.runtime.router,
            neighbour_table,
            self.runtime.devices,
            self.usage,
            self.activity.count_open_flows,
            self.own_status,
        )

    @property
    def config(self) -> Config:
        return self._compiled.snapshot.config

    @property
    def attachment(self) -> Attachment:
        return self._compiled.attachment

    @property
    def warnings(self) -> list[str]:
        of_host = self.runtime.host.warnings if self.runtime.host else []
        if left := self._leftover_guard():
            of_host = [leftover.WARNINGS[left]]
        shortages = self.runtime.router.table.shortages.current()
        shortages += self.runtime.router.judge.observed.shortages.current()
        shortages += self._account_warnings().values()
        shortages += self.web.warnings + self.system_proxy.warnings
        shortages += network_warnings(self.config, self.attachment)
        return self._overrides.warnings() + self._compiled.warnings + of_host + shortages

    def _account_warnings(self) -> dict[tuple[str, str], str]:
        """By the subscription's name and the kind of warning."""
        return {
            (name, kind): warning
            for name, account in self._compiled.accounts.items()
            for kind, warning in account_warnings(name, account, time.time()).items()
        }

    async def start(self) -> None:
        async with self._lock:
            if self.config.networks:
                self._compiled = await asyncio.to_thread(lambda: self._compiled.now_on(identify()))
            overrides = Overrides(pinned=self._pins.recall())
            await self.runtime.start(overrides.over(self._compiled.snapshot))
            self._hold(overrides)
            self.history.record(self.config.history)
            self.usage.record(self.config.history)
            self._rule_timer.start()
            await self._fence(self.attachment)
            self._surroundings.watch()
            self.activity.start()
            await self.web.start()
            await self.system_proxy.start()
        await self.refresher.follow()

    async def stop(self, keep_guard: bool | None) -> None:
        await self.web.close()
        async with self._lock:
            for task in filter(None, (self._expiry, self._settling)):
                task.cancel()
            self._rule_timer.stop()
            self._surroundings.stop()
            self.refresher.stop()
            try:
                await self.usage.close()  # while the kernel's flows can still be read
            finally:
                await self.activity.close()
                await self.runtime.stop(keep_guard)
            await self.history.close()

    async def status(self) -> Status:
        self.activity.nodes_now().look_again()
        if self.runtime.host is None:
            return self.own_status()
        kernel = await self.runtime.host.status()
        heap.trim_soon()
        return msgspec.structs.replace(self.own_status(), kernel=kernel)

    def own_status(self) -> Status:
        """Without what the kernel holds, which takes a while to count."""
        # Not the router's revision, which is ahead of the outline until a change has been saved.
        revision, nodes = self.config.revision, self.activity.nodes_now()
        status = status_of(
            self.runtime, revision, self._overrides, self._started, self.warnings, nodes
        )
        status.leftover_guard = self._leftover_guard()
        status.subscriptions = subscription_statuses(self.config, self._compiled.accounts)
        snapshot = self.runtime.router.snapshot
        status.system_proxy = self.system_proxy.state
        status.state = present_state(
            snapshot, status.nodes, status.leftover_guard, status.system_proxy
        )
        return status

    def _report_repair(self, what: str) -> None:
        self.activity.report_repair(what)

    def _leftover_guard(self) -> LeftoverGuard | None:
        """A daemon with a firewall has replaced whatever it found."""
        return None if self.runtime.host else leftover.leftover_guard(self._state)

    async def flows(self, owners: bool = False) -> list[FlowInfo]:
        return await self.activity.flows(owners)

    def close_off(self, port: int, is_closed: bool = True) -> None:
        self.runtime.router.close_off(port, is_closed)

    def log(self, after: int, limit: int) -> list[LogEntry]:
        return log_entries(self.runtime.router.table, after, limit)

    async def explain(self, query: ExplainQuery) -> Explanation:
        from turnout.router.explain import explain

        return await explain(self.runtime.router.judge, query, self.runtime.groups.dialer)

    async def test_nodes(self, request: NodeTestRequest) -> list[NodeTest]:
        return await self.runtime.prober.test(self.config, request)

    async def reload(self) -> Applied:
        async with self._lock:
            require_file(self._store.path, _STILL_RUNNING)
            compiled = await asyncio.to_thread(
                lambda: Compiled.of(self._store.load(), self._compiled)
            )
            ended = await self._switch(compiled, self._overrides)
        log.info("reloaded the configuration; flows ended: %d", ended)
        await self.refresher.follow()
        return self._applied(ended, [])

    async def edit(self, request: EditRequest) -> Applied:
        def begin() -> contextlib.AbstractContextManager[Edited]:
            require_file(self._store.path, _STILL_RUNNING)
            return self._store.edit(request)

        return await self._change_file(begin, request.edits)

    async def undo(self, request: UndoRequest, is_owner: bool) -> Applied:
        from turnout.config.undoing import undone

        def begin() -> contextlib.AbstractContextManager[Edited]:
            if request.skip or not request.force:
                require_file(self._store.path, _STILL_RUNNING)
            return undone(self._store, request, None if is_owner else self.config)

        return await self._change_file(begin)

    async def rewrite(self, text: str, revision: str) -> Applied:
        """Replaces the whole file with a text whose secrets are placeholders."""
        if not text.strip():
            raise BadInput(f"the new text is empty; {_STILL_RUNNING}")
        applied = await self._change_file(lambda: self._store.rewrite(text, revision, self.config))
        log.info("saved an edit of the whole file; flows ended: %d", applied.ended_flows)
        return applied

    async def _change_file(
        self,
        begin: Callable[[], contextlib.AbstractContextManager[Edited]],
        edits: Sequence[Edit] = (),
    ) -> Applied:
        """The change is put into effect, then saved, and only then does it end any flow."""
        async with self._lock:
            with contextlib.ExitStack() as editing:
                edited = await asyncio.to_thread(editing.enter_context, begin())
                compiled = await asyncio.to_thread(Compiled.of, edited.config, self._compiled)
                ended = await self._switch(
                    compiled,
                    self._overrides.without(edits),
                    save=lambda: asyncio.to_thread(editing.pop_all().close),
                )
        await self.refresher.follow()
        return self._applied(ended, edited.summary)

    async def use_downloads(self) -> None:
        """The file is not read: changes made by hand take effect at a reload."""
        async with self._lock:
            old = self._compiled
            config = await asyncio.to_thread(with_members, self.config)
            compiled = await asyncio.to_thread(Compiled.of, config, old, unattended=True)
            new, running = compiled.snapshot, old.snapshot
            same_sets = new.classifier is running.classifier and new.dns_sets == running.dns_sets
            if same_sets and new.config is running.config:
                self._compiled = replace(compiled, snapshot=running)
            elif ended := await self._switch(compiled, self._overrides):
                log.info("a download changed the routes; flows ended: %d", ended)

    async def pause(self, seconds: float) -> Applied:
        async with self._lock:
            overrides = replace(self._overrides, pause=Deadline.after(seconds))
            ended = await self._switch(self._compiled, overrides)
        log.warning("%s", overrides.warnings()[0])
        return self._applied(ended, [])

    async def resume(self) -> Applied:
        async with self._lock:
            was_paused = self._overrides.pause is not None
            ended = await self._switch(self._compiled, replace(self._overrides, pause=None))
        return self._applied(
            ended, ["The rules apply again" if was_paused else "It was not paused"]
        )

    async def try_switch(self, switch: Switch, seconds: float) -> Applied:
        async with self._lock:
            ended = await self._switch(self._compiled, self._overrides.trying(switch, seconds))
        effect = summary.coverage if isinstance(switch, SetGateway) else summary.protection
        return self._applied(ended, [f"For now, {effect(self.runtime.router.snapshot.config)}"])

    async def confirm(self) -> Applied:
        if not self._overrides.switches:
            raise BadInput("no switch awaits confirmation; if there was one, it has been undone")
        return await self.edit(EditRequest(list(self._overrides.switches)))

    async def revert(self) -> Applied:
        """Ends the trial early. The file is not touched."""
        async with self._lock:
            switches = self._overrides.switches
            if not switches:
                raise BadInput("nothing is on trial: it has been kept or undone already")
            ended = await self._switch(self._compiled, self._overrides.without(switches))
        return self._applied(ended, ["Undid what was on trial"])

    async def pin_command(self, pid: int, action: str) -> Pinned:
        config = self.runtime.router.snapshot.config
        if action not in (DIRECT, BLOCK, TUNNEL, *config.nodes, *config.groups):
            raise BadInput(f"{action!r} is not direct, block, tunnel or a node's name")
        if not config.gateway.enabled:
            raise Failure("`exec` needs the gateway, or the command would go unseen: turn it on")
        if action == DIRECT and config.kill_switch == "lockdown":
            raise Failure("the kill switch is in lockdown, which blocks direct traffic")
        return await self._pin(lambda: self._pins.for_command(pid, action))

    async def open_portal(self, pid: int, seconds: float) -> Pinned:
        if not self.runtime.router.snapshot.config.gateway.enabled and not self._open_socks():
            raise Failure("`portal` needs the gateway, or a SOCKS port without a password")
        self.runtime.resolver.network_changed()
        return await self._pin(lambda: self._pins.for_portal(pid, seconds))

    async def _pin(self, make: Callable[[], PinnedProcess]) -> Pinned:
        async with self._lock:
            if len(self._overrides.pinned) >= MAX_PINS:
                raise Failure(f"{MAX_PINS} commands run under `exec`, which is the limit")
            pinned = (*self._overrides.pinned, make())
            try:
                await self._switch(self._compiled, replace(self._overrides, pinned=pinned))
            except Exception:
                self._pins.keep(pinned, self._overrides.pinned)
                raise
        return Pinned(self._open_socks())

    def _open_socks(self) -> tuple[str, int] | None:
        for kind, address, port in self.runtime.proxy.listeners:
            if kind != "http" and not self.config.proxy.users:
                return "127.0.0.1" if is_wildcard(address) else address, port
        return None

    async def end_expired_rules(self) -> None:
        async with self._lock:
            snapshot = await asyncio.to_thread(unexpired, self._compiled.snapshot)
            warnings = await asyncio.to_thread(config_warnings, snapshot.config)
            ended = await self._switch(
                replace(self._compiled, snapshot=snapshot, warnings=warnings), self._overrides
            )
        log.info("a temporary rule's time is up; flows ended: %d", ended)

    async def follow_circumstances(self, attachment: Attachment | None = None) -> None:
        """Applies the rules as they hold now, on this network or else on the last one."""
        async with self._lock:
            old = self._compiled
            new = await asyncio.to_thread(old.now_on, attachment or old.attachment)
            # The fence goes up before a network is trusted, and moves after its flows end.
            if old.attachment.problem:
                await self._fence(new.attachment)
            if new.snapshot is old.snapshot and not self.runtime.is_unsettled:
                self._compiled = new
            else:
                ended = await self._switch(new, self._overrides)
                log.info("the time or the network changed the rules; flows ended: %d", ended)
            await self._fence(new.attachment)

    async def _fence(self, attachment: Attachment) -> None:
        if self.runtime.host is not None:
            is_relied_on = not attachment.problem and networks_used(self.config)
            await self.runtime.host.fence(attachment.links if is_relied_on else ())

    async def _switch(
        self,
        compiled: Compiled,
        overrides: Overrides,
        save: Callable[[], Awaitable[None]] | None = None,
    ) -> int:
        old, new = self.config, compiled.snapshot.config
        if (old.history, old.gateway) != (new.history, new.gateway):
            await self.usage.catch_up()
        try:
            return await self.runtime.switch(
                overrides.over(compiled.snapshot), lambda: self._follow(compiled, overrides), save
            )
        finally:
            if self.runtime.is_unsettled:
                self._settle_soon()

    def _follow(self, compiled: Compiled, overrides: Overrides) -> None:
        self._compiled = compiled
        self.history.record(self.config.history)
        self.usage.record(self.config.history)
        self._rule_timer.watch()
        self._surroundings.watch()
        self.activity.follow()
        self.web.review()
        self.system_proxy.follow()
        self._hold(overrides)
        self._on_config(self.config)
        heap.trim_soon()

    def _settle_soon(self) -> None:
        async def settle() -> None:
            async with self._lock:
                if self.runtime.is_unsettled:
                    await self._switch(self._compiled, self._overrides)

        if self._settling is None or self._settling.done():
            self._settling = supervise("complete or undo a change", settle)

    def _hold(self, overrides: Overrides) -> None:
        self._pins.keep(self._overrides.pinned, overrides.pinned)
        self._overrides = overrides
        if overrides != Overrides() and (self._expiry is None or self._expiry.done()):
            self._expiry = supervise("end the pause or undo the switch", self._expire_overrides)

    async def _expire_overrides(self) -> None:
        while self._overrides != Overrides():
            await self._overrides.wait()
            async with self._lock:
                old, new = self._overrides, self._overrides.unexpired(self._pins.is_live)
                if new != old:
                    await self._switch(self._compiled, new)
                self._pins.save(new.pinned)
            if new.pause != old.pause:
                log.info("the pause is over")
            if new.trial != old.trial:
                log.warning("undid a switch that was not confirmed")

    def _applied(self, ended: int, lines: list[str]) -> Applied:
        for line in lines:
            log.info("%s", line)
        return Applied(
            config=str(self.config.path),
            revision=self.config.revision,
            ended_flows=ended,
            summary=lines,
            warnings=self.warnings,
        )
