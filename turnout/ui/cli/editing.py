"""Carries out edits: by the daemon when it runs the file, else on the file itself."""

from typing import TYPE_CHECKING

from turnout.control.messages import Applied
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.config.edits import Edit, EditRequest


def apply(invocation: Invocation, *edits: "Edit") -> None:
    from turnout.config.edits import EditRequest

    request = EditRequest(list(edits))
    if invocation.own_daemon():
        applied = invocation.client.edit(request)
        invocation.report(applied, f"Updated {applied.config}; in effect now.", live=True)
    else:
        applied = _edit_file(invocation, request)
        headline = f"Updated {applied.config}; in effect at the next `turnout run`."
        invocation.report(applied, headline, live=False)


def _edit_file(invocation: Invocation, request: "EditRequest") -> Applied:
    from turnout.config.compiled import build_classifier, config_warnings
    from turnout.config.store import ConfigStore

    with ConfigStore(invocation.config_path).edit(request) as edited:
        # What the daemon would refuse must not reach the file.
        build_classifier(edited.config)
        return Applied(
            config=str(edited.config.path),
            revision=edited.config.revision,
            summary=list(edited.summary),
            warnings=list(config_warnings(edited.config)),
        )
