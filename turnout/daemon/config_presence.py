"""A missing file, or one that a failed save left empty, would turn all protection off."""

from pathlib import Path

from turnout.config.errors import ConfigError
from turnout.config.source import read_source

_BLANK_BYTES = 64


def require_file(path: Path, meanwhile: str) -> None:
    if not path.exists():
        raise ConfigError.at(path, None, f"the file is gone; {meanwhile}")
    if path.stat().st_size <= _BLANK_BYTES and not read_source(path).text.strip():
        raise ConfigError.at(path, None, f"the file is empty; {meanwhile}")
