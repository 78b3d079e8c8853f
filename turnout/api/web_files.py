"""The web app's own files, which are package data and need no token."""

import re
from pathlib import Path

from turnout.control.routes import Document

ROOT = Path(__file__).parent.parent / "ui" / "web" / "static"

_PATH = re.compile(r"(/[\w-][\w.@-]*)+", re.ASCII)  # no part starts with a dot
# Not `mimetypes`: on Windows it believes the registry, which often calls scripts plain text.
_MEDIA_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".ico": "image/x-icon",
    ".jpg": "image/jpeg",
    ".js": "text/javascript; charset=utf-8",
    ".json": "application/json",
    ".mjs": "text/javascript; charset=utf-8",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
    ".webmanifest": "application/manifest+json",
    ".webp": "image/webp",
    ".woff2": "font/woff2",
}


def static_file(path: str) -> Document | None:
    if path == "/":
        path = "/index.html"
    if not _PATH.fullmatch(path):
        return None
    file = ROOT / path[1:]
    try:
        if not (file.is_file() and file.resolve().is_relative_to(ROOT.resolve())):
            return None
        body = file.read_bytes()
    except OSError:
        return None
    return Document(_MEDIA_TYPES.get(file.suffix, "application/octet-stream"), body)
