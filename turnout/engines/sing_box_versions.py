"""The first version of sing-box that honours each setting.

sing-box refuses a key that it does not know, and with it the whole config. The settings were
checked against `option/` in the source of 1.12.0, and are still loaded by 1.14.4.
"""

from typing import Final

from turnout.engines.common import Json
from turnout.engines.versions import Need, VersionTable

# 1.12.0 brought the form of DNS servers that every config of ours has.
_OLDEST: Final = """
    top: log dns inbounds outbounds endpoints route; log: level;
    dns: servers rules final reverse_mapping;
    servers: tag server server_port detour path tls domain_resolver
        type=hosts type=local type=udp type=tcp type=tls type=https;
    inbounds: tag listen listen_port users routing_mark address auto_route strict_route
        type=socks type=http type=direct type=tun;
    users: username password;
    outbounds: tag server server_port server_ports hop_interval bind_interface username password
        uuid flow security alter_id method plugin plugin_opts packet_encoding obfs
        congestion_control udp_relay_mode transport tls outbounds url interval idle_timeout
        type=direct type=urltest type=socks type=http type=vless type=vmess type=trojan
        type=shadowsocks type=hysteria2 type=tuic;
    obfs: type=salamander password;
    transport: host path headers=* service_name max_early_data early_data_header_name
        type=ws type=httpupgrade type=grpc type=http type=quic;
    tls: enabled server_name insecure alpn disable_sni utls reality;
    utls: enabled fingerprint; reality: enabled public_key short_id;
    endpoints: type=wireguard tag private_key address mtu peers bind_interface;
    peers: address port public_key pre_shared_key allowed_ips persistent_keepalive_interval
        reserved;
    route: rules rule_set final default_mark default_domain_resolver auto_detect_interface;
    default_domain_resolver: server; rule_set: type=inline tag rules;
    rules: type=logical mode rules invert inbound auth_user network port port_range ip_cidr
        source_ip_cidr domain domain_suffix domain_keyword domain_regex rule_set query_type user
        user_id process_name process_path process_path_regex package_name outbound server
        udp_timeout no_drop strategy rcode action=reject action=sniff action=resolve
        action=hijack-dns action=predefined
"""
_TABLE: Final = VersionTable(
    (
        ("1.12.0", "", _OLDEST),
        ("1.12.0", "ECH", "tls: ech; ech: enabled config"),
        ("1.14.0", "gecko", "obfs: type=gecko"),
    )
)


def needs(config: Json) -> set[Need]:
    return _TABLE.needs(config)
