"""Turns findings into a profile, and into the edits that add it without losing anything."""

from collections import deque
from dataclasses import dataclass

from turnout.config import edits
from turnout.convert.importing.findings import Existing, Findings, numbered
from turnout.convert.importing.logic import Step, Term, rule_text, steps_before, terms_of
from turnout.convert.importing.outbounds import choices_from
from turnout.core.errors import BadInput
from turnout.core.rules import Private, TransportIs
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL

MAX_RULES = 100_000


@dataclass(frozen=True, slots=True)
class Plan:
    profile: str
    placement: str  # why that profile
    contents: edits.ProfileContents
    selected: str | None
    lists: list[edits.AddList]
    geodata: dict[str, str]
    blocks_everything: bool
    edits: list[edits.Edit]


def make_plan(found: Findings, wanted_profile: str | None, new_profile: str) -> Plan:
    existing = found.existing
    if found.has_rules:
        contents = _contents(found)
        profile, placement = _place(existing, contents, wanted_profile, new_profile)
    else:
        profile, placement = existing.active, "which keeps its rules"
        contents = existing.profiles.get(profile, edits.ProfileContents())
    _note_exposure(found)
    rules = contents.rules if found.has_rules else []
    words = {word for rule in rules for word in rule.split()} | found.dns_names.keys()
    lists = [edit for name, edit in found.lists.items() if f"list:{name}" in words]
    kinds = {word.partition(":")[0] for word in words if ":" in word}
    geodata = {kind: url for kind, url in found.geodata.items() if kind in kinds}
    changes: list[edits.Edit] = [*found.nodes.values()]
    for added in (found.subscriptions, found.groups):
        changes += [edit for name, edit in added.items() if name not in existing.routes]
    changes += [edit for edit in lists if edit.name not in existing.lists]
    if geodata:
        changes.append(edits.OfferGeodata(**geodata))
    direct, tunnel = found.dns.get("direct", []), found.dns.get("tunnel", [])
    dns = edits.OfferDns(direct, tunnel, found.dns_names, found.dns_hosts, found.dns_ipv6)
    if dns != edits.OfferDns():
        changes.append(dns)
    if found.kill_switch and not existing.is_locked_down:
        changes.append(edits.SetKillSwitch("on"))
    if (selected := _selected(found)) is not None:
        changes.append(edits.UseNode(selected))
        if existing.selected not in (None, selected):
            found.note("selected", f"changes from {existing.selected} to {selected}")
    if found.has_rules:
        changes += [edits.PutProfile(profile, contents, replace=True), edits.UseProfile(profile)]
    is_dead = _blocks_everything(found)
    return Plan(profile, placement, contents, selected, lists, geodata, is_dead, changes)


def _selected(found: Findings) -> str | None:
    """What `tunnel` is to mean: the default's way out, or else the first that a rule takes."""
    if found.default not in (DIRECT, BLOCK, TUNNEL):
        return found.default
    actions = (rule.action for rule in found.rules if rule.action in found.groups)
    ways = (each for each in actions if choices_from(found, each)[-1] not in (DIRECT, BLOCK))
    return next(ways, None) if found.existing.selected is None else None


def _blocks_everything(found: Findings) -> bool:
    """Also if the default has lost its way out, whatever little the rules let by."""
    actions = {found.default, *(rule.action for rule in found.rules)}
    return found.is_default_lost or all(choices_from(found, a)[-1] == BLOCK for a in actions)


def _contents(found: Findings) -> edits.ProfileContents:
    *steps, (_, default) = _steps(found)
    found.default = default  # a rule may take everything
    if default == BLOCK:
        steps += [(Term(frozenset({TransportIs(each)})), BLOCK) for each in ("tcp", "udp")]
        found.note("default", "the last two rules block the TCP and UDP that nothing else matches")
    elif default != DIRECT and not found.private_direct:
        steps.append((Term(frozenset({Private()})), TUNNEL))
        found.note(
            "default",
            "as in the original, private destinations that no rule matches take the tunnel; "
            "`turnout st remove private` sends them direct",
        )
    first = dict(reversed(steps))
    rules = [rule_text(term, first[term]) for term in dict.fromkeys(term for term, _ in steps)]
    return edits.ProfileContents(
        mode="inclusive" if default == DIRECT else "exclusive", rules=rules
    )


def _steps(found: Findings) -> deque[Step]:
    """Built from the end, since a step may need those after it. The last takes everything."""
    steps: deque[Step] = deque([(Term(), found.default)])
    known = len(found.unsupported)
    for place, condition, action in reversed(found.rules):
        with found.part(place):
            for term in reversed(terms_of(condition)):
                added = steps_before(term, action, steps)
                for each, _ in added:
                    if each.parts:
                        rule_text(each, action)
                if added and not added[-1][0].parts:
                    steps.clear()
                steps.extendleft(reversed(added))
        if len(steps) > MAX_RULES:
            raise BadInput(f"the file would take more than {MAX_RULES:,} rules")
    found.unsupported[known:] = reversed(found.unsupported[known:])
    return steps


def _note_exposure(found: Findings) -> None:
    """Names each rule for a node that loses a part, if what follows it can go direct."""
    skipped = {_rule_at(place) for place, _ in found.unsupported}
    exposed, is_direct_ahead = {}, choices_from(found, found.default)[-1] == DIRECT
    for place, _, action in reversed(found.rules):
        end = choices_from(found, action)[-1]
        if is_direct_ahead and end not in (DIRECT, BLOCK):
            exposed[_rule_at(place)] = action
        is_direct_ahead |= end == DIRECT
    for place, action in reversed(exposed.items()):
        if place in skipped:
            found.note(place, f"what is skipped of it may go direct rather than to {action}")


def _rule_at(place: str) -> str:
    """`rules[3]` for `rules[3].domain`."""
    return "".join(place.partition("]")[:2])


def _place(
    existing: Existing, contents: edits.ProfileContents, wanted: str | None, new: str
) -> tuple[str, str]:
    profiles, active = existing.profiles, existing.active

    def is_free(name: str) -> bool:
        return name not in profiles or not (profiles[name].rules or profiles[name].engines)

    for name in [wanted] if wanted is not None else [active, *profiles]:
        if profiles.get(name) == contents and (contents.rules or name in (active, wanted)):
            return name, "which holds these rules already"
    if wanted is not None:
        if not is_free(wanted):
            raise BadInput(f"profile {wanted} has other rules: give --profile a new name")
        return wanted, "which becomes the active one"
    if is_free(active):
        return active, "the active one, which has no rules"
    name = next(name for name in numbered(new) if name not in profiles)
    return name, f"a new one that becomes active; profile {active} keeps its rules"
