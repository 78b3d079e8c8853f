"""Adding and removing lists."""

import hashlib
import re
from collections.abc import Callable

from turnout.config import edits
from turnout.config.draft import Draft
from turnout.config.lists import BAD_NAME
from turnout.config.loader import no_such
from turnout.config.model import Config
from turnout.config.rule_edits import refuse_if_used
from turnout.config.spelling import Data
from turnout.config.tree import show_key
from turnout.core.conditions import LIST_NAME

_COPY_NAME = re.compile(r"turnout-list-[0-9a-f]{16}\.list")


def add(draft: Draft, edit: edits.AddList) -> None:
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
    if name not in (lists := draft.entries(["lists"])):
        given: dict[str, Data] = {k: value for k, value in options.items() if value is not None}
        draft.set(["lists", name], {key: written, **given} if given else written)
        draft.report(f"Added list {name}", _use_of(name))
    elif _written(draft, name) == written and all(
        draft.text_at(["lists", name, option]) == value for option, value in options.items()
    ):
        draft.report(f"List {name} is already there", _use_of(name))
    else:
        cause = f"there is already a list named {name}: remove it first, or pick another name"
        raise draft.refusal(cause, lists[name].key_line)


def remove(draft: Draft, name: str) -> None:
    if name not in (lists := draft.entries(["lists"])):
        raise draft.refusal(no_such("list", name, lists))
    refuse_if_used(draft, f"list {name}", lambda rule: f"list:{name}" in rule.sets, "remove")
    written = _written(draft, name)
    draft.document.delete(["lists", name])
    others = (_written(draft, other) for other in draft.entries(["lists"]))
    if _COPY_NAME.fullmatch(written) and not any(other.endswith(written) for other in others):
        draft.unused_files.append(draft.path.absolute().parent / written)
    draft.report(f"Removed list {name}", lambda _config: "no rule used it")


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
