"""Says where traffic goes, in the words that follow an edit."""

from collections.abc import Sequence

from turnout.config.model import Config
from turnout.config.profiles import DEFAULT_PROFILE
from turnout.core.placement import reservation
from turnout.core.rules import Rule, default_action
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL

_CUT_OFF = (
    "the kill switch, with no gateway, cuts programs that ignore the proxy ports off from most of "
    "the internet, until `turnout gateway on` or `turnout kill-switch off`"
)


def route(config: Config, action: str) -> str:
    if action == DIRECT:
        return "goes direct"
    if action == BLOCK:
        return "is blocked"
    if (end := config.follow_choices(action)) in (DIRECT, BLOCK):
        return (
            f"{route(config, end)}, as chosen in {config.selected if action == TUNNEL else action}"
        )
    if action != TUNNEL:
        return f"goes through {action}"
    if config.selected is None:
        return "takes the tunnel (refused until a node is added)"
    return f"goes through the tunnel ({config.selected})"


def rule_route(config: Config, rule: Rule) -> str:
    sentence = f"{rule.condition_text} {route(config, rule.action_in(config.active.mode))}"
    return sentence if config.active.enabled else f"{sentence} once split tunnelling is enabled"


def rule_effect(config: Config, rule: Rule, rules: Sequence[Rule] | None = None) -> str:
    """Its route, and the rules that come first: of `rules`, or else of the active profile."""
    profile, sentence = config.active, rule_route(config, rule)
    rules = profile.rules if rules is None else rules
    if not profile.enabled or rule not in rules:
        return sentence
    return sentence + reservation(rules, rules.index(rule), profile.mode)


def unlisted_route(config: Config) -> str:
    if not config.active.enabled:
        return f"rules are ignored, and all but private traffic {route(config, TUNNEL)}"
    action = default_action(config.active.mode)
    return f"traffic that no rule matches {route(config, action)}"


def mode_routes(config: Config) -> str:
    if not config.active.enabled:
        return f"while split tunnelling is disabled, {unlisted_route(config)}"
    action = DIRECT if config.active.mode == "exclusive" else TUNNEL
    return f"what a rule lists with no action {route(config, action)}; {unlisted_route(config)}"


def tunnel_route(config: Config) -> str:
    if config.selected is None:
        return "tunnel traffic is refused until a node is added"
    return f"tunnel traffic {route(config, config.selected)}"


def rule_count(count: int) -> str:
    return f"{count} rule{'s' * (count != 1)}"


def standing(config: Config, profile: str) -> str:
    active = config.profile or DEFAULT_PROFILE
    if profile == active:
        return f"it is in use, and {unlisted_route(config)}"
    return f"traffic still follows profile {active}"


def recording(config: Config) -> str:
    if config.history:
        return "connections are counted by app and by name, on this machine only"
    return "nothing more is counted; `turnout history wipe` deletes what was"


def coverage(config: Config) -> str:
    if config.gateway.enabled:
        return "every program on this machine follows the rules"
    if config.kill_switch == "off":
        return "only programs set to use the proxy ports follow the rules"
    return _CUT_OFF


def lan_coverage(config: Config) -> str:
    if not config.gateway.lan:
        return "no link's hosts are served"
    hosts = f"hosts on {', '.join(config.gateway.lan)} that have this machine as their gateway"
    return f"{hosts} follow the rules" + ("" if config.gateway.enabled else " once it is on")


def protection(config: Config) -> str:
    effect = {
        "off": "if Turnout stops or crashes, all traffic goes direct",
        "on": "if Turnout crashes, only known direct traffic passes",
        "lockdown": "nothing but private traffic goes direct, even when Turnout is stopped",
    }[config.kill_switch]
    is_cut_off = config.kill_switch != "off" and not config.gateway.enabled
    return f"{effect}; {_CUT_OFF}" if is_cut_off else effect
