"""The URLs that things are downloaded from. Any part after the host may be a secret."""

from typing import NamedTuple
from urllib.parse import quote, urlsplit

from turnout.core.addresses import as_address
from turnout.core.names import normalise_name

MAX_URL_LENGTH = 8192
_PORTS = {"http": 80, "https": 443}


class Url(NamedTuple):
    scheme: str
    host: str
    port: int
    target: str
    login: str  # `user:password`, percent-encoded

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.authority}/..."


def parse_url(text: str) -> Url:
    """Raises a ValueError that holds no part of the URL."""
    if len(text) > MAX_URL_LENGTH or not text.isprintable():
        raise ValueError(f"must be one line of up to {MAX_URL_LENGTH} characters")
    if text.strip().partition("://")[0].lower() not in _PORTS:
        raise ValueError("must start with https:// or http://")
    try:
        parts = urlsplit(text.strip())
        host = as_address(parts.hostname or "") or normalise_name(parts.hostname or "")
        if (port := _PORTS[parts.scheme] if parts.port is None else parts.port) == 0:
            raise ValueError
    except ValueError:
        raise ValueError("must have a valid host and port") from None
    target = (parts.path or "/") + (parts.query and f"?{parts.query}")
    login = "" if parts.username is None else f"{parts.username}:{parts.password or ''}"
    return Url(parts.scheme, host, port, quote(target, safe="%/?:@!$&'()*+,;=[]"), login)
