"""Carries out typed edits on the file's text.

Edits of profiles, presets, lists and DNS servers are here; `rule_edits` and `node_edits` have the
rest. Only the result has to be valid, so an edit can repair a file: remove a bad rule, or add the
node that a rule names.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import assert_never

from turnout.config import device_edits, edits, group_edits, network_edits, node_edits, summary
from turnout.config.document import Data
from turnout.config.draft import Draft, profile_keys
from turnout.config.errors import ConfigError
from turnout.config.lists import BAD_NAME, NAME_TAKEN
from turnout.config.loader import config_from_tree, no_such
from turnout.config.model import Config
from turnout.config.profiles import (
    DEFAULT_PROFILE,
    contents_of,
    parse_category,
    read_profile,
    spelled,
)
from turnout.config.reader import Reader
from turnout.config.revision import revision_of
from turnout.config.rule_edits import RuleList, drop_expired, refuse_if_used
from turnout.config.settings import hosts_key, names_key
from turnout.config.tree import show_key
from turnout.core.conditions import LIST_NAME
from turnout.core.text import printable

NAME_FORM = "up to 64 letters, digits, spaces, '.', '_' and '-'"
_NAME = re.compile(r"\w(?:[\w. -]{0,62}[\w.-])?")

_COPY_NAME = re.compile(r"turnout-list-[0-9a-f]{16}\.list")

MAX_SUMMARY_LINES = 40


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def _use_profile(draft: Draft, name: str) -> None:
    _require(draft, name)
    if name != draft.active_name():
        draft.set(["profile"], None if name == DEFAULT_PROFILE else name)
    draft.report(f"Using profile {name}", summary.unlisted_route)


def _save_profile(draft: Draft, edit: edits.SaveProfile) -> None:
    draft.active_keys()  # refuses a file that selects a missing profile
    reader = Reader(draft.path)
    contents = _contents(draft, draft.active_name(), reader)
    if reader.problems:
        raise ConfigError.listing(reader.problems)
    _put_profile(draft, edits.PutProfile(edit.name, contents, edit.replace))


def _put_profile(draft: Draft, edit: edits.PutProfile) -> None:
    name, keys = edit.name, profile_keys(edit.name)
    what = "Saved profile"
    if name not in draft.profile_names():
        _check_name(draft, "profile", name)
    elif _contents(draft, name, reader := Reader(draft.path)) == edit.contents and (
        not reader.problems
    ):
        draft.report(f"Profile {name} is already the same", lambda c: summary.standing(c, name))
        return
    elif old := draft.document.get(keys):
        if not edit.replace:
            cause = f"there is already a profile named {name}: pick another name, or replace it"
            raise draft.refusal(cause, old.key_line)
        draft.document.delete(keys)
        what = "Replaced profile"
    draft.set(keys, spelled(edit.contents))
    count = summary.rule_count(len(edit.contents.rules))
    draft.report(f"{what} {name} with {count}", lambda config: summary.standing(config, name))


def _delete_profile(draft: Draft, name: str) -> None:
    _require(draft, name)
    if name == DEFAULT_PROFILE:
        raise draft.refusal("the default profile cannot be deleted; `turnout st clear` empties it")
    if name == draft.active_name():
        raise draft.refusal(f"profile {name} is in use: `turnout profile use` another one first")
    draft.document.delete(profile_keys(name))
    draft.report(f"Deleted profile {name}", summary.unlisted_route)


def _save_preset(draft: Draft, edit: edits.SavePreset) -> None:
    _check_name(draft, "preset", edit.name)
    try:
        categories = list(dict.fromkeys(map(parse_category, edit.categories)))
    except ValueError as error:
        raise draft.refusal(f"each category {error}") from None
    if old := draft.document.get(["presets", edit.name]):
        if not edit.replace:
            cause = f"there is already a preset named {edit.name}: pick another name, or replace it"
            raise draft.refusal(cause, old.key_line)
        draft.document.delete(["presets", edit.name])
    draft.set(["presets", edit.name], [*categories])
    effect = f"a profile built from it sends {', '.join(categories)} apps through the tunnel"
    draft.report(f"Saved preset {edit.name}", lambda _: effect)


def _contents(draft: Draft, name: str, reader: Reader) -> edits.ProfileContents:
    keys = profile_keys(name)
    return contents_of(
        read_profile(reader, draft.document.get(keys), ".".join(keys), draft.scope())
    )


def _require(draft: Draft, name: str) -> None:
    if name not in (names := draft.profile_names()):
        raise draft.refusal(no_such("profile", name, names))


def _check_name(draft: Draft, kind: str, name: str) -> None:
    if name.lower() == DEFAULT_PROFILE:
        raise draft.refusal(f"'{name}' is reserved for the default profile: pick another name")
    if not is_name(name):
        raise draft.refusal(f"{show_key(name)} cannot name a {kind}: use {NAME_FORM}")


def _add_list(draft: Draft, edit: edits.AddList) -> None:
    name = edit.name
    if not LIST_NAME.fullmatch(name):
        raise draft.refusal(f"{show_key(name)} {BAD_NAME}")
    if isinstance(edit, edits.AddListFile):
        key, written = "path", edit.path
    elif edit.contents is not None and edit.url is None:
        key, written = "path", f"turnout-list-{hashlib.sha256(edit.contents).hexdigest()[:16]}.list"
        draft.new_lists[draft.path.absolute().parent / written] = edit.contents
    elif edit.contents is None and edit.url is not None and "://" in edit.url:
        key, written = "url", edit.url.strip()
    else:
        raise draft.refusal(f"list {name} needs either a URL or its contents")
    options = {"format": edit.format, "every": edit.every, "via": edit.via}
    if edit.replace and key == "url":
        options |= {k: options[k] or draft.text_at(["lists", name, k]) for k in ("every", "via")}
    given: dict[str, Data] = {k: value for k, value in options.items() if value is not None}
    if name not in (lists := draft.entries(["lists"])):
        draft.set(["lists", name], {key: written, **given} if given else written)
        draft.report(f"Added list {name}", _use_of(name))
    elif _written(draft, name) == written and all(
        draft.text_at(["lists", name, option]) == value for option, value in options.items()
    ):
        draft.report(f"List {name} is already there", _use_of(name))
    elif edit.replace:
        before = _written(draft, name)
        if given or isinstance(lists[name].data, dict):
            draft.document.delete(["lists", name])
        draft.set(["lists", name], {key: written, **given} if given else written)
        _drop_copy(draft, before)
        draft.report(f"Replaced list {name}", _use_of(name))
    else:
        cause = f"there is already a list named {name}: {NAME_TAKEN}"
        raise draft.refusal(cause, lists[name].key_line)


def _remove_list(draft: Draft, name: str) -> None:
    if name not in (lists := draft.entries(["lists"])):
        raise draft.refusal(no_such("list", name, lists))
    refuse_if_used(draft, f"list {name}", lambda rule: f"list:{name}" in rule.sets, "remove")
    if (servers := draft.entries(["dns", "names"]).get(f"list:{name}")) is not None:
        raise draft.refusal(
            f"dns.names uses list {name}: take it out there first", servers.key_line
        )
    written = _written(draft, name)
    draft.document.delete(["lists", name])
    _drop_copy(draft, written)
    draft.report(f"Removed list {name}", lambda _config: "no rule used it")


def _drop_copy(draft: Draft, written: str) -> None:
    """Deletes a file that Turnout made for a list, once no list names it."""
    others = (_written(draft, other) for other in draft.entries(["lists"]))
    if _COPY_NAME.fullmatch(written) and not any(other.endswith(written) for other in others):
        draft.unused_files.append(draft.path.absolute().parent / written)


def _written(draft: Draft, name: str) -> str:
    places = (["lists", name], ["lists", name, "path"], ["lists", name, "url"])
    return next(filter(None, map(draft.text_at, places)), "")


def _use_of(name: str) -> Callable[[Config], str]:
    def effect(config: Config) -> str:
        for number, rule in enumerate(config.active.rules, 1):
            if f"list:{name}" in rule.sets:
                return f"rule {number} uses it ({rule.text})"
        return f"no rule uses it yet; try `turnout st add list:{name} --via ACTION`"

    return effect


def _offer_dns(draft: Draft, edit: edits.OfferDns) -> None:
    settings: list[tuple[list[str], Data]] = [
        (["dns", "direct"], [*edit.direct]),
        (["dns", "tunnel"], [*edit.tunnel]),
    ]
    for table, offered, spell in (
        ("names", edit.names, names_key),
        ("hosts", edit.hosts, hosts_key),
    ):
        written = {_spelled(key, spell): key for key in draft.entries(["dns", table])}
        for key, values in offered.items():
            settings.append(
                (["dns", table, written.setdefault(_spelled(key, spell), key)], [*values])
            )
    if edit.ipv6 is not None:
        settings.append((["dns", "ipv6"], edit.ipv6))
    added: dict[tuple[str, ...], dict[str, Data]] = {}
    for keys, value in settings:
        if value == []:
            continue
        old = draft.document.get(keys)
        if old is None or old.null:
            if old is None and len(keys) > 2:
                added.setdefault(tuple(keys[:-1]), {}).setdefault(keys[-1], value)
            else:
                draft.set(keys, value)
            draft.report(f"Set {'.'.join(keys)}", lambda _: "it applies to every profile")
        else:
            draft.report(f"Kept {'.'.join(keys)}", lambda _: "the file sets it already")
    for section, entries in added.items():
        draft.document.add_keys([*section], entries)


def _spelled(key: str, spell: Callable[[str], str]) -> str:
    try:
        return spell(key)
    except ValueError:
        return key  # the loader says what is wrong with it


def _offer_geodata(draft: Draft, edit: edits.OfferGeodata) -> None:
    for kind, url in {"geosite": edit.geosite, "geoip": edit.geoip, "asn": edit.asn}.items():
        if url is None:
            continue
        if "://" not in url:
            raise draft.refusal(f"{kind} needs a URL")
        old = draft.document.get([kind])
        if old is None or old.null:
            draft.set([kind], url.strip())
        elif isinstance(old.data, dict) and not old.data.keys() & {"path", "url"}:
            draft.set([kind, "url"], url.strip())
        else:
            draft.report(f"Kept {kind}", lambda _: "the file sets it already")
            continue
        draft.report(f"Set {kind}", lambda _: "it applies to every profile")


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
            case edits.EditRule():
                self._rules().change(edit)
            case edits.SwitchRule():
                self._rules().switch(edit.rule, edit.enabled)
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
            case edits.EditGroup():
                group_edits.change(self._written(), edit)
            case edits.ChooseMember():
                group_edits.choose(self._written(), edit)
            case edits.AddSubscription():
                node_edits.add_subscription(self._written(), edit)
            case edits.RemoveNode():
                node_edits.remove(self._written(), edit.name)
            case edits.UseNode():
                node_edits.use(self._written(), edit.name)
            case edits.AddList():
                _add_list(self._written(), edit)
            case edits.RemoveList():
                _remove_list(self._written(), edit.name)
            case edits.UseProfile():
                _use_profile(self._written(), edit.name)
            case edits.SaveProfile():
                _save_profile(self._written(), edit)
            case edits.PutProfile():
                _put_profile(self._written(), edit)
            case edits.DeleteProfile():
                _delete_profile(self._written(), edit.name)
            case edits.SavePreset():
                _save_preset(self._written(), edit)
            case edits.SetDevice():
                device_edits.put(self._written(), edit)
            case edits.RouteDevice():
                device_edits.route(self._written(), edit)
            case edits.BlockDevice():
                device_edits.block(self._written(), edit)
            case edits.ScheduleDevice():
                device_edits.schedule(self._written(), edit)
            case edits.RemoveDevice():
                device_edits.remove(self._written(), edit.name)
            case edits.SetNetwork():
                network_edits.put(self._written(), edit)
            case edits.RemoveNetwork():
                network_edits.remove(self._written(), edit.name)
            case edits.SetHistory():
                self._written().set(["history"], edit.enabled)
                state = "on" if edit.enabled else "off"
                self._draft.report(f"The usage history is {state}", summary.recording)
            case edits.OfferDns():
                _offer_dns(self._written(), edit)
            case edits.OfferGeodata():
                _offer_geodata(self._written(), edit)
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
                draft.document.root,
                draft.path,
                revision_of(self.text),
                draft.unsaved,
                draft.unsaved_links,
            )
        except ConfigError:
            draft.check_original()
            raise
        for check in draft.checks:
            check(config)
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
