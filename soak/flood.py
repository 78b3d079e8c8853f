"""Very many short flows by every way in, and the memory and descriptors that they leave behind."""

import asyncio
import json
import math
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from bench.arena import build_loadgen
from soak import datagram_flood, plan
from soak.findings import say
from soak.plan import CELL_PORT, SNIFFED_PORT
from soak.resolver import Resolver
from soak.service import ENGINE, WIREGUARD
from tests.lab.clients import SocksClient
from tests.lab.machine import TIMEOUT
from tests.lab.plan import HOST, NODES

SOCKS = "--socks", f"127.0.0.1:{SocksClient.default_port}"
WARM_UP_FLOWS = 20  # on each path, so that the baseline has the code that is loaded on first use
MEMORY_SLACK_MB = 12
DESCRIPTOR_SLACK = 8
SETTLE_SECONDS = 480  # conntrack keeps a closed flow for two minutes; the upkeep comes every five
BRIEF_SETTLE_SECONDS = 10
NAME = f"www.{plan.zone('direct')}"
HELLO = "--first", "tls", "--name", NAME


class Way(NamedTuple):
    name: str
    share: float  # in a thousand
    route: str
    options: tuple[str, ...] = ()
    offload: bool = True
    sites: dict = plan.BY_PORT
    is_lan: bool = False
    lingers: bool = False  # its flows keep their sockets for a minute or five after their use


# Flows that linger are few, since Python keeps most of the memory of its busiest moment and this
# is a measure of what flows leave behind. They come first, so the rest runs while they time out.
WAYS = (
    Way("gateway udp, xray", 0.25, "xray", lingers=True),
    Way("portable udp, direct", 0.25, "direct", offload=False, sites=plan.LISTED, lingers=True),
    Way("portable tcp, direct", 40, "direct", offload=False),
    Way("gateway tcp, xray", 0.5, "xray", lingers=True),
    Way("gateway udp, handed off", 60, "direct"),
    Way("gateway udp, wireguard", 12, "wireguard"),
    # To another site, since conntrack still holds most of this machine's ports for the last one.
    Way("socks udp, direct", 20, "direct", SOCKS, sites=plan.LISTED),
    Way("socks udp, xray", 3, "xray", SOCKS),
    Way("gateway tcp, handed off", 200, "direct"),
    Way("lan tcp, handed off", 50, "direct", is_lan=True),
    Way("gateway tcp, sniffed", 170, "direct", HELLO, sites=plan.SNIFFED),
    Way("gateway tcp, wireguard", 20, "wireguard"),
    Way("socks tcp, xray", 0.5, "xray", SOCKS, lingers=True),
    Way("socks tcp, by name", 40, "direct", (*SOCKS, "--name", NAME), sites=plan.NAMED),
    Way("socks tcp, by address", 383.5, "direct", SOCKS),
)


class Usage(NamedTuple):
    megabytes: float
    descriptors: int

    @classmethod
    def of(cls, pid):
        """Without mapped files, whose pages the kernel may evict and so hide a growth."""
        resident = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        return cls(int(resident) / 1024, len(os.listdir(f"/proc/{pid}/fd")))

    def __str__(self):
        return f"{self.megabytes:.1f} MB and {self.descriptors} descriptors"


class Flood:
    """One daemon carries it all. It changes between the two gateway paths by a reload."""

    def __init__(self, stage, brief):
        self._stage, self._lab, self._findings = stage, stage.lab, stage.findings
        self._ways = [way for way in WAYS if not (brief and way.lingers)]
        self._brief, self._loadgen = brief, build_loadgen()

    async def run(self, flows):
        service = self._stage.service
        self._findings.begin("the flood")
        self._prepare()
        resolvers = [Resolver(self._lab.internet, at, self._findings) for at in plan.RESOLVERS]
        for resolver in resolvers:
            resolver.ttl = 3600
            await resolver.open()
        service.start()
        await asyncio.wait_for(service.ready(), TIMEOUT)
        say(f"at the start the daemon has {self._usage()['daemon']}")
        for way in self._ways:
            if not way.lingers:
                await self._send(way, WARM_UP_FLOWS)
        baseline, judged = self._usage(), self._judged()
        for way in self._ways:
            count = math.ceil(flows * way.share / sum(each.share for each in self._ways))
            seconds = await self._send(way, count)
            self._findings.counts["flows"] += count
            say(f"{way.name}: {count:,} flows in {seconds:.1f} s; {self._usage()['daemon']}")
        ended, time_limit = (
            time.monotonic(),
            BRIEF_SETTLE_SECONDS if self._brief else SETTLE_SECONDS,
        )
        while (excess := self._excess(baseline)) and time.monotonic() < ended + time_limit:
            await asyncio.sleep(0.5)
        say(f"{time.monotonic() - ended:.0f} s after the last flow:")
        for name, usage in self._usage().items():
            say(f"{name}: {baseline[name]} before, {usage} after")
        # Only now, since a status request also makes the daemon return free memory.
        self._findings.counts["flows judged by the daemon"] = self._judged() - judged
        if excess:
            self._findings.add("resources", f"not back near the baseline: {excess}")
        service.check_log()
        service.let_go()
        self._stage.command("down")
        for resolver in resolvers:
            await resolver.close()

    def _prepare(self):
        lab = self._lab
        lab.wire.close()
        for machine in (lab.host, lab.lan, lab.internet, lab.vpn):
            machine.sysctl("net/ipv4/tcp_max_tw_buckets", 0)  # or the ports would run out
        for address in {way.sites[way.route].v4 for way in self._ways}:
            log = lab.folder / f"{address}.log"
            lab.internet.spawn(
                *(self._loadgen, "serve", address, CELL_PORT, SNIFFED_PORT, "--seconds", 7200),
                log=log,
                ready=lambda log=log: "ready" in log.read_text(),
            )

    def _judged(self):
        return self._stage.control.status().flows.total

    def _usage(self):
        service = self._stage.service
        (engine,), (wireguard,) = service.children(ENGINE), service.children(WIREGUARD)
        pids = {"daemon": service.process.pid, "xray": engine, "wireguard-go": wireguard}
        return {name: Usage.of(pid) for name, pid in pids.items()}

    def _excess(self, baseline):
        """Go gives memory back at its own pace, so only the children's descriptors are judged."""
        return [
            name
            for name, usage in self._usage().items()
            if usage.descriptors > baseline[name].descriptors + DESCRIPTOR_SLACK
            or (name == "daemon" and usage.megabytes > baseline[name].megabytes + MEMORY_SLACK_MB)
        ]

    async def _send(self, way, count):
        await self._use_offload(way.offload)
        machine = self._lab.lan if way.is_lan else self._lab.host
        address = way.sites[way.route].v4
        source = HOST.v4 if way.route == "direct" else NODES[way.route].v4
        began = time.monotonic()
        if " udp" in way.name:
            send = datagram_flood.by_socks if way.options else datagram_flood.by_gateway
            tally = await asyncio.to_thread(send, machine, (address, CELL_PORT), source, count)
        else:
            port = SNIFFED_PORT if way.sites is plan.SNIFFED else CELL_PORT
            argv = "rate", f"{address}:{port}", "--count", count, "--seconds", 900
            invocation = machine.invocation(
                [self._loadgen, *argv, "--expect", source, *way.options], None
            )
            child = await asyncio.create_subprocess_exec(
                *invocation.pop("args"), **invocation, stdout=asyncio.subprocess.PIPE
            )
            tally = json.loads((await child.communicate())[0])
        if tally["misrouted"] or tally["ok"] != count:
            self._findings.add("flows", f"{way.name}: {tally}")
        return time.monotonic() - began

    async def _use_offload(self, offload):
        path = self._stage.ledger.path
        old, new = (f"offload: {str(each).lower()}" for each in (not offload, offload))
        if old in (text := path.read_text()):
            self._stage.ledger.save(text.replace(old, new).encode())
            await asyncio.to_thread(self._stage.control.reload)
