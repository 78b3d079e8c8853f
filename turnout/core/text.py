"""Decodes outside text, and keeps it from acting on a terminal or forging a log line."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Reads UTF-8, UTF-16 or UTF-32, and drops the byte order mark if there is one."""
    return data.decode(json.detect_encoding(data), errors)


def printable(text: str) -> str:
    if text.isprintable():
        return text
    # No codec: one is loaded on first use, which fails just when a shortage has to be logged.
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
