"""The words for routes and traffic. Apart from the classes, so that a command loads only these."""

from typing import Final, Literal, get_args

# An action is one of these, or the name of a node or group.
DIRECT: Final = "direct"
BLOCK: Final = "block"
TUNNEL: Final = "tunnel"

ActionKind = Literal["direct", "block", "tunnel"]
Reason = Literal["rule", "private", "default", "exec", "portal"]
Mode = Literal["exclusive", "inclusive"]

Transport = Literal["tcp", "udp"]
AppProtocol = Literal["bittorrent", "dns", "http", "quic", "ssh", "stun", "tls"]
APP_PROTOCOLS: Final[tuple[AppProtocol, ...]] = get_args(AppProtocol)
