"""One configuration's judge, given a capture's facts in place of the machine's."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from socket import IPPROTO_TCP, IPPROTO_UDP

from turnout.apps.owners import Owners
from turnout.config.compiled import build_classifier
from turnout.config.model import Config
from turnout.core.addresses import as_address
from turnout.core.facts import UNKNOWN, Fact, Transport
from turnout.replay.report import Outcome, Tally
from turnout.replay.tracking import Track
from turnout.router.flow import Flow
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot
from turnout.tun.portless import portless_flow

_TRANSPORTS: dict[int, Transport] = {IPPROTO_TCP: "tcp", IPPROTO_UDP: "udp"}
_DOUBTS = {
    Fact.OWNER: "a capture does not say which app or user owns a flow, so such rules never match",
    Fact.MAC: "the client's MAC address is not in the capture, so MAC rules do not match",
    Fact.NAME: "names sent on ports that gateway.sniff leaves out are not used",
    Fact.LIST: "a list has not loaded",
}


class Trial:
    def __init__(self, config: Config, owners: Owners, now: Callable[[], float]) -> None:
        self._snapshot = Snapshot(config, build_classifier(config))
        self.judge = Judge(self._snapshot, lambda _address: True, owners)
        self.judge.observed.now = now
        self.tally = Tally(config)
        self._doubts = Counter({Fact.OWNER: 0} if self._snapshot.rule_keys else {})

    def begin(self, track: Track) -> Flow:
        """Takes the names that DNS has shown by the flow's first packet."""
        (source, source_port), (host, port) = track.client, track.server
        client, host = (as_address(source) or source, source_port), as_address(host) or host
        if transport := _TRANSPORTS.get(track.protocol):
            flow = Flow("tun", transport, client, host, port)
        else:
            flow = portless_flow(track.protocol, client, host)
        self.judge.begin(flow)
        flow.facts.owner = flow.facts.mac = None
        return flow

    def finish(self, track: Track, flow: Flow) -> tuple[Outcome, str | None]:
        """Counts the flow, and returns its outcome and its name."""
        sniffed = track.sniffed
        if self.judge.weigh(flow, can_sniff=flow.protocol is None) & Fact.NAME:
            self.judge.take_name(flow, sniffed)
            self.judge.weigh(flow)
        if not self._snapshot.config.gateway.sniffs(flow.port):
            if sniffed and flow.facts.name is UNKNOWN and self._would_move(flow, sniffed):
                self._doubts[Fact.NAME] += 1
            sniffed = None
        self._count_doubts(flow)
        name = flow.name if isinstance(flow.facts.name, str) else sniffed or flow.name
        return self.tally.add(flow, track.sent + track.received, name), name

    def warnings(self) -> list[str]:
        return [
            f"{self._snapshot.config.path}: {_DOUBTS[fact]}; "
            f"that could change the route of {flows} of the flows"
            for fact, flows in self._doubts.items()
        ]

    def _would_move(self, flow: Flow, name: str) -> bool:
        return self._snapshot.decide(replace(flow.facts, name=name)).safest != flow.verdict

    def _count_doubts(self, flow: Flow) -> None:
        if Fact.LIST in flow.unsettled:
            self._doubts[Fact.LIST] += 1
        uses = self._snapshot.classifier.uses
        if self._snapshot.rule_keys or (flow.facts.mac is None and Fact.MAC in uses):
            facts = replace(
                flow.facts, name=flow.name, owner=UNKNOWN, mac=flow.facts.mac or UNKNOWN
            )
            self._doubts.update(self._snapshot.decide(facts).needs & (Fact.OWNER | Fact.MAC))
