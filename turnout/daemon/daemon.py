"""The running program: its parts, and the one way a configuration is applied to them."""

import asyncio
import contextlib
import logging
import os
import time
from dataclasses import replace
from pathlib import Path

from turnout import __version__
from turnout.config.compiled import build_classifier, config_warnings
from turnout.config.edits import EditRequest
from turnout.config.model import Config
from turnout.config.store import ConfigStore
from turnout.control.messages import (
    Applied,
    ExplainQuery,
    Explanation,
    FlowInfo,
    Listener,
    LogEntry,
    NodeStatus,
    Status,
)
from turnout.core.errors import Failure
from turnout.daemon.dns_port import DnsPort
from turnout.daemon.host import Host, HostParts, has_leftovers, make_host, needs_host, own_mark
from turnout.dns.resolver import NameResolver
from turnout.proxy.server import ProxyServer
from turnout.relay import make_relay
from turnout.router.explain import explain
from turnout.router.router import Router
from turnout.router.snapshot import Snapshot
from turnout.router.table import describe
from turnout.upstream.manager import Upstreams

log = logging.getLogger(__name__)


def compile_config(config: Config) -> tuple[Snapshot, list[str]]:
    return Snapshot(config, build_classifier(config)), config_warnings(config)


class Daemon:
    def __init__(self, store: ConfigStore, state: Path, snapshot: Snapshot) -> None:
        self._store, self._state = store, state
        self._started = time.time()
        self._turn = asyncio.Lock()
        self._warnings: list[str] = []
        mark = own_mark()
        self._upstreams = Upstreams(mark, lambda name: self._resolver.bootstrap(name, fresh=True))
        self.router = Router(snapshot, self._upstreams.dialer, make_relay(), mark)
        self._resolver: NameResolver = NameResolver(self.router, self.router, snapshot.config.dns)
        self.router.judge.resolver = self._resolver
        self._proxy = ProxyServer(self.router)
        self._dns_port = DnsPort(self._resolver)
        self._host: Host | None = None

    @property
    def config(self) -> Config:
        return self.router.snapshot.config

    async def start(self, warnings: list[str]) -> None:
        self._warnings = warnings
        await self._listen(self.config)
        if has_leftovers(self._state) and not needs_host(self.config):
            self._host = make_host(self._host_parts())
            await self._host.apply()
        await self._adopt(self.router.snapshot)
        await self._judge_again(set())

    async def stop(self, keep_guard: bool | None) -> None:
        async with self._turn:
            await self._proxy.close()
            await self._dns_port.close()
            # Before the steering goes, so that clients still get their resets.
            self.router.close()
            self.router.relay.close()
            try:
                await self._resolver.close()
                await self._upstreams.close()
            finally:
                if self._host is not None:
                    await self._host.close(keep_guard)

    async def reload(self) -> Applied:
        async with self._turn:
            config = await asyncio.to_thread(self._store.load)
            return await self._apply(config)

    async def edit(self, request: EditRequest) -> Applied:
        async with self._turn:
            before, warnings = self.router.snapshot, self._warnings
            with contextlib.ExitStack() as editing:
                edited = await asyncio.to_thread(editing.enter_context, self._store.edit(request))
                applied = await self._apply(edited.config)
                saving = editing.pop_all()
            try:
                await asyncio.to_thread(saving.close)
            except Failure:
                await self._switch(before)
                self._warnings = warnings
                raise
        applied.summary = edited.summary
        for line in edited.summary:
            log.info("%s", line)
        return applied

    async def status(self) -> Status:
        config = self.config
        listeners = [
            Listener("socks" if kind == "socks" else "http", address, port, ["tcp"])
            for kind, address, port in self._proxy.listeners
        ]
        if self._dns_port.endpoint:
            listeners.append(Listener("dns", *self._dns_port.endpoint, ["udp", "tcp"]))
        return Status(
            version=__version__,
            pid=os.getpid(),
            started=self._started,
            config=str(config.path),
            revision=config.revision,
            profile=config.profile,
            enabled=config.active.enabled,
            mode=config.active.mode,
            rules=len(config.active.rules),
            selected=config.selected,
            nodes=[self._node_status(name) for name in config.nodes],
            listeners=listeners,
            gateway=config.gateway.enabled,
            kill_switch=config.kill_switch,
            flows=self.router.table.counts(),
            warnings=self.warnings,
            kernel=await self._host.status() if self._host else None,
        )

    @property
    def warnings(self) -> list[str]:
        return self._warnings + (self._host.warnings if self._host else [])

    async def flows(self) -> list[FlowInfo]:
        in_kernel = await self._host.flows() if self._host else []
        return sorted(map(describe, [*self.router.table, *in_kernel]), key=lambda flow: flow.id)

    def log(self, after: int, limit: int) -> list[LogEntry]:
        return self.router.table.log(after, limit)

    async def explain(self, query: ExplainQuery) -> Explanation:
        return await explain(self.router.judge, query, self._upstreams.dialer)

    async def _apply(self, config: Config) -> Applied:
        snapshot, warnings = await asyncio.to_thread(compile_config, config)
        ended = await self._switch(replace(snapshot, paused=self.router.snapshot.paused))
        self._warnings = warnings
        log.info("applied the configuration; %d flows ended", ended)
        return Applied(
            config=str(config.path),
            revision=config.revision,
            ended_flows=ended,
            warnings=self.warnings,
        )

    async def _switch(self, snapshot: Snapshot) -> int:
        """All of it or none: no flow is ended until every part has taken the snapshot."""
        before = self.router.snapshot
        try:
            await self._listen(snapshot.config)
            changed_nodes = await self._adopt(snapshot)
        except Exception:
            await self._listen(before.config)
            await self._adopt(before)
            await self._judge_again(set())
            raise
        return await self._judge_again(changed_nodes)

    async def _listen(self, config: Config) -> None:
        await self._proxy.apply(config.proxy)
        await self._dns_port.apply(config.dns)
        self.router.own_listeners = [listener[1:] for listener in self._proxy.listeners]
        self._resolver.set_own_endpoints(
            [self._dns_port.endpoint] if self._dns_port.endpoint else []
        )

    async def _adopt(self, snapshot: Snapshot) -> set[str]:
        config = snapshot.config
        if self._host is None and needs_host(config):
            # Protection first: starting the nodes can take a second or two.
            self._host = make_host(self._host_parts())
            self.router.judge.use(snapshot)
            await self._host.apply()
        changed_nodes = await self._upstreams.apply(config.nodes)
        self._resolver.configure(config.dns, changed_nodes)
        self.router.judge.use(snapshot)
        if self._host is not None and needs_host(config):
            await self._host.apply()
        elif self._host is not None:
            host, self._host = self._host, None
            await host.close(keep_guard=False)
        if not config.gateway.enabled:
            self.router.end_flows_from("tun")
        return changed_nodes

    async def _judge_again(self, changed_nodes: set[str]) -> int:
        ended = await self.router.judge_again(changed_nodes)
        return ended + (await self._host.judge_again(changed_nodes) if self._host else 0)

    def _host_parts(self) -> HostParts:
        return HostParts(
            self._state, self.router, self._resolver, self._upstreams.exits, self._network_changed
        )

    def _network_changed(self) -> None:
        self._resolver.network_changed()
        self._upstreams.network_changed()

    def _node_status(self, name: str) -> NodeStatus:
        problem = self._upstreams.problem(name)
        return NodeStatus(
            name=name,
            description=self.config.nodes[name].describe(),
            selected=name == self.config.selected,
            up=problem is None,
            problem=problem,
        )
