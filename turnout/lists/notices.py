"""Tells a server's notice from a short list, which it would otherwise replace."""

import re

from turnout.lists.formats import read_list

MAX_NOTICE_BYTES = 4096

_ONE_WORD = re.compile(rb"[^\w.]*[A-Za-z_-]+[^\w.]*")


def refuse_notice(data: bytes) -> None:
    """A word such as `error` reads as a top-level domain, and a notice may hold a host's name."""
    if len(data) > MAX_NOTICE_BYTES:
        return
    try:
        format, parsed = read_list(data)
    except ValueError:
        return  # loading it names the cause
    if format != "plain" or not len(parsed):
        return
    if _ONE_WORD.fullmatch(data):
        raise ValueError(
            "the download is one word, probably a server's error message; "
            "end it with a dot if it is a name"
        )
    if parsed.skipped.count > len(parsed):
        raise ValueError("the download is mostly not entries, probably a server's error message")
