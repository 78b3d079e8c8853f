"""The ways to write a DNS server."""

from typing import Literal
from urllib.parse import urlsplit

from turnout.config.model import DnsServer
from turnout.core.addresses import as_address
from turnout.core.names import normalise_name

_SCHEMES: dict[str, tuple[Literal["udp", "tcp", "tls", "https"], int]] = {
    "udp": ("udp", 53),
    "tcp": ("tcp", 53),
    "tls": ("tls", 853),
    "https": ("https", 443),
}
_FORMS = "must be system, IP[:PORT], tcp://IP[:PORT], tls://HOST[:PORT] or https://HOST/PATH"


def parse_server(text: str) -> DnsServer:
    """Raises a ValueError that does not repeat the text: a DoH path can be an account's key."""
    text = text.strip()
    if text.lower() == "system":
        return DnsServer("system")
    written, _, rest = text.partition("://") if "://" in text else ("udp", "", text)
    if written.lower() not in _SCHEMES or " " in text or not text.isprintable():
        raise ValueError(_FORMS)
    scheme, default_port = _SCHEMES[written.lower()]
    rest, _, tls_name = rest.partition("#")
    if scheme == "https":  # providers publish a URI template, whose variable a POST leaves out
        rest = rest.replace("{?dns}", "").replace("{&dns}", "")
    if ":" in rest and (bare := as_address(rest)) and "%" not in rest:
        rest = f"[{bare}]" if ":" in bare else bare
    try:
        url = urlsplit(f"//{rest}")
        host, port = url.hostname or "", url.port
    except ValueError:
        raise ValueError(f"{_FORMS}, with a port from 1 to 65535") from None
    encrypted = scheme in ("tls", "https")
    path = url.path + (f"?{url.query}" if url.query else "")
    if not host or port == 0 or "@" in url.netloc or "%" in host:
        raise ValueError(_FORMS)
    if (tls_name and not encrypted) or (scheme != "https" and path not in ("", "/")):
        raise ValueError(_FORMS)
    if port == 853 and not encrypted:
        raise ValueError("must start with tls:// to use port 853, which takes no plain DNS")
    if port == 53 and scheme == "tls":
        raise ValueError("must not use tls:// on port 53, which is for plain DNS")
    address = as_address(host)
    if address is None and not encrypted:
        raise ValueError(f"{_FORMS}; only tls:// and https:// take a name")
    if scheme != "https":
        path = ""
    elif url.path in ("", "/"):
        path = "/dns-query" + path.removeprefix("/")
    return DnsServer(
        scheme, address or domain(host), port or default_port, path, tls_name and domain(tls_name)
    )


def domain(text: str) -> str:
    try:
        name = normalise_name(text)
    except ValueError:
        name = None
    if not name or name.rpartition(".")[2].isdigit():
        raise ValueError("must have a valid domain name")
    return name
