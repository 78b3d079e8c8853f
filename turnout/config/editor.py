"""Carries out typed edits on the file's text.

Only the result has to be valid, so an edit can repair a file: remove a bad rule, or add the node
that a rule names.
"""

from pathlib import Path
from typing import assert_never

from turnout.config import dns_edits, edits, list_edits, node_edits, profile_edits, summary
from turnout.config.draft import Draft
from turnout.config.errors import ConfigError
from turnout.config.loader import config_from_tree
from turnout.config.model import Config
from turnout.config.revision import revision_of
from turnout.config.rule_edits import RuleList, drop_expired
from turnout.core.text import printable

MAX_SUMMARY_LINES = 40


class Editor:
    def __init__(self, text: str, path: Path) -> None:
        self._draft = Draft(text, path)
        self._open_rules: RuleList | None = None
        self.new_files = self._draft.new_files
        self.new_lists = self._draft.new_lists
        self.unused_files = self._draft.unused_files

    @property
    def text(self) -> str:
        return self._written().document.text

    def apply(self, edit: edits.Edit) -> None:
        match edit:
            case edits.AddRule():
                self._rules().add(edit)
            case edits.RemoveRule():
                self._rules().remove(edit.rule)
            case edits.MoveRule():
                self._rules().move(edit.rule, edit.to)
            case edits.ReplaceRules():
                self._rules().replace(edit.rules)
            case edits.ClearRules():
                self._rules().clear()
            case edits.DropExpired():
                count = summary.rule_count(drop_expired(self._written()))
                self._draft.report(f"Removed {count} whose time was up", summary.unlisted_route)
            case edits.SetMode():
                self._written().set([*self._draft.active_keys(), "mode"], edit.mode)
                self._draft.report(f"The mode is {edit.mode}", summary.mode_routes)
            case edits.SetEnabled():
                self._written().set([*self._draft.active_keys(), "enabled"], edit.enabled)
                state = "enabled" if edit.enabled else "disabled"
                self._draft.report(f"Split tunnelling is {state}", summary.unlisted_route)
            case edits.AddNode():
                node_edits.add(self._written(), edit)
            case edits.AddGroup():
                node_edits.add_group(self._written(), edit)
            case edits.AddSubscription():
                node_edits.add_subscription(self._written(), edit)
            case edits.RemoveNode():
                node_edits.remove(self._written(), edit.name)
            case edits.UseNode():
                node_edits.use(self._written(), edit.name)
            case edits.AddList():
                list_edits.add(self._written(), edit)
            case edits.RemoveList():
                list_edits.remove(self._written(), edit.name)
            case edits.UseProfile():
                profile_edits.use(self._written(), edit.name)
            case edits.SaveProfile():
                profile_edits.save(self._written(), edit)
            case edits.PutProfile():
                profile_edits.put(self._written(), edit)
            case edits.DeleteProfile():
                profile_edits.delete(self._written(), edit.name)
            case edits.SavePreset():
                profile_edits.save_preset(self._written(), edit)
            case edits.SetHistory():
                self._written().set(["history"], edit.enabled)
                state = "on" if edit.enabled else "off"
                self._draft.report(f"The usage history is {state}", summary.recording)
            case edits.OfferDns():
                dns_edits.offer(self._written(), edit)
            case edits.SetGateway():
                self._written().set(["gateway", "enabled"], edit.enabled)
                state = "on" if edit.enabled else "off"
                self._draft.report(f"The gateway is {state}", summary.coverage)
            case edits.SetLan():
                self._written().set(["gateway", "lan"], [*dict.fromkeys(edit.links)])
                self._draft.report("The LAN is set", summary.lan_coverage)
            case edits.SetKillSwitch():
                self._written().set(["kill_switch"], edit.mode)
                self._draft.report(f"The kill switch is {edit.mode}", summary.protection)
            case _:
                assert_never(edit)

    def finish(self) -> tuple[Config, list[str]]:
        draft = self._written()
        try:
            config = config_from_tree(
                draft.document.root, draft.path, revision_of(self.text), draft.unsaved
            )
        except ConfigError:
            draft.check_original()
            raise
        shown = draft.reports[:MAX_SUMMARY_LINES]
        lines = [printable(f"{what}: {effect(config)}") for what, effect in shown]
        if hidden := len(draft.reports) - len(shown):
            lines.append(f"... and {hidden} more")
        return config, lines

    def _rules(self) -> RuleList:
        if self._open_rules is None:
            self._open_rules = RuleList(self._draft)
        return self._open_rules

    def _written(self) -> Draft:
        """The draft, with every rule edit so far in its text."""
        rules, self._open_rules = self._open_rules, None
        if rules is not None:
            rules.write()
        return self._draft
