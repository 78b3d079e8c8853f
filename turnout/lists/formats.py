"""Which reader a list's contents go to."""

from turnout.lists import plain
from turnout.lists.model import Reader

READERS: dict[str, Reader] = {"plain": plain.read}


def pick_reader(format: str | None) -> tuple[str, Reader]:
    """The format's name and its reader. `format` is the user's choice, if there is one."""
    name = format or "plain"
    return name, READERS[name]
