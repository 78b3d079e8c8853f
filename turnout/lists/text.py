"""Turns a text list into lines or strict JSON, and names the files that are mistaken for one."""

import re
from collections.abc import Callable

from turnout.core.names import MAX_NAME_LENGTH
from turnout.core.rules import NameKind
from turnout.core.text import decode_text
from turnout.lists.model import MAX_ENTRIES, LimitError, ParsedList

MAX_LINES = MAX_ENTRIES
MAX_LINE_LENGTH = 4096

# A name that needs no normalising. Readers build the pattern of their commonest line from it.
CLEAN_NAME = r"((?:[a-z0-9_-]{1,63}+\.)++[a-z][a-z0-9_-]{0,62}+)"
COMMENT = re.compile(r"^[#!;]|^//|\s(?:[#!;]|//)")

_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060\x1a"  # left by joining files, pasting, and DOS
_HTML = re.compile(r"\A\s*<|^[ \t]*<(?:!doctype html|html)\b", re.I | re.M)

SRS_MAGIC = b"SRS"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MMDB_MARKER = b"\xab\xcd\xefMaxMind.com"
MMDB_TAIL_BYTES = 128 << 10  # the marker and the metadata lie within these

_STARTS = {
    b"version https://git-lfs": "a Git LFS pointer",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\xfd7zXZ\0": "compressed with xz; unpack it first",
    b"BZh91AY": "compressed with bzip2; unpack it first",
    b"7z\xbc\xaf": "a 7-Zip archive; unpack it first",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document; save it as plain text",
    b"{\\rtf": "an RTF document; save it as plain text",
    b"%PDF-": "a PDF document",
    b"SQLite format": "an SQLite database",
    b"W0F1dG9Qcm94eS": "an AutoProxy list in base64; decode it first",
    ZSTD_MAGIC: "a mihomo .mrs rule set, or compressed with zstd",
}

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def decode(data: bytes) -> str:
    """With `\\n` for every line end. A byte that does not decode spoils only its own line."""
    if what := known_file(data):
        raise ValueError(f"not a text file that lists entries: it is {what}")
    text = decode_text(data, "replace").rstrip("\0")
    if "\0" in text:
        raise ValueError("not a text file, or a damaged one")
    for character in _INVISIBLE:
        text = text.replace(character, "")
    # Not `splitlines`, which also breaks at characters that editors do not count as line ends.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    if _HTML.search(text[:4096]):
        raise ValueError("not a list: it is an HTML page, probably a failed download")
    if text.count("\n") > MAX_LINES:
        raise LimitError(f"longer than the limit of {MAX_LINES:,} lines")
    return text


def read_lines(
    text: str,
    add: Callable[[ParsedList, str], None],
    common: str,
    kinds: tuple[NameKind, ...],
    comment: re.Pattern[str] = COMMENT,
) -> ParsedList:
    """Gives `add` each line less its comment, and reports the lines that it refuses.

    A line that matches `common` in lower case goes no further: the group that took part is a
    name, of the kind at that place in `kinds`.
    """
    parsed = ParsedList()
    appends = [parsed.names.setdefault(kind, []).append for kind in kinds]
    is_common = re.compile(rf"[ \t]*+(?:{common})(?:[ \t]++(?:#.*)?)?").fullmatch
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) <= MAX_NAME_LENGTH and (found := is_common(line.lower())):
            group = found.lastindex or 0
            appends[group - 1](found[group])
        elif entry := without_comment(line, comment):
            try:
                if len(entry) > MAX_LINE_LENGTH:
                    raise ValueError(f"longer than {MAX_LINE_LENGTH:,} characters")
                add(parsed, entry)
            except LimitError as error:
                raise LimitError(f"line {number}: {error}") from None
            except ValueError as error:
                parsed.skipped.add(number, entry, str(error))
    return parsed


def without_comment(line: str, comment: re.Pattern[str] = COMMENT) -> str:
    line = line.strip()
    return line[: found.start()].rstrip() if (found := comment.search(line)) else line


def is_srs(data: bytes) -> bool:
    return data.startswith(SRS_MAGIC) and data[3:4] < b"\t"  # a version, where text has a letter


def is_mmdb(data: bytes) -> bool:
    return MMDB_MARKER in data[-MMDB_TAIL_BYTES:]


def known_file(data: bytes) -> str | None:
    if is_srs(data):
        return "a sing-box .srs rule set"
    if is_mmdb(data):
        return "a MaxMind database, which belongs under `geoip` or `asn`"
    return next((what for start, what in _STARTS.items() if data.startswith(start)), None)


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)


def as_strict_json(text: str) -> str:
    """JSON with comments and trailing commas, as engines read it. Lines keep their numbers."""
    return _LAST_COMMA.sub(lambda found: found[1] or "", without_comments(text))
