"""Takes back the last change of the configuration, and keeps what was edited by hand since."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from turnout.config import node_files, summary
from turnout.config.changes import SKIP_ADVICE, Change, ChangeLog, digest_of
from turnout.config.document import Document
from turnout.config.draft import Draft
from turnout.config.edits import UndoRequest
from turnout.config.encryption import OLD
from turnout.config.errors import ConfigError, StaleRevision
from turnout.config.loader import config_from_tree, parse_config
from turnout.config.members import members_path
from turnout.config.model import Config
from turnout.config.redaction import owner_settings_changed
from turnout.config.references import references
from turnout.config.revision import revision_of
from turnout.config.rule_edits import drop_expired
from turnout.config.source import Source, read_leniently, write_source
from turnout.config.store import ConfigStore, Edited
from turnout.config.tree import parse_tree
from turnout.core.errors import BadInput, Failure
from turnout.core.rules import default_action
from turnout.core.verdict import DIRECT, TUNNEL
from turnout.storage.files import unused_name, write_atomically
from turnout.storage.keys import keychain
from turnout.storage.private import tag_private

MAX_NAMED_RULES = 3

_STRICTNESS = ("off", "on", "lockdown")


@dataclass(frozen=True, slots=True)
class Step:
    """What one undo would do."""

    record: Path
    change: Change
    source: Source  # the file as it is
    text: str = field(repr=False)  # as it would be
    keeps_hand_edit: bool
    discards_hand_edit: bool

    @property
    def token(self) -> str:
        return revision_of(f"{self.record.name} {self.change.time} {self.source.text}")


def next_step(path: Path) -> Step | None:
    """Passes over changes of which nothing is left, such as a temporary rule that has ended."""
    log, source = ChangeLog(path), read_leniently(path)
    now = _without_ended(source.text, path)
    for record in reversed(log.records()):
        change = log.read(record)
        before = _without_ended(change.before, path)
        replaced = [
            (digest_of(each.data), each.successor, _digest_at(each.place(path)))
            for each in change.files
            if each.successor
        ]
        if before == now and all(old == found for old, _, found in replaced):
            continue
        after = _without_ended(change.after, path)
        text = before if after == now else _merged(after, before, now, path)
        discards = text is None or any(
            found not in (old, new, None) for old, new, found in replaced
        )
        keeps = after != now and text is not None
        return Step(record, change, source, before if text is None else text, keeps, discards)
    return None


def outcome_of(step: Step, path: Path) -> Config:
    """The configuration after the undo. Nothing is written."""
    held = {each.name: each.data for each in step.change.files if not each.is_state}
    try:
        document = Document(step.text, path)
        nodes = {
            name: node_files.parse_node_file(node_files.decode_node_file(held[name], path), path)
            for name in (each.written for each in references(document) if each.is_node)
            if name in held
        }
        return config_from_tree(document.root, path, revision_of(step.text), nodes, held)
    except ConfigError as error:
        raise BadInput(
            f"the configuration from before the last change is not valid ({error}); {SKIP_ADVICE}"
        ) from None


def cautions(now: Config, then: Config) -> list[str]:
    """What an undo from `now` to `then` would leave unprotected, or might cut off."""
    found = []
    if now.gateway.enabled != then.gateway.enabled:
        state = "on" if then.gateway.enabled else "off"
        found.append(f"this turns the gateway {state}: {summary.coverage(then)}")
    if now.kill_switch != then.kill_switch:
        is_weaker = _STRICTNESS.index(then.kill_switch) < _STRICTNESS.index(now.kill_switch)
        verb = "weakens" if is_weaker else "tightens"
        found.append(f"this {verb} the kill switch: {summary.protection(then)}")
    if dropped := [link for link in now.gateway.lan if link not in then.gateway.lan]:
        found.append(f"devices on {', '.join(dropped)} no longer follow the rules")
    if _is_direct(then, TUNNEL) and not _is_direct(now, TUNNEL):
        found.append(summary.tunnel_route(then))
    (was, rest_was), (will, rest_will) = _direct_routes(now), _direct_routes(then)
    if rest_will and not rest_was:
        found.append(summary.unlisted_route(then))
    opened = [
        condition
        for condition in was | will
        if will.get(condition, rest_will) and not was.get(condition, rest_was)
    ]
    if opened:
        found.append(f"this lets {_listed(opened)} go direct, without the VPN")
    elif overtaken := _overtaken(was, will):
        found.append(
            f"a direct rule then comes first, and may take traffic of {_listed(overtaken)}"
        )
    return found


def _overtaken(was: dict[str, bool], will: dict[str, bool]) -> list[str]:
    """The protecting rules that a direct one, which stood below them or nowhere, would precede."""
    places = {condition: at for at, condition in enumerate(was)}
    found, lowest = [], -1
    gone = {each: False for each, is_direct in was.items() if each not in will and not is_direct}
    for condition, is_direct in (will | gone).items():
        if is_direct:
            lowest = max(lowest, places.get(condition, len(was)))
        elif was.get(condition) is False and places[condition] < lowest:
            found.append(condition)
    return found


def _listed(conditions: list[str]) -> str:
    more = len(conditions) - MAX_NAMED_RULES
    return ", ".join(conditions[:MAX_NAMED_RULES]) + (f" and {more} more" if more > 0 else "")


@contextmanager
def undone(
    store: ConfigStore, request: UndoRequest, limited_by: Config | None = None
) -> Iterator[Edited]:
    """Like `ConfigStore.edit`. The settings that are root's must stay as in `limited_by`."""
    path, log = store.path, ChangeLog(store.path)
    read_leniently(path)  # nobody should wait for the lock while a passphrase is typed
    with store.locked(), ExitStack() as rollback:
        if request.skip:
            record, config = _last_record(path), store.load()
            yield Edited(config, ["Left the last change as it is, and forgot it"])
            with store.writing():
                log.forget_from(record)
            return
        step = _agreed_step(path, request)
        source, config = step.source, outcome_of(step, path)
        if limited_by and (settings := owner_settings_changed(limited_by, config)):
            raise Failure(f"only root may change {settings[0]}: use `sudo turnout undo`")
        lines = [f"Took back: {line}" for line in step.change.summary]
        if step.keeps_hand_edit:
            lines.append("Kept what was edited by hand since")
        unused = [*_unused_files(step, config)]
        with store.writing():
            for each in step.change.files:
                place = each.place(path)
                if each.is_state:
                    tag_private(place)
                key = source.key if each.is_private else None
                _write(place, key.seal(each.data) if key else each.data, rollback)
            if step.discards_hand_edit and source.stored is not None:
                _write(old := unused_name(path.parent, path.name + OLD), source.stored, rollback)
                lines.append(f"The file with the edit by hand is kept as {old}")
        yield Edited(parse_config(step.text, path), lines)
        with store.writing():
            write_source(path, replace(source, text=step.text))
            rollback.pop_all()
            log.forget_from(step.record)
        store.delete_unused(unused)


def _agreed_step(path: Path, request: UndoRequest) -> Step:
    step = next_step(path)
    if request.token not in (None, step and step.token):
        raise StaleRevision(f"{path} has changed since it was read; nothing was taken back")
    if step is None:
        raise Failure("there is no change to take back")
    if step.discards_hand_edit and not request.force:
        raise Failure(
            f"{path} was edited by hand since the last change, and taking that back would discard "
            f"the edit; `turnout undo --force` does so, and keeps the file as {path.name}{OLD}"
        )
    return step


def _last_record(path: Path) -> Path:
    records = ChangeLog(path).records()
    with suppress(BadInput):  # one that cannot be read is what is to be skipped
        records = [step.record] if (step := next_step(path)) else []
    if not records:
        raise Failure("there is no change to take back")
    return records[-1]


def _write(path: Path, data: bytes, rollback: ExitStack) -> None:
    if path.exists():
        rollback.callback(write_atomically, path, path.read_bytes())
    else:
        rollback.callback(path.unlink, missing_ok=True)
    write_atomically(path, data)


def _unused_files(step: Step, config: Config) -> Iterator[Path]:
    """The copies that came with the change, and the nodes of a subscription that goes with it."""
    if step.discards_hand_edit:  # the file that is set aside names them
        return
    for name in step.change.created:
        if name == os.path.basename(name) and name.startswith("turnout-") and name not in step.text:
            yield config.path.parent / name
    with suppress(ConfigError):
        for name, each in parse_config(step.source.text, config.path).subscriptions.items():
            if each.url and name not in config.subscriptions:
                yield members_path(name, each.url)


def _digest_at(path: Path) -> bytes | None:
    try:
        return digest_of(keychain.open(path.read_bytes(), path))
    except FileNotFoundError:
        return None


def _without_ended(text: str, path: Path) -> str:
    """Rules that have ended leave the file by themselves, which is nobody's edit."""
    if "until" in text:
        with suppress(ConfigError):
            drop_expired(draft := Draft(text, path))
            return draft.document.text
    return text


def _merged(base: str, ours: str, theirs: str, path: Path) -> str | None:
    """`base` with the changes of both sides, or None if they clash."""
    lines = base.splitlines(keepends=True)
    hunks = []
    for side in (ours.splitlines(keepends=True), theirs.splitlines(keepends=True)):
        for tag, start, end, first, last in SequenceMatcher(None, lines, side).get_opcodes():
            if tag != "equal":
                hunks.append((start, end, "".join(side[first:last])))
    pieces, position = [], 0
    for start, end, text in sorted(set(hunks)):
        if start < position:
            return None
        pieces += [*lines[position:start], text]
        position = end
    merged = "".join(pieces + lines[position:])
    try:
        values = [parse_tree(each, path).plain() for each in (base, ours, theirs, merged)]
    except ConfigError:
        return None
    return merged if _is_faithful(*values) else None


def _is_faithful(base: Any, ours: Any, theirs: Any, merged: Any) -> bool:
    """Whether each value is the one that a side meant: a line can land under another key."""
    if base in (ours, theirs) or ours == theirs:
        return bool(merged == (theirs if base == ours else ours))
    sides = (base, ours, theirs, merged)
    if all(isinstance(side, dict) for side in sides):
        keys = {key for side in sides for key in side}
        return all(_is_faithful(*(side.get(key) for side in sides)) for key in keys)
    return all(isinstance(side, list) for side in sides) and (
        len(merged) == len(ours) + len(theirs) - len(base)
    )


def _is_direct(config: Config, action: str) -> bool:
    return DIRECT in (action, config.follow_choices(action))


def _direct_routes(config: Config) -> tuple[dict[str, bool], bool]:
    """Whether each condition goes direct, and whether the rest does."""
    profile = config.active
    if not profile.enabled:
        return {}, _is_direct(config, TUNNEL)
    routes: dict[str, bool] = {}
    for rule in profile.rules:
        routes.setdefault(rule.condition_text, _is_direct(config, rule.action_in(profile.mode)))
    return routes, _is_direct(config, default_action(profile.mode))
