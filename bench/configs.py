"""One `Setup`, written in each contender's own configuration language."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench.network import (
    DNS_PORT,
    HTTP_PORT,
    REDIRECT_PORT,
    SITE,
    SITE_NAME,
    SITES,
    SOCKS_NODE,
    SOCKS_PORT,
    VLESS_NODE,
    VLESS_PORT,
)
from bench.rules import Rule, write_geoip, write_geosite
from turnout.core.rules import NameIs

PEER_MARK = 255
_USER = "5783a3e7-e373-51cd-8642-c83782b807c5"
_LOOPBACK = "127.0.0.1"
_FAKE_ADDRESSES = "198.19.0.0/17"


@dataclass(frozen=True)
class Setup:
    rules: Sequence[Rule]
    default: str = "direct"
    gateway: bool = False
    offload: bool = True
    sniff: bool = False  # peers are spared each of these three unless the scenario needs it
    resolve: bool = False
    dns: bool = False
    http: bool = False  # the load comes by CONNECT, not SOCKS5
    vless: bool = False  # the node is VLESS, not SOCKS5
    stand_ins: bool = False  # names get stand-in addresses, which sing-box calls fake
    looked_up: str = ""  # a name that Turnout has answered for before the load begins
    # For scenarios that only Turnout runs: rules in its grammar, and the files that they name.
    first_rules: Sequence[str] = ()
    files: dict = field(default_factory=dict)

    @property
    def node(self) -> str:
        return VLESS_NODE if self.vless else SOCKS_NODE


def _ports(rule: Rule) -> str:
    return ",".join(f"{first}-{last}" for first, last in rule.ports)


def turnout(setup: Setup, folder: Path) -> dict:
    sites, networks, lines = {}, {}, list(setup.first_rules)
    for number, rule in enumerate(setup.rules):
        words = [*(str(NameIs(*name)) for name in rule.names[:1]), *rule.networks[:1]]
        if len(rule.names) > 1:
            sites[f"set{number}"], words = rule.names, [f"geosite:set{number}"]
        if len(rule.networks) > 1:
            networks[f"set{number}"], words = rule.networks, [f"geoip:set{number}"]
        words += [rule.ports and f"port:{_ports(rule)}", rule.app and f"app:{rule.app}"]
        lines.append(" ".join(filter(None, [*words, rule.transport, "->", rule.action])))
    vless = f"vless://{_USER}@{VLESS_NODE}:{VLESS_PORT}?security=none&type=tcp"
    mode = "inclusive" if setup.default == "direct" else "exclusive"
    config = {
        "version": 1,
        "proxy": {"socks_port": SOCKS_PORT, "http_port": setup.http and HTTP_PORT},
        "dns": {"port": DNS_PORT, "direct": [SITE], "tunnel": [SITE]},
        "gateway": {"enabled": setup.gateway, "offload": setup.offload},
        "nodes": {"node": vless if setup.vless else f"socks5://{SOCKS_NODE}:{SOCKS_PORT}"},
        "split_tunnel": {"mode": mode, "rules": lines},
    }
    if setup.stand_ins:
        config["dns"]["stand_ins"] = True
    if sites:
        config["geosite"] = str(write_geosite(folder / "geosite.dat", sites))
    if networks:
        config["geoip"] = str(write_geoip(folder / "geoip.dat", networks))
    return config | setup.files


def socks_node() -> dict:
    """A Turnout that serves as the others' SOCKS5 node."""
    return {
        "proxy": {"address": SOCKS_NODE, "http_port": False, "allow": ["198.18.0.0/16"]},
        "dns": {"port": False, "direct": [SITE], "tunnel": [SITE]},
        "split_tunnel": {"mode": "inclusive"},
    }


def vless_node() -> dict:
    inbound = {"protocol": "vless", "listen": VLESS_NODE, "port": VLESS_PORT}
    allowed = {"finalRules": [{"action": "allow", "ip": [SITES]}]}
    by_hosts = {"sockopt": {"domainStrategy": "UseIPv4"}}
    return {
        "log": {"loglevel": "error", "access": "none"},
        "inbounds": [inbound | {"settings": {"clients": [{"id": _USER}], "decryption": "none"}}],
        "dns": {"hosts": {f"domain:{SITE_NAME}": SITE}, "queryStrategy": "UseIPv4"},
        "outbounds": [{"protocol": "freedom", "settings": allowed, "streamSettings": by_hosts}],
    }


def sing_box(setup: Setup, capture: str) -> dict:
    inbounds = [{"type": "socks", "listen": _LOOPBACK, "listen_port": SOCKS_PORT}]
    route = {"rules": [], "final": setup.default}
    if setup.http:
        inbounds.insert(0, {"type": "http", "listen": _LOOPBACK, "listen_port": HTTP_PORT})
    if capture == "redirect":
        inbounds.insert(0, {"type": "redirect", "listen": _LOOPBACK, "listen_port": REDIRECT_PORT})
        route["default_mark"] = PEER_MARK
    if capture == "tun":
        tun = {"type": "tun", "address": ["172.19.0.1/30"], "stack": "system", "mtu": 65535}
        inbounds.insert(0, tun | {"auto_route": True, "route_address": [SITES, _FAKE_ADDRESSES]})
        route["default_interface"] = "eth0"
    if setup.dns:
        inbounds.insert(0, {"type": "direct", "listen": _LOOPBACK, "listen_port": DNS_PORT})
    dns = {"servers": [{"type": "udp", "server": SITE}], "strategy": "ipv4_only"}
    if setup.stand_ins:
        dns["servers"].append({"type": "fakeip", "tag": "fake", "inet4_range": _FAKE_ADDRESSES})
        dns["rules"] = [{"query_type": ["A", "AAAA"], "server": "fake"}]
        dns["servers"][0]["tag"] = route["default_domain_resolver"] = "real"
        route["rules"].append({"port": 53, "action": "hijack-dns"})
    steps = {"hijack-dns": setup.dns, "sniff": setup.sniff, "resolve": setup.resolve}
    route["rules"] += [{"action": step} for step, needed in steps.items() if needed]
    route["rules"] += map(_sing_box_rule, setup.rules)
    node = {"type": "socks", "server_port": SOCKS_PORT}
    if setup.vless:
        node = {"type": "vless", "server_port": VLESS_PORT, "uuid": _USER}
    node |= {"tag": "tunnel", "server": setup.node}
    return {
        "log": {"disabled": True},
        "dns": dns,
        "inbounds": inbounds,
        "outbounds": [{"type": "direct", "tag": "direct"}, node],
        "route": route,
    }


def _sing_box_rule(rule: Rule) -> dict:
    keys = {"full": "domain", "keyword": "domain_keyword", "regexp": "domain_regex"}
    written = {
        "ip_cidr": list(rule.networks),
        "port_range": [f"{first}:{last}" for first, last in rule.ports],
        "network": rule.transport,
        "process_name": rule.app,
    }
    for kind, value in rule.names:
        written.setdefault(keys.get(kind, "domain_suffix"), []).append(
            "." * (kind == "sub") + value
        )
    written |= {"action": "reject"} if rule.action == "block" else {"outbound": rule.action}
    return {key: value for key, value in written.items() if value}


def xray(setup: Setup, capture: str) -> dict:
    inbounds = [{"protocol": "socks", "listen": _LOOPBACK, "port": SOCKS_PORT}]
    door = {"protocol": "dokodemo-door", "listen": _LOOPBACK}
    sockets = {"domainStrategy": "UseIPv4"}
    if setup.http:
        inbounds.insert(0, {"protocol": "http", "listen": _LOOPBACK, "port": HTTP_PORT})
    if capture:
        sniffing = {"enabled": setup.sniff, "destOverride": ["tls", "http"], "routeOnly": True}
        settings = {"network": "tcp", "followRedirect": True}
        inbounds.append(door | {"port": REDIRECT_PORT, "settings": settings, "sniffing": sniffing})
        sockets["mark"] = PEER_MARK
    rules = [_xray_rule(rule) for rule in setup.rules]
    if setup.dns:
        settings = {"network": "udp", "address": SITE, "port": 53}
        inbounds.append(door | {"port": DNS_PORT, "settings": settings, "tag": "queries"})
        rules.insert(0, {"inboundTag": ["queries"], "outboundTag": "dns"})
    node = {
        "protocol": "socks",
        "settings": {"servers": [{"address": SOCKS_NODE, "port": SOCKS_PORT}]},
    }
    if setup.vless:
        users = [{"id": _USER, "encryption": "none"}]
        server = {"address": VLESS_NODE, "port": VLESS_PORT, "users": users}
        node = {"protocol": "vless", "settings": {"vnext": [server]}}
    outbounds = [
        {"tag": "direct", "protocol": "freedom", "streamSettings": {"sockopt": sockets}},
        {"tag": "tunnel", **node},
        {"tag": "block", "protocol": "blackhole"},
        {"tag": "dns", "protocol": "dns"},
    ]
    return {
        "log": {"loglevel": "none", "access": "none"},
        "dns": {"servers": [SITE], "queryStrategy": "UseIPv4"},
        "inbounds": inbounds,
        "outbounds": sorted(outbounds, key=lambda outbound: outbound["tag"] != setup.default),
        "routing": {"domainStrategy": "IPOnDemand" if setup.resolve else "AsIs", "rules": rules},
    }


def _xray_rule(rule: Rule) -> dict:
    def name(kind: str, value: str) -> str:
        if kind == "sub":
            return rf"regexp:\.{re.escape(value)}$"
        return f"{'domain' if kind == 'suffix' else kind}:{value}"

    written = {
        "domain": [name(*entry) for entry in rule.names],
        "ip": list(rule.networks),
        "port": _ports(rule),
        "network": rule.transport,
        "process": rule.app and [rule.app],
        "outboundTag": rule.action,
    }
    return {key: value for key, value in written.items() if value}


def dnsmasq() -> list[str]:
    return [
        *("--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=", "--log-facility=-"),
        *("--user=root", "--group="),  # a change of identity would let it outlive the harness
        *("--no-resolv", "--no-hosts", "--cache-size=10000", f"--server={SITE}"),
        *("--bind-interfaces", f"--listen-address={_LOOPBACK}", f"--port={DNS_PORT}"),
    ]


def conntrack_rule() -> str:
    """The least that any stateful firewall has."""
    return """table inet bench {
        chain in { type filter hook input priority 0; ct state invalid drop; }
    }
    """


def redirect_rule() -> str:
    return f"""table ip bench {{
        chain out {{
            type nat hook output priority -100
            ip daddr {SITES} meta l4proto tcp meta mark != {PEER_MARK} redirect to :{REDIRECT_PORT}
        }}
    }}
    """
