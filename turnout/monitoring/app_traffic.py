"""Tracks where each application's open and recent flows went, and notices unexpected routes."""

import functools
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from turnout.apps.model import App
from turnout.control.messages import AppState, AppStatus, AppStatuses, NodeHealth
from turnout.core.private import is_private_address, is_private_name
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, kind_of
from turnout.monitoring.events import Notices
from turnout.monitoring.metrics import Sums
from turnout.router.flow import Flow
from turnout.router.snapshot import Snapshot

RECENT_SECONDS = 30.0
MAX_APPS = 512
MAX_FLOWS_EACH_WAY = 16_384
DNS_PORT = 53

NOTICE_QUIET_SECONDS = 3600.0  # for one application, route and cause
MAX_NOTICES_A_MINUTE = 5
MAX_DESTINATIONS = 4096

_HOW = {DIRECT: "direct", TUNNEL: "through the VPN"}
_DETAILS: dict[AppState, str] = {
    "vpn": "All of its internet traffic uses the VPN.",
    "direct": "Its traffic does not use the VPN.",
    "mixed": "Some of its traffic uses the VPN, and some goes direct.",
    "blocked": "",
    "waiting": "Its traffic goes to the VPN server, but nothing has come back yet.",
    "inactive": "It has made no connection lately.",
}
_PAUSED = "Turnout is paused, so whatever it sends goes direct."
_SERVER_DOWN = "Its VPN server is down, so nothing gets through."


def is_incidental(flow: Flow) -> bool:
    """DNS, and what stays on the LAN or this machine, says nothing of an application's route."""
    if flow.port == DNS_PORT:
        return True
    if flow.way != DIRECT:
        return False
    return is_private_address(flow.address) if flow.address else is_private_name(flow.host)


@dataclass(slots=True)
class _Seen:
    last: float
    ways: dict[str, dict[int, float]] = field(default_factory=dict)  # when each flow was last open
    routes: dict[str, str] = field(default_factory=dict)  # the group, if any, behind each way
    refusal: str = ""  # why its last refused flow was


class AppTraffic:
    def __init__(self) -> None:
        self._apps: dict[str, _Seen] = {}

    def __len__(self) -> int:
        return len(self._apps)

    def see(self, app: str, flow: Flow, now: float) -> None:
        seen = self._apps.get(app)
        if seen is None:
            if len(self._apps) >= MAX_APPS:
                del self._apps[min(self._apps, key=lambda other: self._apps[other].last)]
            seen = self._apps[app] = _Seen(now)
        seen.last = now
        flows = seen.ways.setdefault(flow.way, {})
        if flow.id in flows or (len(flows) < MAX_FLOWS_EACH_WAY and not is_incidental(flow)):
            flows[flow.id] = now
            seen.routes[flow.way] = flow.route
            if flow.way == BLOCK:
                seen.refusal = _why_refused(flow)

    def forget_routes(self) -> None:
        for seen in self._apps.values():
            seen.ways, seen.routes = {}, {}

    def forget_old(self, now: float) -> None:
        horizon = now - RECENT_SECONDS
        for seen in self._apps.values():
            for way, flows in list(seen.ways.items()):
                seen.ways[way] = {flow: last for flow, last in flows.items() if last > horizon}
                if not seen.ways[way]:
                    del seen.ways[way]
                    seen.routes.pop(way, None)

    def follow_edit(self, before: Mapping[str, str], after: Mapping[str, str]) -> None:
        """An application that was just moved would show as mixed. The key "" has the default."""
        for app, seen in self._apps.items():
            action = after.get(app, after[""])
            if action != before.get(app, before[""]):
                kind = kind_of(action)
                seen.ways = {way: each for way, each in seen.ways.items() if kind_of(way) == kind}

    def statuses(
        self,
        expected: Mapping[str, str],
        installed: Mapping[str, App],
        sums: Sums,
        now: float,
        health: Callable[[str], NodeHealth] = lambda _: "up",
        is_paused: bool = False,
    ) -> AppStatuses:
        self.forget_old(now)
        apps, health = [], functools.cache(health)
        for app in expected.keys() | self._apps.keys():
            seen, entry, total = self._apps.get(app), installed.get(app), sums.get(app)
            counts = {way: len(flows) for way, flows in seen.ways.items()} if seen else {}
            direct, refused = counts.pop(DIRECT, 0), counts.pop(BLOCK, 0)
            refusal = seen.refusal if seen else ""
            for way in [way for way in counts if health(way) == "down"]:
                lost = counts.pop(way)
                if seen and health(seen.routes.get(way, way)) == "down":  # else its group moved on
                    refused, refusal = refused + lost, _SERVER_DOWN
            state = _state(bool(counts), bool(direct), bool(refused))
            if state == "vpn" and not any(health(way) == "up" for way in counts):
                state = "waiting"
            detail = _DETAILS[state] or refusal
            if is_paused:  # the kernel then lets flows out unseen
                state, detail = "direct", _PAUSED
            apps.append(
                AppStatus(
                    id=app,
                    name=entry.name if entry else app,
                    state=state,
                    detail=detail,
                    has_icon=bool(entry and entry.icon),
                    expected=expected.get(app),
                    nodes=sorted(counts.keys() - {TUNNEL}),
                    tunnel_flows=sum(counts.values()),
                    direct_flows=direct,
                    refused_flows=refused,
                    sent=total.sent,
                    received=total.received,
                    last_seen=seen.last if seen else None,
                )
            )
        apps.sort(key=lambda status: (status.name.casefold(), status.id))
        return AppStatuses(
            apps=apps,
            on_vpn=[status.id for status in apps if status.tunnel_flows and not is_paused],
            direct=[status.id for status in apps if status.direct_flows or is_paused],
            works=not is_paused
            and any(health(node) == "up" for status in apps for node in status.nodes),
        )


def _why_refused(flow: Flow) -> str:
    if flow.route == DIRECT:
        return "Its connections cannot be made."
    if flow.route != BLOCK:
        return "Its connections through the VPN fail."
    if flow.overruled:
        return "It would go direct, and lockdown blocks that."
    return "A rule blocks its connections."


def _state(tunnel: bool, direct: bool, refused: bool) -> AppState:
    if tunnel:
        return "mixed" if direct else "vpn"
    if direct:
        return "direct"
    return "blocked" if refused else "inactive"


def _intent(snapshot: Snapshot) -> Hashable:
    """What the user has asked for. A download changes routes and leaves this as it was."""
    classifier = snapshot.classifier
    return snapshot.config.revision, len(classifier.rules), snapshot.paused, snapshot.pins


class Reroutes:
    """Posts a notice when an application's traffic takes a route that no edit explains."""

    def __init__(self, notices: Notices, snapshot: Snapshot) -> None:
        self._notices = notices
        self._intent, self._since = _intent(snapshot), 0.0
        self._last: dict[tuple[str, str, int, str], str] = {}
        self._posted: deque[float] = deque(maxlen=MAX_NOTICES_A_MINUTE)

    def follow(self, snapshot: Snapshot) -> None:
        if _intent(snapshot) != self._intent:
            self._intent, self._since = _intent(snapshot), time.time()
            self._last.clear()

    def check(self, app: str, expected: str | None, flow: Flow, snapshot: Snapshot) -> None:
        if (
            flow.way == BLOCK
            or flow.started < self._since
            or flow.verdict.reason in ("exec", "portal")
            or snapshot.paused
            or _intent(snapshot) != self._intent  # an edit is being applied
        ):
            return
        kind, target = kind_of(flow.way), flow.name or flow.host
        if expected is not None:
            if kind != kind_of(expected) and not is_incidental(flow):
                self._post(app, flow, f"although its rule says {expected}")
            return
        key = app, target, flow.port, flow.transport
        before = self._last.pop(key, kind)
        self._last[key] = kind
        if len(self._last) > MAX_DESTINATIONS:
            del self._last[next(iter(self._last))]
        if before != kind and not is_incidental(flow):
            self._post(app, flow, f"and went {_HOW[before]} before")

    def _post(self, app: str, flow: Flow, contrast: str) -> None:
        now, kind, rule = time.monotonic(), kind_of(flow.way), flow.verdict.text
        if len(self._posted) == MAX_NOTICES_A_MINUTE and now - self._posted[0] < 60:
            return
        if not self._notices.is_news((app, kind, rule), NOTICE_QUIET_SECONDS):
            return
        self._posted.append(now)
        cause = f"the rule '{rule}' decided" if rule else "no rule matched"
        self._notices.post(
            "app_rerouted",
            "warning" if kind == DIRECT else "info",
            f"{app} went {_HOW[kind]} to {flow.name or flow.host}, {contrast}: {cause}",
            app,
        )
