"""Nodes as plain values that belong to no engine. Secrets stay out of every repr."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from turnout.core.addresses import show_endpoint
from turnout.nodes.interface import Interface
from turnout.nodes.link_syntax import ignoring
from turnout.nodes.wireguard import WireGuard

FramingKind = Literal["tcp", "ws", "grpc", "xhttp", "httpupgrade", "h2", "quic", "kcp"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    label: ClassVar[str] = "TLS"

    server_name: str = ""  # empty: the framing's host, else the node's
    alpn: tuple[str, ...] = ()
    fingerprint: str = ""
    pinned_certificates: tuple[str, ...] = ()  # SHA-256, in hex
    verify_names: tuple[str, ...] = ()  # accepted in the certificate instead of `server_name`
    ech_config: str = ""  # an ECHConfigList, in base64
    insecure: bool = False  # any certificate is accepted; never together with a pin


@dataclass(frozen=True, slots=True, kw_only=True)
class Reality:
    label: ClassVar[str] = "REALITY"

    server_name: str = ""
    fingerprint: str = "chrome"
    public_key: str = field(repr=False)
    short_id: str = field(default="", repr=False)
    spider_path: str = field(default="", repr=False)
    mldsa_key: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Framing:
    """What wraps the protocol on the wire; share links call it the transport."""

    kind: FramingKind = "tcp"
    host: str = ""  # the Host header, or gRPC's authority; empty: the TLS name, else the node's
    path: str = field(default="", repr=False)  # or gRPC's service name, or mKCP's seed
    # tcp: "" or "http" (a fake header); grpc: "" or "multi"; xhttp: its mode; kcp: its fake header
    mode: str = ""
    extra: str = field(default="", repr=False)  # xhttp's or mKCP's further settings, as JSON
    masks: str = field(default="", repr=False)  # Xray's `finalmask`, as JSON


@dataclass(frozen=True, slots=True, kw_only=True)
class Plugin:
    """A Shadowsocks plugin that the engine has built in. It never names a program."""

    kind: Literal["obfs-local", "v2ray-plugin"]
    mode: str  # obfs-local: http or tls; v2ray-plugin: websocket or quic
    host: str = ""
    path: str = field(default="", repr=False)  # this and the rest are v2ray-plugin's
    tls: bool = False
    mux: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Withdrawn:
    """A link in the file that an earlier version accepted. It carries nothing, and says why."""

    label: ClassVar[str] = "refused link"
    host: ClassVar[str] = ""
    port: ClassVar[int] = 0

    link: str = field(repr=False)
    reason: str

    def describe(self) -> str:
        return self.label


@dataclass(frozen=True, slots=True, kw_only=True)
class _Server:
    label: ClassVar[str]

    host: str  # a canonical address, or a lower-case punycode name
    port: int
    ignored: tuple[str, ...] = field(default=(), compare=False)  # fields given, but not applied

    def describe(self) -> str:
        """The protocol and the endpoint, safe to show."""
        details = ", ".join(self._details() + ignoring(self.ignored))
        summary = f"{self.label} {show_endpoint(self.host, self.port)}"
        return f"{summary} ({details})" if details else summary

    def _details(self) -> list[str]:
        return []


@dataclass(frozen=True, slots=True, kw_only=True)
class _FramedServer(_Server):
    security: Tls | Reality | None = None
    framing: Framing = Framing()

    def _details(self) -> list[str]:
        details = [self.security.label, *_unchecked(self.security)] if self.security else []
        return details if self.framing.kind == "tcp" else [*details, self.framing.kind]


@dataclass(frozen=True, slots=True, kw_only=True)
class Vless(_FramedServer):
    label: ClassVar[str] = "vless"

    uuid: str = field(repr=False)
    vision: bool = False
    encryption: str = field(default="none", repr=False)

    def _details(self) -> list[str]:
        return _FramedServer._details(self) + (["Vision"] if self.vision else [])


@dataclass(frozen=True, slots=True, kw_only=True)
class Vmess(_FramedServer):
    label: ClassVar[str] = "vmess"

    uuid: str = field(repr=False)
    cipher: str = "auto"
    alter_id: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Trojan(_FramedServer):
    label: ClassVar[str] = "trojan"

    password: str = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Shadowsocks(_Server):
    label: ClassVar[str] = "shadowsocks"

    cipher: str
    password: str = field(repr=False)
    plugin: Plugin | None = None
    masks: str = field(default="", repr=False)  # as in `Framing`
    udp_over_tcp: int = 0  # that protocol's version; 0: plain UDP

    def _details(self) -> list[str]:
        return [self.plugin.kind] if self.plugin else []


@dataclass(frozen=True, slots=True, kw_only=True)
class Hysteria2(_Server):
    label: ClassVar[str] = "hysteria2"

    password: str = field(repr=False)
    security: Tls = Tls()
    hop_ports: tuple[tuple[int, int], ...] = ()  # inclusive ranges; the first starts at `port`
    obfs: str = ""  # "", "salamander" or "gecko"
    obfs_password: str = field(default="", repr=False)
    masks: str = field(default="", repr=False)  # as in `Framing`; never together with `obfs`

    def _details(self) -> list[str]:
        hopping = "port hopping" if self.hop_ports else ""
        return [*filter(None, (self.obfs, hopping)), *_unchecked(self.security)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Hysteria1(_Server):
    label: ClassVar[str] = "hysteria"

    password: str = field(repr=False)
    security: Tls = Tls()
    up_mbps: int
    down_mbps: int
    hop_ports: tuple[tuple[int, int], ...] = ()
    obfs_password: str = field(default="", repr=False)

    def _details(self) -> list[str]:
        used = {"xplus": self.obfs_password, "port hopping": self.hop_ports}
        return [*(name for name in used if used[name]), *_unchecked(self.security)]


@dataclass(frozen=True, slots=True, kw_only=True)
class AnyTls(_Server):
    label: ClassVar[str] = "anytls"

    password: str = field(repr=False)
    security: Tls | Reality = Tls()

    def _details(self) -> list[str]:
        return ["REALITY"] if isinstance(self.security, Reality) else _unchecked(self.security)


@dataclass(frozen=True, slots=True, kw_only=True)
class Ssh(_Server):
    label: ClassVar[str] = "ssh"

    username: str = field(repr=False)
    password: str = field(default="", repr=False)
    private_key: str = field(default="", repr=False)  # in PEM
    passphrase: str = field(default="", repr=False)
    host_keys: tuple[str, ...]  # each `TYPE BASE64`; empty: any server is accepted

    def _details(self) -> list[str]:
        return [] if self.host_keys else ["host key unchecked"]


@dataclass(frozen=True, slots=True, kw_only=True)
class HttpsProxy(_Server):
    label: ClassVar[str] = "https"

    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    security: Tls = Tls()

    def _details(self) -> list[str]:
        return _unchecked(self.security)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuic(_Server):
    label: ClassVar[str] = "tuic"

    uuid: str = field(repr=False)
    password: str = field(repr=False)
    security: Tls = Tls()
    congestion: str = "cubic"  # or "new_reno" or "bbr"
    udp_relay: str = "native"  # or "quic"
    disable_sni: bool = False

    def _details(self) -> list[str]:
        return _unchecked(self.security)


@dataclass(frozen=True, slots=True, kw_only=True)
class SocksProxy(_Server):
    label: ClassVar[str] = "socks5"

    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class HttpProxy(_Server):
    label: ClassVar[str] = "http"

    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)


FramedNode = Vless | Vmess | Trojan
QuicNode = Hysteria1 | Hysteria2 | Tuic
# Spoken by an engine, not by Turnout.
EngineNode = FramedNode | Shadowsocks | QuicNode | AnyTls | Ssh | HttpsProxy
ChildNode = EngineNode | WireGuard  # WireGuard only when it cannot have a link
Node = EngineNode | SocksProxy | HttpProxy | WireGuard | Interface | Withdrawn


def security_of(node: Node) -> Tls | Reality | None:
    return node.security if isinstance(node, FramedNode | QuicNode | AnyTls | HttpsProxy) else None


def masks_of(node: Node) -> str:
    if isinstance(node, FramedNode):
        return node.framing.masks
    return node.masks if isinstance(node, Shadowsocks | Hysteria2) else ""


def lacks_udp(node: Node) -> bool:
    """Whether its protocol has no way to carry datagrams."""
    return isinstance(node, HttpProxy | HttpsProxy | Ssh)


def endpoint_of(node: Node) -> tuple[str, int] | None:
    """The host and port of a node that has one server."""
    return (node.host, node.port) if isinstance(node, _Server) else None


def uses_quic(node: Node) -> bool:
    if isinstance(node, FramedNode):
        only_h3 = isinstance(node.security, Tls) and node.security.alpn == ("h3",)
        return node.framing.kind == "quic" or (node.framing.kind == "xhttp" and only_h3)
    if isinstance(node, Shadowsocks):
        return node.plugin is not None and node.plugin.mode == "quic"
    return isinstance(node, QuicNode)


def uses_udp(node: Node) -> bool:
    """Whether the server is reached by UDP alone."""
    over_kcp = isinstance(node, FramedNode) and node.framing.kind == "kcp"
    return over_kcp or uses_quic(node) or isinstance(node, WireGuard)


def _unchecked(security: Tls | Reality) -> list[str]:
    return ["certificate unchecked"] if isinstance(security, Tls) and security.insecure else []
