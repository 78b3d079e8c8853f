"""socks5://, http://, https:// and ssh:// links."""

import re
from contextlib import suppress
from typing import Final

from turnout.nodes.link_stream import parse_security
from turnout.nodes.link_syntax import (
    LinkError,
    Options,
    WithdrawnLink,
    decode_base64,
    decode_base64_text,
    refuse_split_password,
    split_authority,
    split_link,
    unescape,
)
from turnout.nodes.model import HttpProxy, HttpsProxy, SocksProxy, Ssh, Tls

MAX_SOCKS_FIELD_BYTES: Final = 255
MAX_HOST_KEYS: Final = 16

# Any other parameter makes the URL a web address.
_HTTP_PARAMETERS: Final = {
    *("security", "tls", "sni", "peer", "servername", "alpn", "fp", "pcs", "pinsha256", "vcn"),
    *("ech", "allowinsecure", "insecure", "skipcertverify", "disablesni", "remarks", "ignored"),
}
_PEM = re.compile(
    r"-----BEGIN[ +]((?:[A-Z]+[ +]){0,2}PRIVATE[ +]KEY)-----([^-]+)-----END[^-]+-----"
)


def parse_socks(body: str) -> SocksProxy:
    authority, options = split_link(body)
    if options.flag("tls") or options.get("security").lower() not in ("", "none"):
        raise WithdrawnLink("SOCKS5 over TLS is not supported")
    if ":" not in authority and "@" not in authority:
        decoded = decode_base64_text(authority) or ""
        authority = decoded if ":" in decoded else authority
    user, host, port = split_authority(authority, default_port=1080)
    username, password = _login(user)
    if max(len(username.encode()), len(password.encode())) > MAX_SOCKS_FIELD_BYTES:
        raise LinkError(f"a SOCKS5 user name or password is at most {MAX_SOCKS_FIELD_BYTES} bytes")
    return SocksProxy(
        host=host, port=port, username=username, password=password, ignored=options.ignored()
    )


def _login(user: str) -> tuple[str, str]:
    """v2rayN and Xboard write `user:password` in base64."""
    packed = "" if ":" in user else decode_base64_text(user) or ""
    if ":" in packed and packed.isprintable():
        username, _, password = packed.partition(":")
    else:
        username, _, password = map(unescape, user.partition(":"))
    return username, password


def is_proxy_url(text: str) -> bool:
    """Whether an `http://` or `https://` URL names a proxy rather than a page.

    It has no path and no parameters but a proxy's. With `https://` it must also say more than a
    site's name does: a port, a login or such a parameter.
    """
    scheme, _, body = text.strip().partition("://")
    try:
        authority, options = split_link(body)
    except LinkError:
        return False
    if _is_page(body, authority, options) or re.match(r"[^/?@:]+(:\d+)?[/?].*@", authority):
        return False
    try:
        refuse_split_password(text)
    except LinkError:
        return True  # reading it as a link then says what is wrong, and nothing is fetched
    return scheme.lower() == "http" or bool(options.names() or re.search(r"@|:\d+$", authority))


def _is_page(body: str, authority: str, options: Options) -> bool:
    has_path = re.search(r"/.|\?.", authority.rpartition("@")[2])
    query = body.partition("#")[0].strip()[len(authority) + 1 :]
    return bool(has_path or options.names() - _HTTP_PARAMETERS or (query and not options.names()))


def parse_http(body: str, default_security: str = "none") -> HttpProxy | HttpsProxy:
    authority, options = split_link(body)
    if _is_page(body, authority, options):
        had_worked = not options.names() and "/" not in authority.rpartition("@")[2].rstrip("/")
        kind = WithdrawnLink if had_worked else LinkError
        raise kind("an HTTP proxy has no path or query; such a URL goes in `subscriptions`")
    security = parse_security(options, default_security)
    user, host, port = split_authority(authority, default_port=443 if security else 80)
    username, password = _login(user)
    if ":" in username:
        raise LinkError("an HTTP proxy's user name cannot hold a colon")
    if security is None and default_security == "none":
        return HttpProxy(
            host=host, port=port, username=username, password=password, ignored=options.ignored()
        )
    if not isinstance(security, Tls):
        raise LinkError("the security of an HTTPS proxy must be tls")
    return HttpsProxy(
        host=host,
        port=port,
        username=username,
        password=password,
        security=security,
        ignored=options.ignored(),
    )


def parse_https(body: str) -> HttpProxy | HttpsProxy:
    return parse_http(body, "tls")


def parse_ssh(body: str) -> Ssh:
    authority, options = split_link(body)
    user, host, port = split_authority(authority, default_port=22)
    username, _, password = map(unescape, user.partition(":"))
    private_key = _private_key(options.get("pk", "privatekey"))
    if not username or not (password or private_key):
        raise LinkError("an ssh link needs a user, and a password or a private key (pk)")
    written = options.items("hk", "hostkey")
    if len(written) > MAX_HOST_KEYS:
        raise LinkError(f"a link may list at most {MAX_HOST_KEYS} host keys")
    if not options.flag("insecure", "allowinsecure") and not written:
        raise LinkError(
            "an SSH node needs the server's host key (hk, host-key), as `ssh-keyscan` prints it"
        )
    return Ssh(
        host=host,
        port=port,
        username=username,
        password=password,
        private_key=private_key,
        passphrase=options.get("pkp", "privatekeypassphrase", "passphrase"),
        host_keys=tuple(map(_host_key, written)),
        ignored=options.ignored(),
    )


def _private_key(text: str) -> str:
    """In PEM with its line ends, which links often lose. It never names a file."""
    if not text:
        return ""
    pem = _PEM.fullmatch(text)
    if pem is None or not decode_base64(pem[2]):
        raise LinkError(
            "the private key (pk) must be the key's own text, in OpenSSH's form or unencrypted PEM"
        )
    kind = pem[1].replace("+", " ")
    return f"-----BEGIN {kind}-----\n{''.join(pem[2].split())}\n-----END {kind}-----"


def _host_key(text: str) -> str:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key

    if found := re.search(r"(?:^|[\s+])(AAAA[A-Za-z0-9+/]+=*)", text):
        blob = decode_base64(found[1]) or b""
        kind = blob[4 : 4 + int.from_bytes(blob[:4])].decode("ascii", "replace")
        if re.fullmatch(r"ssh-(ed25519|rsa)|ecdsa-sha2-nistp(256|384|521)", kind):
            with suppress(ValueError, UnsupportedAlgorithm, NotImplementedError):
                load_ssh_public_key(f"{kind} {found[1]}".encode())
                return f"{kind} {found[1]}"
    raise LinkError("a host key (hk) must be the whole key, such as `ssh-ed25519 AAAA...`")
