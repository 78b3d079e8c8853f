"""The lines of a text list, however its editor saved them."""

import codecs

MAX_LINES = 5_000_000

_WIDE_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark starts this one
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def lines_of(data: bytes) -> list[str]:
    """A byte that does not decode spoils only its own line."""
    encoding = next((name for mark, name in _WIDE_ENCODINGS if data.startswith(mark)), "utf-8-sig")
    text = data.decode(encoding, "replace")
    if "\0" in text:
        raise ValueError("not a text file, or one in UTF-16 with no byte order mark")
    if text[:1024].lstrip().startswith("<"):
        raise ValueError("not a list: it is an HTML page, probably a failed download")
    # Not `splitlines`, which also breaks at characters that editors do not count as line ends.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"longer than the limit of {MAX_LINES:,} lines")
    return text.split("\n")
