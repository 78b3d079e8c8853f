def is_plain(name: bytes) -> bool:
    """Whether the name is already in the one spelling that the rules see."""

def parse_connect(data: bytes) -> tuple[int, bytes, int] | None:
    """The length, host and port of a plain CONNECT. None for anything else, or too few bytes."""
