"""What the next undo would do, as the front ends show it. It blocks."""

from pathlib import Path

from turnout.config import undoing
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.control.messages import UndoPreview


def preview_undo(path: Path, running: Config | None = None) -> UndoPreview:
    if (step := undoing.next_step(path)) is None:
        return UndoPreview()
    then = undoing.outcome_of(step, path)
    try:
        now = running or parse_config(step.source.text, path)
    except ConfigError:
        now = then  # a broken file protects nothing
    return UndoPreview(
        token=step.token,
        time=step.change.time,
        summary=step.change.summary,
        cautions=undoing.cautions(now, then),
        discards_hand_edit=step.discards_hand_edit,
    )
