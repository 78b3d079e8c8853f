"""Turns findings into a profile, and into the edits that add it without losing anything."""

from collections import deque
from dataclasses import dataclass

from turnout.config import edits
from turnout.convert.importing.findings import Existing, Findings, numbered
from turnout.convert.importing.logic import Step, Term, rule_text, steps_before, terms_of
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
    edits: list[edits.Edit]


def make_plan(found: Findings, wanted_profile: str | None, new_profile: str) -> Plan:
    existing = found.existing
    contents, selected = _contents(found)
    _note_exposure(found)
    profile, placement = _place(existing, contents, wanted_profile, new_profile)
    words = {word for rule in contents.rules for word in rule.split()}
    lists = [edit for name, edit in found.lists.items() if f"list:{name}" in words]
    changes: list[edits.Edit] = [*found.nodes.values(), *found.subscriptions.values()]
    changes += [*found.groups.values(), *lists]
    if found.dns or found.dns_names:
        direct, tunnel = found.dns.get("direct", []), found.dns.get("tunnel", [])
        changes.append(edits.OfferDns(direct, tunnel, found.dns_names))
    if selected is not None:
        changes.append(edits.UseNode(selected))
        if existing.selected not in (None, selected):
            found.note("selected", f"changes from {existing.selected} to {selected}")
    changes += [edits.PutProfile(profile, contents, replace=True), edits.UseProfile(profile)]
    return Plan(profile, placement, contents, selected, lists, changes)


def _contents(found: Findings) -> tuple[edits.ProfileContents, str | None]:
    *steps, (_, default) = _steps(found)
    selected = found.selected
    if default not in (DIRECT, BLOCK, TUNNEL):
        if selected not in (None, default):  # `tunnel` is about to mean the default's node
            steps = [(term, selected if to == TUNNEL else to) for term, to in steps]
        selected = default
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
    is_direct = default == DIRECT
    contents = edits.ProfileContents(mode="inclusive" if is_direct else "exclusive", rules=rules)
    return contents, selected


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
    exposed, is_direct_ahead = {}, found.default == DIRECT
    for place, _, action in reversed(found.rules):
        if is_direct_ahead and action not in (DIRECT, BLOCK):
            exposed[_rule_at(place)] = action
        is_direct_ahead |= action == DIRECT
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
