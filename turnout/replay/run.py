"""Replays a capture's packets in order, on the capture's own clock, and sums up the verdicts.

A `Trial` is one configuration's judge, given the capture's facts in place of the machine's.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from socket import IPPROTO_TCP, IPPROTO_UDP

from msgspec import Struct

from turnout.apps.owners.lookup import Owners
from turnout.config.compiled import build_classifier
from turnout.config.model import Config
from turnout.core.addresses import as_address
from turnout.core.circumstances import Circumstances
from turnout.core.errors import BadInput
from turnout.core.facts import UNKNOWN, Fact, Transport
from turnout.core.sniffing import INCOMPLETE, QuicSniffer
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, kind_of
from turnout.replay.capture import LINKS, Capture, Frame, Seen, unwrap
from turnout.replay.tracking import DnsStream, StreamSniffer, Track, Tracker, answer_in, sequence_of
from turnout.router.flow import Flow
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot
from turnout.tun.crafting import Reassembler
from turnout.tun.portless import portless_flow

VERSION = 1
MAX_LISTED_FLOWS = 100_000
MAX_CHANGES = 10_000
MAX_EXAMPLES = 5

_TRANSPORTS: dict[int, Transport] = {IPPROTO_TCP: "tcp", IPPROTO_UDP: "udp"}
_DOUBTS = {
    Fact.OWNER: "a capture does not say which app or user owns a flow, so such rules never match",
    Fact.MAC: "the client's MAC address is not in the capture, so MAC rules do not match",
    Fact.NAME: "names sent on ports that gateway.sniff leaves out are not used",
    Fact.LIST: "a list has not loaded",
    Fact.CIRCUMSTANCES: "the capture does not say on which network, or when, it was made",
}

MAX_READERS = 1024  # flows with an unfinished hello, or with DNS over TCP
_DNS_PORT = 53
_KNOWN_LINKS = "replay reads Ethernet, Linux cooked, raw IP and loopback"
_LOSSES = {
    "link": f"packets skipped for their link type ({_KNOWN_LINKS})",
    "damaged": "packets skipped for damaged or incomplete headers",
    "cut": "packets captured only in part, which may hide names (use `tcpdump -s 0`)",
    "fragments": "bytes skipped in fragments that made no whole packet",
    "dns": "DNS replies that could not be read",
    "readers": "flows whose hello or DNS replies were given up, with too many unfinished at once",
    "crowded": "flows ended early and perhaps counted twice, with too many open at once",
    "unlisted": f"flows counted but not listed, beyond the limit of {MAX_LISTED_FLOWS}",
    "ungrouped": "changed flows counted but not grouped, with too many groups",
}


class Outcome(Struct, frozen=True):
    action: str
    node: str | None
    rule: int | None
    rule_text: str | None
    reason: str

    @property
    def route(self) -> tuple[str, str | None]:
        return self.action, self.node


class Total(Struct, kw_only=True):
    flows: int = 0
    bytes: int = 0
    nameless: int = 0

    def add(self, size: int, name: str | None) -> None:
        self.flows += 1
        self.bytes += size
        self.nameless += name is None


class RuleTotal(Total):
    outcome: Outcome


class Change(Total):
    before: Outcome
    after: Outcome
    examples: list[str] = []


class FlowRow(Struct):
    time: float
    protocol: str
    source: str
    source_port: int
    address: str
    port: int
    name: str | None
    packets: int
    sent: int
    received: int
    outcome: Outcome
    against: Outcome | None


class Routing(Struct):
    """How one configuration routes the capture."""

    config: str
    total: Total
    actions: dict[str, Total]
    rules: list[RuleTotal]


class Report(Struct, kw_only=True):
    version: int = VERSION
    capture: str
    packets: int
    dns_answers: int
    skipped: dict[str, int]
    seconds: float
    packets_per_second: int
    routing: Routing
    against: Routing | None
    changed: Total | None
    changes: list[Change] | None
    flows: list[FlowRow] | None
    warnings: list[str]


class Tally:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._total = Total()
        self._actions = {action: Total() for action in (DIRECT, TUNNEL, BLOCK)}
        self._rules: dict[Outcome, RuleTotal] = {}

    def add(self, flow: Flow, size: int, name: str | None) -> Outcome:
        kind, number = kind_of(flow.route), flow.verdict.rule
        node = flow.route if kind == TUNNEL != flow.route else None
        text = None if number is None else self._config.active.rules[number - 1].text
        outcome = Outcome(kind, node, number, text, flow.verdict.reason)
        by_rule = self._rules.setdefault(outcome, RuleTotal(outcome=outcome))
        for total in self._total, self._actions[kind], by_rule:
            total.add(size, name)
        return by_rule.outcome

    def routing(self) -> Routing:
        rules = sorted(
            self._rules.values(),
            key=lambda row: (row.outcome.rule is None, row.outcome.rule or 0, -row.bytes),
        )
        return Routing(str(self._config.path), self._total, self._actions, rules)


class Changes:
    def __init__(self) -> None:
        self.total = Total()
        self._groups: dict[tuple[Outcome, Outcome], Change] = {}

    def add(self, row: FlowRow) -> None:
        before, after, size = row.outcome, row.against, row.sent + row.received
        if after is None or before.route == after.route:
            return
        self.total.add(size, row.name)
        if (before, after) not in self._groups and len(self._groups) >= MAX_CHANGES:
            return
        change = self._groups.setdefault((before, after), Change(before=before, after=after))
        change.add(size, row.name)
        example = row.name or row.address
        if len(change.examples) < MAX_EXAMPLES and example not in change.examples:
            change.examples.append(example)

    def groups(self) -> list[Change]:
        return sorted(self._groups.values(), key=lambda change: -change.bytes)

    @property
    def ungrouped(self) -> int:
        return self.total.flows - sum(change.flows for change in self._groups.values())


class Trial:
    def __init__(self, config: Config, owners: Owners, now: Callable[[], float]) -> None:
        self._snapshot = Snapshot(config, build_classifier(config)).lasting
        self._snapshots = [self._snapshot]  # one for each set of rules in force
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
        self._turn_clock_to(track.started)
        sniffed = track.sniffed
        self.judge.take_protocol(flow, track.protocols or (None,))
        if self.judge.evaluate(flow, can_sniff=flow.protocol is None) & Fact.NAME:
            self.judge.take_name(flow, sniffed)
            self.judge.evaluate(flow)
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

    def _turn_clock_to(self, moment: float) -> None:
        if not self._snapshot.classifier.in_force:
            return
        try:
            then = Circumstances(datetime.fromtimestamp(moment) if moment else None)
        except (OverflowError, OSError, ValueError):
            then = Circumstances()
        snapshot = next((s for s in self._snapshots if s.classifier.holds_under(then)), None)
        if snapshot is None:
            self._snapshots.append(snapshot := self._snapshot.under(then))
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self.judge.use(snapshot)

    def _would_move(self, flow: Flow, name: str) -> bool:
        return self._snapshot.decide(replace(flow.facts, name=name)).safest != flow.verdict

    def _count_doubts(self, flow: Flow) -> None:
        self._doubts.update(flow.unsettled & (Fact.LIST | Fact.CIRCUMSTANCES))
        uses = self._snapshot.classifier.uses
        if self._snapshot.rule_keys or (flow.facts.mac is None and Fact.MAC in uses):
            facts = replace(
                flow.facts, name=flow.name, owner=UNKNOWN, mac=flow.facts.mac or UNKNOWN
            )
            self._doubts.update(self._snapshot.decide(facts).needs & (Fact.OWNER | Fact.MAC))


def replay(path: Path, config: Config, against: Config | None, list_flows: bool) -> Report:
    configs = [config] if against is None else [config, against]
    with closing(Owners(lambda _uids: ())) as owners:  # a judge needs one; it is never asked
        return _Replay(configs, owners, list_flows).run(Capture(path))


class _Replay:
    def __init__(self, configs: Sequence[Config], owners: Owners, list_flows: bool) -> None:
        self._now = 0.0
        self._trials = [Trial(config, owners, lambda: self._now) for config in configs]
        self._needs_protocols = any(
            Fact.PROTOCOL in trial.judge.snapshot.classifier.uses for trial in self._trials
        )
        observed = self._trials[0].judge.observed
        self._tracker = Tracker(lambda address: bool(observed.names_at(address)), self._finish)
        self._fragments = Reassembler(lambda: self._now)
        self._reading: OrderedDict[Track, None] = OrderedDict()
        self._changes = Changes()
        self._rows: list[FlowRow] | None = [] if list_flows else None
        self._counts: Counter[str] = Counter()

    def run(self, capture: Capture) -> Report:
        counts, packets, link_type, began = self._counts, 0, 0, time.perf_counter()
        for frame in capture:
            if not packets:  # loading scapy is no part of the rate
                began = time.perf_counter()
            packets, link_type = packets + 1, frame.link_type
            self._take(frame)
        if packets and counts["link"] == packets:
            raise BadInput(f"{capture.path}: its link type is {link_type}, and {_KNOWN_LINKS}")
        self._tracker.end_all()
        seconds = time.perf_counter() - began
        counts["crowded"], counts["ungrouped"] = self._tracker.crowded_out, self._changes.ungrouped
        warnings = [f"{text}: {counts[kind]}" for kind, text in _LOSSES.items() if counts[kind]]
        if capture.damage:
            warnings.insert(
                0, f"{capture.path} {capture.damage}: the results end at packet {packets}"
            )
        routing, *others = (trial.tally.routing() for trial in self._trials)
        return Report(
            capture=str(capture.path),
            packets=packets,
            dns_answers=counts["answers"],
            skipped={kind: counts[kind] for kind in ("not_ip", "icmp", "link", "damaged")},
            seconds=round(seconds, 3),
            packets_per_second=round(packets / seconds),
            routing=routing,
            against=others[0] if others else None,
            changed=self._changes.total if others else None,
            changes=self._changes.groups() if others else None,
            flows=self._rows and sorted(self._rows, key=lambda row: row.time),
            warnings=warnings + [text for trial in self._trials for text in trial.warnings()],
        )

    def _take(self, frame: Frame) -> None:
        if frame.time is not None:
            self._now = frame.time
        seen = self._whole_packet(frame)
        if seen is None:
            return
        followed = self._tracker.follow(seen, self._now)
        if followed is None:
            self._counts["icmp"] += 1
            return
        track, from_client = followed
        if not track.flows:
            track.flows = [trial.begin(track) for trial in self._trials]
        if from_client and seen.mac and track.flows[0].facts.mac is None:
            for flow in track.flows:
                flow.facts.mac = seen.mac.hex(":")
        if self._needs_protocols:
            track.identify(seen.packet, seen.payload, from_client)
        if seen.packet.source_port == _DNS_PORT:
            self._read_dns(track, seen)
        elif from_client and track.sniffing and track.server[1] != _DNS_PORT:
            self._sniff(track, seen)

    def _whole_packet(self, frame: Frame) -> Seen | None:
        if frame.link_type not in LINKS:
            self._counts["link"] += 1
            return None
        try:
            seen = unwrap(frame)
        except ValueError:
            self._counts["damaged"] += 1
            return None
        if seen is None:
            self._counts["not_ip"] += 1
            return None
        if seen.missing:
            self._counts["cut"] += 1
        piece = seen.packet
        if not piece.is_fragment:
            return seen
        self._counts["fragments"] += len(piece.payload) - 8 * (":" in piece.source)
        whole = self._fragments.add(piece)
        if whole is None:
            return None
        self._counts["fragments"] -= len(whole.data) - whole.header_size
        return Seen(whole, seen.mac, len(whole.data), len(whole.data) if seen.missing else 0)

    def _sniff(self, track: Track, seen: Seen) -> None:
        payload = seen.payload
        if not payload or track.protocol not in (IPPROTO_TCP, IPPROTO_UDP):
            return
        if track.reader is None:
            is_tcp = track.protocol == IPPROTO_TCP
            self._attach(track, StreamSniffer(track.start) if is_tcp else QuicSniffer())
        if isinstance(track.reader, StreamSniffer):
            name = track.reader.feed(sequence_of(seen.packet), payload)
        elif isinstance(track.reader, QuicSniffer):
            name = track.reader.feed(payload)
        else:
            return
        if name is not INCOMPLETE:
            track.sniffed = name
            self._detach(track)

    def _read_dns(self, track: Track, seen: Seen) -> None:
        replies = [payload] if (payload := seen.payload) else []
        if replies and track.protocol == IPPROTO_TCP:
            if not track.sniffing:
                return
            sequence, reader = sequence_of(seen.packet), track.reader
            if not isinstance(reader, DnsStream):
                reader = DnsStream(sequence if track.server_start is None else track.server_start)
                self._attach(track, reader)
            replies = reader.feed(sequence, payload)
            if reader.is_stuck:
                self._counts["dns"] += 1
                self._detach(track)
        for reply in replies:
            try:
                answer = answer_in(reply)
            except ValueError:
                self._counts["dns"] += 1
                continue
            if answer is not None:
                self._counts["answers"] += 1
                for trial in self._trials:
                    trial.judge.learn(answer)

    def _attach(self, track: Track, reader: StreamSniffer | QuicSniffer | DnsStream) -> None:
        track.reader, self._reading[track] = reader, None
        if len(self._reading) > MAX_READERS:
            oldest = next(iter(self._reading))
            self._counts["readers"] += not oldest.closed
            self._detach(oldest)

    def _detach(self, track: Track) -> None:
        track.reader, track.sniffing = None, False
        self._reading.pop(track, None)

    def _finish(self, track: Track) -> None:
        self._detach(track)
        (outcome, name), *others = (
            trial.finish(track, flow) for trial, flow in zip(self._trials, track.flows, strict=True)
        )
        flow = track.flows[0]
        against, other_name = others[0] if others else (None, None)
        row = FlowRow(
            track.started,
            flow.protocol or flow.transport,
            *flow.client,
            flow.host,
            flow.port,
            name or other_name,
            track.packets,
            track.sent,
            track.received,
            outcome,
            against,
        )
        self._changes.add(row)
        if self._rows is not None and len(self._rows) < MAX_LISTED_FLOWS:
            self._rows.append(row)
        elif self._rows is not None:
            self._counts["unlisted"] += 1
