"""Changing a group, and choosing a manual group's member."""

from functools import partial

from turnout.config import edits, summary
from turnout.config.draft import Draft
from turnout.config.groups import describe_group, lists, member_name, why_empty
from turnout.config.loader import no_such
from turnout.config.model import Config
from turnout.config.reader import Reader, suggestion
from turnout.config.tree import show_key
from turnout.core.verdict import DIRECT

OPTIONS = ("every", "url", "match", "exclude", "tolerance", "title", "selected")


def change(draft: Draft, edit: edits.EditGroup) -> None:
    keys = _keys_of(draft, edit.name)
    if not draft.entries(keys):  # written as a bare list
        draft.set(keys, {"nodes": [*_listed(draft, keys)]})
    if edit.nodes is not None:
        draft.set([*keys, "nodes"], [*edit.nodes])
    for key in ("pick", *OPTIONS):
        if value := getattr(edit, key):
            draft.set([*keys, key], value)
        elif value is not None and key in draft.entries(keys):
            draft.document.delete([*keys, key])
    selected = draft.text_at([*keys, "selected"])
    if selected and edit.selected is None:
        listed = _listed(draft, keys)
        if not _is_manual(draft, keys) or not lists(listed, member_name(selected)):
            draft.document.delete([*keys, "selected"])
            draft.checks.append(partial(_refuse_direct, draft, edit.name))
    draft.report(f"Changed group {edit.name}", partial(_outcome, edit.name))


def choose(draft: Draft, edit: edits.ChooseMember) -> None:
    keys = _keys_of(draft, edit.group)
    if not _is_manual(draft, keys):
        command = f"turnout node group {edit.group} --pick manual"
        raise draft.refusal(f"group {edit.group} picks by itself; to choose, run `{command}`")
    try:
        member = member_name(edit.member)
    except ValueError as error:
        raise draft.refusal(f"a member's name {error}") from None
    missing = f"group {edit.group} has no member {show_key(member)}"
    if not lists(listed := _listed(draft, keys), member):
        raise draft.refusal(missing + suggestion(member, listed))

    def check(config: Config) -> None:
        group = config.groups.get(edit.group)
        if group and group.selected == member and group.chosen is None:
            raise draft.refusal(missing + suggestion(member, group.members))

    draft.set([*keys, "selected"], member)
    draft.checks.append(check)
    draft.report(f"Selected {member} in {edit.group}", partial(_outcome, edit.group))


def _refuse_direct(draft: Draft, name: str, config: Config) -> None:
    if config.follow_choices(name) == DIRECT and not config.groups[name].selected:
        cause = f"without its chosen member, group {name} would go direct"
        raise draft.refusal(f"{cause}: choose another member first")


def _outcome(name: str, config: Config) -> str:
    if (group := config.groups.get(name)) is None:
        return "it was then removed"
    if why := why_empty(group):
        return f"its traffic is refused ({why})"
    if group.chosen:
        return f"its traffic {summary.route(config, config.follow_choices(name))}"
    return f"it is a {describe_group(config, name)}"


def _keys_of(draft: Draft, name: str) -> list[str]:
    if name in draft.entries(["subscriptions"]):
        command = f"turnout node group NAME {name} --pick manual"
        raise draft.refusal(f"{name} is a subscription; make a group of it, as with `{command}`")
    if name not in draft.entries(["groups"]):
        raise draft.refusal(no_such("group", name, draft.entries(["groups"])))
    return ["groups", name]


def _listed(draft: Draft, keys: list[str]) -> tuple[str, ...]:
    value = draft.entries(keys).get("nodes") if draft.entries(keys) else draft.document.get(keys)
    return Reader(draft.path).each(value, "nodes", member_name)


def _is_manual(draft: Draft, keys: list[str]) -> bool:
    return (draft.text_at([*keys, "pick"]) or "").strip().lower() == "manual"
