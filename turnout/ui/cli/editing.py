"""Carries out edits: by the daemon when it runs the file, else on the file itself."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from turnout.control.messages import Applied
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.config.edits import Edit, EditRequest, UndoRequest
    from turnout.config.store import Edited


def apply(
    invocation: Invocation, *edits: "Edit", more: Callable[[], dict[str, object]] = dict
) -> None:
    """`more` adds to the JSON, and is asked once the edits are made."""
    applied, headline, live = carry_out(invocation, *edits)
    invocation.report(applied, headline, live=live, more=more())


def carry_out(invocation: Invocation, *edits: "Edit") -> tuple[Applied, str, bool]:
    """Prints nothing. Returns the outcome, its headline, and whether a daemon took the edits."""
    from turnout.config.edits import EditRequest

    request = EditRequest(list(edits))
    if daemon := invocation.own_daemon():
        applied = invocation.client.edit(request)
        headline = f"{_outcome(applied, daemon.revision)}; in effect now."
    else:
        invocation.needs_daemon()
        before = _file_revision(invocation)
        applied = edit_file(invocation.config_path, request)
        headline = f"{_outcome(applied, before)}; in effect at the next `turnout run`."
    return applied, headline, bool(daemon)


def _outcome(applied: Applied, revision_before: str | None) -> str:
    return (
        f"{'No change to' if applied.revision == revision_before else 'Updated'} {applied.config}"
    )


def _file_revision(invocation: Invocation) -> str | None:
    from turnout.config.revision import revision_of
    from turnout.config.source import read_source

    path = invocation.config_path
    return revision_of(read_source(path).text) if os.path.exists(path) else None


def edit_file(path: Path, request: "EditRequest") -> Applied:
    from turnout.config.store import ConfigStore

    return _carry_out(ConfigStore(path).edit(request))


def undo_in_file(path: Path, request: "UndoRequest") -> Applied:
    from turnout.config.store import ConfigStore
    from turnout.config.undoing import undone

    return _carry_out(undone(ConfigStore(path), request))


def _carry_out(change: "AbstractContextManager[Edited]") -> Applied:
    from turnout.config.compiled import build_classifier, config_warnings

    with change as edited:
        # What the daemon would refuse must not reach the file.
        build_classifier(edited.config)
        return Applied(
            config=str(edited.config.path),
            revision=edited.config.revision,
            summary=list(edited.summary),
            warnings=list(config_warnings(edited.config)),
        )
