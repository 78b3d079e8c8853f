"""A configuration that is edited in memory, for the targets that end in edits."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from fuzz.inputs import scratch_file
from turnout.config import node_files
from turnout.config.editor import Editor
from turnout.config.edits import Edit
from turnout.config.loader import parse_config
from turnout.config.model import Config

_locate = node_files.locate


def _locate_inside(written: str, config: Path) -> Path:
    path, absent = _locate(written, config), scratch_file("absent.conf")
    return path if path.parent == absent.parent else absent


@contextmanager
def confined() -> Iterator[Path]:
    """The file's path. An input may name any file, and none outside its folder is opened."""
    with (
        patch.object(node_files, "locate", _locate_inside),
        patch.dict(os.environ, TURNOUT_STATE=str(scratch_file("state"))),
    ):
        yield scratch_file("config.yaml")


def edited(text: str, path: Path, edits: Iterable[Edit]) -> tuple[Config, list[str]]:
    """Applies the edits, and checks that the text to be saved loads as what they reported."""
    editor = Editor(text, path)
    for edit in edits:
        editor.apply(edit)
    config, summary = editor.finish()
    assert "".join(summary).isprintable()
    try:
        for file, contents in editor.new_files.items():
            file.write_bytes(contents.encode(errors="replace"))
        saved = parse_config(editor.text.encode().decode(), path)
    except Exception as error:
        raise AssertionError("the saved file does not load") from error
    finally:
        for file in editor.new_files:
            file.unlink(missing_ok=True)
    assert (saved.active.rules, saved.active.mode) == (config.active.rules, config.active.mode)
    assert (saved.nodes, saved.vias, saved.selected) == (config.nodes, config.vias, config.selected)
    return config, summary
