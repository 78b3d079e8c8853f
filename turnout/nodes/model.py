"""Nodes as plain values that belong to no engine. Secrets stay out of every repr."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from turnout.core.addresses import show_endpoint
from turnout.nodes.wireguard import WireGuard

FramingKind = Literal["tcp", "ws", "grpc", "xhttp", "httpupgrade"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    label: ClassVar[str] = "TLS"

    server_name: str = ""  # empty: the framing's host, else the node's
    alpn: tuple[str, ...] = ()
    fingerprint: str = ""
    pinned_certificates: tuple[str, ...] = ()  # SHA-256, in hex
    verify_names: tuple[str, ...] = ()  # accepted in the certificate instead of `server_name`
    ech_config: str = ""  # an ECHConfigList, in base64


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
    path: str = field(default="", repr=False)  # or gRPC's service name
    mode: str = ""  # tcp: "" or "http" (a fake header); grpc: "" or "multi"; xhttp: its mode
    extra: str = field(default="", repr=False)  # xhttp's further settings, as JSON


@dataclass(frozen=True, slots=True, kw_only=True)
class _Server:
    label: ClassVar[str]

    host: str  # a canonical address, or a lower-case punycode name
    port: int

    def describe(self) -> str:
        """The protocol and the endpoint, safe to show."""
        details = ", ".join(self._details())
        summary = f"{self.label} {show_endpoint(self.host, self.port)}"
        return f"{summary} ({details})" if details else summary

    def _details(self) -> list[str]:
        return []


@dataclass(frozen=True, slots=True, kw_only=True)
class _FramedServer(_Server):
    security: Tls | Reality | None = None
    framing: Framing = Framing()

    def _details(self) -> list[str]:
        details = [self.security.label] if self.security else []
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Trojan(_FramedServer):
    label: ClassVar[str] = "trojan"

    password: str = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Shadowsocks(_Server):
    label: ClassVar[str] = "shadowsocks"

    cipher: str
    password: str = field(repr=False)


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
EngineNode = FramedNode | Shadowsocks  # spoken by an engine, not by Turnout itself
XrayNode = EngineNode | WireGuard  # WireGuard only when it cannot have a link
Node = EngineNode | SocksProxy | HttpProxy | WireGuard
