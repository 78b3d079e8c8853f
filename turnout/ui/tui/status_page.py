"""The page that says whether all is well, and which applications go where."""

import time
from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from turnout.control import routes
from turnout.control.messages import (
    AppStatus,
    AppStatuses,
    Concern,
    Outline,
    PauseRequest,
    State,
    Status,
)
from turnout.core.addresses import show_endpoint
from turnout.core.rules import default_action
from turnout.ui.cli import output
from turnout.ui.cli.protection import override_seconds
from turnout.ui.tui import text
from turnout.ui.tui.dialogs import Field, Form
from turnout.ui.tui.page import Page
from turnout.ui.tui.session import Session
from turnout.ui.tui.text import (
    ERROR,
    FAINT,
    GOOD,
    LEVELS,
    STATES,
    WARNING,
    fitted,
    lines,
    plain,
    state,
    warning,
)
from turnout.ui.tui.widgets import key

LABEL_WIDTH = 13
SHOWN_NOTICES = 3
SHOWN_APPS = 100  # in each column
_BARS = "▁▂▃▄▅▆▇█"
_KILL_SWITCH = {
    "off": ("off", WARNING, "if Turnout crashes, nothing is blocked"),
    "on": ("on", GOOD, "if Turnout crashes, VPN traffic is blocked"),
    "lockdown": ("lockdown", GOOD, "only private traffic ever goes direct"),
}


class StatusPage(Page[Outline | None]):
    LABEL = "Status"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("p", "pause", "pause", "Send this machine's traffic direct for a while"),
        key("r", "resume", "resume", "End a pause"),
        key("j", "slide(1)", ""),
        key("k", "slide(-1)", ""),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._text = Static()

    def compose(self) -> ComposeResult:
        yield VerticalScroll(self._text)

    def on_resize(self) -> None:
        self.draw()

    def fetch(self) -> Outline | None:
        return None if self.backend.is_live else self.backend.read(routes.OUTLINE, routes.Nothing())

    def draw(self) -> None:
        pulse, is_live = self.session.pulse, self.session.live is not None
        rows = [] if is_live else self._from_file()
        if pulse:
            width = max(40, self.size.width - 3)
            seen = _facts(pulse.status) + self._traffic(width) + self._alerts(pulse.status)
            seen += [Text(), *_apps(pulse.apps, width)]
            if not is_live:
                rows += [Text(), plain("When the daemon was last seen", "bold")]
                seen = [plain(row.plain, FAINT) for row in seen]
            rows += seen
        self._text.update(lines(rows))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        live = self.session.live
        if action in ("pause", "resume"):
            return live is not None and (action == "resume") == bool(live.status.paused_until)
        return True

    def action_slide(self, rows: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=rows, animate=False)

    async def action_pause(self) -> None:
        async def pause(duration: str) -> None:
            await self.write(
                routes.PAUSE, lambda: PauseRequest(override_seconds(duration.strip())), "Paused"
            )

        note = "Until then this machine's traffic goes direct, unprotected."
        await self.app.push_screen(Form("Pause", note, {"For how long?": Field("5m")}, pause))

    def action_resume(self) -> None:
        self.session.start(lambda: self.write(routes.RESUME, routes.Nothing), is_write=True)

    def _from_file(self) -> list[Text]:
        if (outline := self.data) is None:
            return [self.absence]
        return [
            _fact("File", plain(outline.config)),
            _node_fact(outline.selected, plain(outline.selected or "")),
            _rules_fact(outline, len(outline.rules)),
        ]

    def _traffic(self, width: int) -> list[Text]:
        samples = list(self.session.traffic)[-max(1, width - LABEL_WIDTH - 40) :]
        series = {
            "vpn": [(each.tunnel_received, each.tunnel_sent) for each in samples],
            "direct": [(each.direct_received, each.direct_sent) for each in samples],
        }
        peak = max((sum(pair) for pairs in series.values() for pair in pairs), default=0) or 1
        rows: list[Text] = []
        for name, pairs in series.items():
            down, up = (f"{output.size(int(rate))}/s" for rate in (pairs or [(0, 0)])[-1])
            bars = "".join(_BARS[round(sum(pair) / peak * (len(_BARS) - 1))] for pair in pairs)
            rates = fitted(state(name), 10) + plain(f"↓ {down:<11} ↑ {up:<11} ")
            rows.append(_fact("" if rows else "Traffic", rates + plain(bars, STATES[name][2])))
        return rows

    def _alerts(self, status: Status) -> list[Text]:
        rows = [warning(self.backend.shorten(each)) for each in status.warnings]
        for notice in reversed(list(self.session.notices)[-SHOWN_NOTICES:]):
            when = plain(f"{text.clock(notice.time)} ", FAINT)
            rows.append(when + plain(notice.message, LEVELS[notice.level]))
        return [Text(), *rows] if rows else []


def _fact(label: str, *values: Text) -> Text:
    return fitted(plain(label, "bold"), LABEL_WIDTH) + Text("  ").join(values)


def _switch(label: str, word: str, style: str, meaning: str) -> Text:
    return _fact(label, plain(word, style) + plain(f": {meaning}"))


def _node_fact(selected: str | None, *values: Text) -> Text:
    return _fact("Node", *(values if selected else [plain("none yet; add one on page 5", WARNING)]))


def _rules_fact(source: Status | Outline, count: int) -> Text:
    profile = plain(f"{count:,} in profile {source.profile or 'default'}; ")
    if not source.enabled:
        return _fact("Rules", profile + plain("disabled", WARNING))
    if isinstance(source, Status):
        rest = text.outcome(source.state.default_action, source.state.outcomes)
    else:
        rest = text.outcome(default_action(source.mode), source.outcomes)
    return _fact("Rules", profile + plain("all else goes ") + rest)


def _facts(status: Status) -> list[Text]:
    node = next((each for each in status.nodes if each.selected), None)
    health = [text.node_health(node), plain(node.problem or "", ERROR)] if node else []
    ports = (f"{each.kind} {show_endpoint(each.address, each.port)}" for each in status.listeners)
    flows = status.flows
    concerns: list[Concern | State] = [*status.state.concerns] or [status.state]
    rows = [
        *(
            _switch("" if at else "State", each.headline, LEVELS[each.level], each.detail)
            for at, each in enumerate(concerns)
        ),
        _node_fact(status.selected, plain(status.selected or ""), *health),
        _rules_fact(status, status.rules),
        _fact("Gateway", plain("on" if status.gateway else "off")),
        _switch("Kill switch", *_KILL_SWITCH[status.kill_switch]),
        _fact("Listening", plain(", ".join(ports) or "nowhere")),
        _fact(
            "Flows",
            plain(f"{flows.open:,} open, {flows.total:,} in all, {flows.refused:,} refused"),
            *([plain("(open: relayed only)", FAINT)] if status.gateway else []),
        ),
    ]
    if status.paused_until:
        left = output.span(status.paused_until - time.time())
        rows.insert(len(concerns), _fact("Paused", plain(f"{left} left", ERROR)))
    return rows


def _apps(statuses: AppStatuses, width: int) -> list[Text]:
    half = min(width // 2, 44)
    columns = [
        _column(title, [app for app in statuses.apps if app.id in ids], half - 2)
        for title, ids in (("via VPN", {*statuses.on_vpn}), ("direct", {*statuses.direct}))
    ]
    rows = [
        Text().join(fitted(each[at] if at < len(each) else Text(), half) for each in columns)
        for at in range(max(map(len, columns)))
    ]
    for name in ("blocked", "inactive"):
        if names := [app.name for app in statuses.apps if app.state == name]:
            listing = state(name) + plain(f" ({len(names):,}): {', '.join(names[:SHOWN_APPS])}")
            rows.append(fitted(listing, width))
    return rows + [plain(note, FAINT) for note in statuses.notes]


def _column(title: str, apps: Sequence[AppStatus], width: int) -> list[Text]:
    rows = [plain(f"Apps {title} ({len(apps):,})", "bold")]
    for app in apps[:SHOWN_APPS]:
        name = state(
            app.state, app.name if app.state in ("vpn", "direct") else f"{app.name} ({app.state})"
        )
        total = plain(output.size(app.sent + app.received), FAINT)
        rows.append(fitted(name, width - 10) + fitted(total, 9, right=True))
    if len(apps) > SHOWN_APPS:
        rows.append(plain(f"and {len(apps) - SHOWN_APPS:,} more", FAINT))
    return rows if apps else [*rows, plain("none right now", FAINT)]
