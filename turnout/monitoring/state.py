"""Works out the one account of the present state that every front end shows."""

from collections.abc import Iterator, Sequence

from turnout.config.groups import routes_in_use, routes_named
from turnout.config.model import Config
from turnout.config.summary import rule_count
from turnout.control.messages import (
    Concern,
    LeftoverGuard,
    NodeStatus,
    Outcome,
    State,
    SystemProxyState,
)
from turnout.control.outline import outcomes_of
from turnout.core.rules import default_action
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL
from turnout.router.snapshot import Snapshot

MAX_NAMED = 3


def present_state(
    snapshot: Snapshot,
    nodes: Sequence[NodeStatus],
    leftover: LeftoverGuard | None,
    system_proxy: SystemProxyState,
) -> State:
    config = snapshot.config
    by_name = {node.name: node for node in nodes}
    concerns = [*_of_coverage(snapshot, leftover), *_of_servers(config, by_name)]
    if not config.gateway.enabled and config.kill_switch == "off":
        detail = (
            "The gateway is off, so every other program goes direct, unprotected. "
            "Turn the gateway on to cover them all."
        )
        headline = "Only programs set to use the proxy are covered"
        if system_proxy == "on":
            headline = "Only programs that follow the system proxy are covered"
            detail = "Most browsers do. Programs that ignore the setting go direct, unprotected."
        elif system_proxy == "broken":
            headline = "The system proxy may not point at Turnout"
            detail = "Browsers may go direct, unprotected. Turn the system proxy on again."
        concerns.append(Concern("proxy_only", "warning", headline, detail))
    first = concerns[0] if concerns else _all_well(config, by_name)
    default = default_action(config.active.mode) if config.active.enabled else TUNNEL
    rest = config.follow_choices(default)
    covered, covered_detail = _covered(snapshot, concerns, rest)
    return State(
        kind=first.kind,
        level=first.level,
        headline=first.headline,
        detail=first.detail,
        concerns=concerns,
        covered=covered,
        covered_detail=covered_detail,
        default_action=default,
        outcomes=_outcomes_now(snapshot, by_name),
    )


def _outcomes_now(snapshot: Snapshot, nodes: dict[str, NodeStatus]) -> dict[str, Outcome]:
    config = snapshot.config
    lasting = outcomes_of(config)

    def outcome(action: str) -> Outcome | None:
        if not config.gateway.enabled and config.kill_switch != "off":
            return Outcome("blocked", "Cut off" if action != DIRECT else "Mostly cut off")
        if snapshot.paused:
            return Outcome("direct", "Direct: paused")
        if not config.active.enabled and action != TUNNEL:
            return outcome(TUNNEL) or Outcome("vpn", "VPN: rules are off")
        if not config.gateway.enabled and (end := config.follow_choices(action)) != DIRECT:
            return Outcome("mixed", f"{'Blocked' if end == BLOCK else 'VPN'} by proxy only")
        if action in lasting or action in (DIRECT, BLOCK):
            return lasting.get(action)
        if (node := nodes.get(config.follow_choices(action))) is None:
            return Outcome("blocked", "Blocked: no server")
        return None if node.up else Outcome("blocked", "Blocked: server down")

    actions = (DIRECT, BLOCK, TUNNEL, *routes_named(config))
    return {action: found for action in actions if (found := outcome(action))}


def _of_coverage(snapshot: Snapshot, leftover: LeftoverGuard | None) -> Iterator[Concern]:
    config = snapshot.config
    if leftover == "closed":
        detail = (
            "An earlier Turnout left its kill switch closed, and it still blocks. "
            "`sudo turnout down` opens the network."
        )
        yield Concern("cut_off", "error", "The internet is cut off", detail)
    if not config.gateway.enabled and config.kill_switch != "off":
        left = "your local network"
        if config.kill_switch != "lockdown":
            left += " and addresses known to go direct"
        detail = (
            "The gateway is off and the kill switch is on, so programs that do not use the proxy "
            f"reach only {left}. Turn the gateway on, or the kill switch off."
        )
        yield Concern("cut_off", "error", "Most programs are cut off", detail)
    if snapshot.paused:
        detail = "This computer's traffic goes direct, unprotected, until the pause ends."
        if config.gateway.enabled and config.gateway.lan:
            detail += " Other devices still follow the rules."
        yield Concern("paused", "warning", "Paused", f"{detail} Resume to end it now.")


def _of_servers(config: Config, nodes: dict[str, NodeStatus]) -> Iterator[Concern]:
    if config.selected is None:
        detail = "Traffic meant for the VPN is refused until you add one."
        yield Concern("no_node", "warning", "There is no VPN server yet", detail)
        return
    end = config.follow_choices(TUNNEL)
    down = [name for name in routes_in_use(config) if name in nodes and not nodes[name].up]
    if down:
        names = ", ".join(nodes[name].title or name for name in down[:MAX_NAMED])
        names += f" and {len(down) - MAX_NAMED} more" if down[MAX_NAMED:] else ""
        headline = "The VPN server is down" if end in down else "A server that a rule uses is down"
        detail = (
            f"Nothing gets through {names}. Traffic meant for it is never sent direct instead. "
            "Wait for it to come back, or choose another server."
        )
        yield Concern("node_down", "error", headline, detail)
    if end in (DIRECT, BLOCK):
        is_open = end == DIRECT and config.kill_switch != "lockdown"
        detail = (
            f"The group {config.selected} is set to {end}, so traffic meant for the VPN "
            f"{'goes unprotected' if is_open else 'is blocked'}. Choose a server in that group."
        )
        yield Concern("no_vpn", "warning", "No VPN is in use", detail)


def _all_well(config: Config, nodes: dict[str, NodeStatus]) -> Concern:
    node = nodes[config.follow_choices(TUNNEL)]
    name = node.title or node.name
    if node.health != "up":
        detail = f"Traffic meant for the VPN goes to {name}, but nothing has come back from it yet."
        return Concern("unproven", "info", "The VPN server is not tried yet", detail)
    detail = f"Every program follows your rules, and data comes back through {name}."
    return Concern("protected", "ok", "Protected", detail)


def _covered(snapshot: Snapshot, concerns: Sequence[Concern], rest: str) -> tuple[str, str]:
    """What uses the VPN, in a word or two and in a line."""
    config, kinds = snapshot.config, {concern.kind for concern in concerns}
    rules = rule_count(len(config.active.rules))
    rules += f", profile {config.profile}" if config.profile else ""
    if snapshot.paused:
        has_guests = config.gateway.enabled and config.gateway.lan
        return "Only other devices" if has_guests else "Nothing", "Paused"
    for concern in concerns:
        if concern.kind in ("no_node", "node_down", "no_vpn"):
            ends = {config.follow_choices(TUNNEL), DIRECT, BLOCK}
            has_others = config.active.enabled and not ends.issuperset(routes_in_use(config))
            return "Only some rules" if has_others else "Nothing", concern.headline
    if kinds:
        return "Proxy users only", concerns[0].headline
    if rest in (DIRECT, BLOCK):
        return "Your picks", f"Set by {rules}"
    if not config.active.enabled:
        return "Everything", "Your rules are switched off"
    if config.active.rules:
        return "All but your exceptions", f"Set by {rules}"
    return "Everything", "Except your local network"
