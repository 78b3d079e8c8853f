"""Which application a process counts as, and what that application's own rule says."""

import ntpath
from functools import cached_property

from turnout.apps.owners import Owner, Owners
from turnout.core.rules import Not, OwnerIs, Private, Rule, parts_of
from turnout.core.verdict import BLOCK, kind_of
from turnout.router.flow import Flow
from turnout.router.snapshot import Snapshot


class Roster:
    """For one snapshot."""

    def __init__(self, snapshot: Snapshot, owners: Owners) -> None:
        self._classifier, self._owners = snapshot.classifier, owners
        self._actions: dict[str, str] = {}
        for rule in self._classifier.rules if snapshot.rule_keys else ():
            if key := _whole_program(rule):
                self._actions.setdefault(key, rule.action_in(self._classifier.mode))
        self._kinds = set(map(kind_of, self._actions.values()))

    def may_overrule(self, flow: Flow) -> bool:
        """Whether the rule that decided the flow could have come before its application's own."""
        if not self._kinds or flow.verdict.rule is None or flow.way == BLOCK:
            return False
        return self._kinds != {kind_of(flow.way)}

    @cached_property
    def expected(self) -> dict[str, str]:
        """The action of each application that has a rule of its own."""
        actions: dict[str, str] = {}
        for key, action in self._actions.items():
            actions.setdefault(self._id_of_key(key), action)
        return actions

    def id_of(self, owner: Owner) -> str:
        """A helper that an application's rule covers counts as that application."""
        own = owner.app_id or owner.name
        if not owner.keys:
            return own
        ruled = [self._id_of_key(key) for key in owner.keys if key in self._actions]
        return own if not ruled or own in ruled else min(ruled)

    def _id_of_key(self, key: str) -> str:
        value = key.partition(":")[2]
        return self._owners.app_named_by(key) or ntpath.basename(value) or value


def _whole_program(rule: Rule) -> str | None:
    match [part for part in parts_of(rule.condition) if part != Not(Private())]:
        case [OwnerIs(key)] if not key.startswith("user:"):
            return key
    return None
