"""Just enough of the Protocol Buffers wire format to walk a message and skip what is not needed."""

from collections.abc import Iterator

Field = tuple[int, int | memoryview]

_FIXED_SIZES = {1: 8, 5: 4}


class Truncated(ValueError):
    """The message ends inside a field."""


def fields(message: memoryview) -> Iterator[Field]:
    """Each field's number, and its integer or bytes. Raises `ValueError` for anything else."""
    return ((number, value) for number, value, _ in located_fields(message))


def located_fields(message: memoryview) -> Iterator[tuple[int, int | memoryview, int]]:
    """As `fields`, with the offset at which each one ends."""
    at, end = 0, len(message)
    while at < end:
        key, at = _varint(message, at)
        wire_type = key & 7
        if key < 8 or wire_type not in (0, 1, 2, 5):
            raise ValueError("not a Protocol Buffers message")
        if wire_type == 0:
            number, at = _varint(message, at)
            yield key >> 3, number, at
            continue
        size, at = _varint(message, at) if wire_type == 2 else (_FIXED_SIZES[wire_type], at)
        if at + size > end:
            raise Truncated
        yield key >> 3, message[at : at + size], at + size
        at += size


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    try:
        if (value := message[at]) < 0x80:
            return value, at + 1
        value = 0
        for index in range(10):
            value |= (message[at + index] & 0x7F) << 7 * index
            if message[at + index] < 0x80:
                return value, at + index + 1
    except IndexError:
        raise Truncated from None
    raise ValueError("not a Protocol Buffers message")
