"""Exporting and importing a profile, as the command line and the API both do it."""

import re
from pathlib import Path
from typing import NamedTuple

from turnout.config import sharing
from turnout.config.edits import Edit, ProfileContents, PutProfile
from turnout.config.loader import no_such
from turnout.config.profiles import DEFAULT_PROFILE, Scope
from turnout.control.messages import MAX_PROFILE_BYTES, Outline, ProfileImport
from turnout.core.errors import BadInput

_FIELDS = {
    "--as NAME": "`name`",
    "--force": "`replace`",
    "only --with-nodes": "only with `with_nodes`",
    "--with-nodes": "`with_nodes`",
    "--map": "`renames`",
}


def naming_fields(message: str) -> str:
    """The API's callers have fields, where the command line has flags."""
    return re.sub("|".join(_FIELDS), lambda flag: _FIELDS[flag[0]], message)


class ImportPlan(NamedTuple):
    edits: list[Edit]
    hints: list[str]
    warnings: list[str]


def profile_named(outline: Outline, name: str) -> ProfileContents:
    if name not in outline.profiles:
        raise BadInput(no_such("profile", name, outline.profiles))
    return outline.profiles[name]


def check_size(size: int, label: Path) -> None:
    if size > MAX_PROFILE_BYTES:
        raise BadInput(f"{label}: a profile's file may have {MAX_PROFILE_BYTES >> 20} MiB")


def plan_import(outline: Outline, wanted: ProfileImport, label: Path) -> ImportPlan:
    """`label` names the text in errors, and is never opened."""
    check_size(len(wanted.text), label)
    devices = {name: tuple(ids) for name, ids in outline.devices.items()}
    text, here = (
        wanted.text.removeprefix("\ufeff"),
        Scope(outline.nodes, devices=devices, networks=outline.networks, lists=outline.lists),
    )
    shared = sharing.parse_shared(text, label, here, wanted.renames, wanted.with_nodes, wanted.name)
    if (name := shared.name) is None:
        raise BadInput(f"{label} gives the profile no name: add --as NAME")
    if name == DEFAULT_PROFILE and not wanted.replace and shared.contents != outline.profiles[name]:
        raise BadInput("this would replace the default profile: add --as NAME, or --force")
    plan = ImportPlan([*shared.nodes, PutProfile(name, shared.contents, wanted.replace)], [], [])
    if needed := sharing.nodes_needed(shared.contents):
        plan.hints.append(f"Its rules use the nodes: {', '.join(needed)}.")
    if left_out := ", ".join(shared.left_out):
        plan.warnings.append(f"the file's nodes ({left_out}) are added only --with-nodes")
    return plan
