"""Selecting, saving, replacing and deleting profiles, and saving presets."""

import re

from turnout.config import edits, summary
from turnout.config.draft import Draft, profile_keys
from turnout.config.errors import ConfigError
from turnout.config.loader import no_such
from turnout.config.presets import parse_category
from turnout.config.profiles import DEFAULT_PROFILE, contents_of, read_profile, spelled
from turnout.config.reader import Reader
from turnout.config.tree import show_key

NAME_FORM = "up to 64 letters, digits, spaces, '.', '_' and '-'"
_NAME = re.compile(r"\w(?:[\w. -]{0,62}[\w.-])?")


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def use(draft: Draft, name: str) -> None:
    _require(draft, name)
    if name != draft.active_name():
        draft.set(["profile"], None if name == DEFAULT_PROFILE else name)
    draft.report(f"Using profile {name}", summary.unlisted_route)


def save(draft: Draft, edit: edits.SaveProfile) -> None:
    draft.active_keys()  # refuses a file that selects a missing profile
    reader = Reader(draft.path)
    contents = _contents(draft, draft.active_name(), reader)
    if reader.problems:
        raise ConfigError.listing(reader.problems)
    put(draft, edits.PutProfile(edit.name, contents, edit.replace))


def put(draft: Draft, edit: edits.PutProfile) -> None:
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


def delete(draft: Draft, name: str) -> None:
    _require(draft, name)
    if name == DEFAULT_PROFILE:
        raise draft.refusal("the default profile cannot be deleted; `turnout st clear` empties it")
    if name == draft.active_name():
        raise draft.refusal(f"profile {name} is in use: `turnout profile use` another one first")
    draft.document.delete(profile_keys(name))
    draft.report(f"Deleted profile {name}", summary.unlisted_route)


def save_preset(draft: Draft, edit: edits.SavePreset) -> None:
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
