"""A real Xray server on loopback, with an inbound and a share link for each kind of node."""

import base64
import datetime
import json
import socket
import ssl
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, x25519

from turnout.upstream.engine.xray_child import find_xray

NAME = "node.test"
USER_ID = "5783a3e7-e373-51cd-8642-c83782b807c5"
PASSWORD = "pass/word+1"
KEY_2022 = base64.b64encode(b"\xfb\xff" * 8).decode()

# name: protocol, security, transport
KINDS = {
    "reality-vision": ("vless", "reality", "tcp"),
    "reality-grpc": ("vless", "reality", "grpc"),
    "reality-xhttp": ("vless", "reality", "xhttp"),
    "tls-vision": ("vless", "tls", "tcp"),
    "vless": ("vless", "none", "tcp"),
    "vless-ws": ("vless", "tls", "ws"),
    "vless-grpc": ("vless", "tls", "grpc"),
    "vless-xhttp": ("vless", "tls", "xhttp"),
    "vless-httpupgrade": ("vless", "tls", "httpupgrade"),
    "vmess": ("vmess", "none", "tcp"),
    "vmess-ws": ("vmess", "none", "ws"),
    "trojan": ("trojan", "tls", "tcp"),
    "ss": ("shadowsocks", "none", "tcp"),
    "ss-2022": ("shadowsocks", "none", "tcp"),
}


@contextmanager
def xray_server(folder: Path) -> Iterator[dict[str, str]]:
    """Yields a link for each of `KINDS`. Their host is `NAME`, which stands for 127.0.0.1.

    The server knows one destination by name, `site.test`, which is 127.0.0.1 too.
    """
    certificate, pin = _write_certificate(folder)
    key = x25519.X25519PrivateKey.generate()
    with _cover_site(certificate) as cover_port:
        files = {"certificateFile": str(certificate), "keyFile": str(certificate)}
        reality = {
            "target": f"127.0.0.1:{cover_port}",
            "serverNames": [NAME],
            "privateKey": _base64url(key.private_bytes_raw()),
            "shortIds": ["ab12"],
        }
        public_key = _base64url(key.public_key().public_bytes_raw())
        securities = {
            "none": ({}, ""),
            "tls": ({"tlsSettings": {"certificates": [files]}}, f"&pcs={pin}"),
            "reality": ({"realitySettings": reality}, f"&sid=ab12&pbk={public_key}"),
        }
        inbounds, links = [], {}
        for name, port in zip(KINDS, _free_ports(len(KINDS)), strict=True):
            inbound, links[name] = _inbound(name, port, *securities[KINDS[name][1]])
            inbounds.append(inbound)
        freedom = {
            "protocol": "freedom",
            "settings": {"finalRules": [{"action": "allow", "ip": ["127.0.0.0/8", "::1"]}]},
            "streamSettings": {"sockopt": {"domainStrategy": "ForceIP"}},
        }
        config = {
            "log": {"loglevel": "warning", "access": "none"},
            "dns": {"hosts": {"site.test": "127.0.0.1"}, "servers": ["127.0.0.1"]},
            "inbounds": inbounds,
            "outbounds": [freedom],
        }
        with _running(config, folder / "server.log"):
            yield links


def _inbound(name: str, port: int, security_settings: dict, query: str) -> tuple[dict, str]:
    protocol, security, transport = KINDS[name]
    stream = {"network": transport, "security": security, **security_settings}
    query = f"security={security}&type={transport}{query}"
    if transport == "grpc":
        stream["grpcSettings"] = {"serviceName": "way"}
        query += "&serviceName=way"
    elif transport != "tcp":
        stream[f"{transport}Settings"] = {"path": "/way", "host": NAME}
        query += "&path=%2Fway"
    if protocol == "vless":
        flow = "xtls-rprx-vision" if "vision" in name else ""
        settings = {"clients": [{"id": USER_ID, "flow": flow}], "decryption": "none"}
        link = f"vless://{USER_ID}@{NAME}:{port}?{query}&flow={flow}"
    elif protocol == "vmess":
        settings = {"clients": [{"id": USER_ID}]}
        fields = {"add": NAME, "port": port, "id": USER_ID, "net": transport, "path": "/way"}
        link = f"vmess://{_base64url(json.dumps(fields).encode())}"
    elif protocol == "trojan":
        settings = {"clients": [{"password": PASSWORD}]}
        link = f"trojan://{quote(PASSWORD)}@{NAME}:{port}?{query}"
    else:
        method, password = "chacha20-ietf-poly1305", PASSWORD
        if "2022" in name:
            method, password = "2022-blake3-aes-128-gcm", KEY_2022
        settings = {"method": method, "password": password, "network": "tcp,udp"}
        link = f"ss://{method}:{password}@{NAME}:{port}"
    inbound = {"protocol": protocol, "listen": "127.0.0.1", "port": port, "settings": settings}
    return inbound | {"streamSettings": stream}, link


@contextmanager
def _running(config: dict, log: Path) -> Iterator[None]:
    with log.open("wb") as output:
        process = subprocess.Popen(find_xray(), stdin=subprocess.PIPE, stdout=output, stderr=output)
    try:
        with process.stdin:
            process.stdin.write(json.dumps(config).encode())
        deadline = time.monotonic() + 30
        while " started" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def _cover_site(certificate: Path) -> Iterator[int]:
    """The TLS 1.3 site whose handshake REALITY borrows."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    context.set_alpn_protocols(["h2", "http/1.1"])

    def greet(client: socket.socket) -> None:
        client.settimeout(1)
        with suppress(OSError), client, context.wrap_socket(client, server_side=True) as tls:
            tls.recv(1)

    def serve() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=greet, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _write_certificate(folder: Path) -> tuple[Path, str]:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, NAME)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path = folder / "server.pem"
    path.write_bytes(certificate.public_bytes(pem) + secret)
    return path, certificate.fingerprint(hashes.SHA256()).hex()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in held]


def _base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
