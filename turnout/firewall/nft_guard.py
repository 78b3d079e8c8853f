"""The chains that both tables hold: what may leave, what is inbound, and NAT for the LAN."""

from turnout.core import marks, stand_ins
from turnout.core.addresses import WIREGUARD_PORT
from turnout.core.protocols import Exit
from turnout.firewall.nft_late_answers import (
    add_was_direct,
    note_direct,
    note_revoked,
    revoke_late_answers,
)
from turnout.firewall.nft_text import (
    BARE_SYN,
    FAMILIES,
    FLOW_MARK,
    PACKET_MARK,
    Table,
    address,
    any_mark,
    each_family,
    link,
    listed,
    set_flow_mark,
)
from turnout.firewall.policy import PERSISTENT_TABLE, Policy

MAX_LEARNED = 524_288
LEARNED_SETS = ("bypass", "withheld")
FIRST_PACKET = "ct status & confirmed == 0"
DHCP = ("udp sport 68 udp dport 67", "udp sport 67 udp dport 68")
DISCOVERY = (
    "icmpv6 type { nd-router-solicit, nd-router-advert, nd-neighbor-solicit, nd-neighbor-advert, "
    "nd-redirect } ip6 hoplimit 255",
    "ip6 daddr ff02::/16 icmpv6 type { mld-listener-report, mld-listener-done, "
    "mld2-listener-report }",
    "ip daddr 224.0.0.0/4 meta l4proto igmp",
    "ip6 daddr { fe80::/10, ff02::1:2, ff05::1:3 } udp sport { 546, 547 } udp dport { 546, 547 }",
)
TO_STAND_INS = (f"ip daddr {stand_ins.IPV4}", f"ip6 daddr {stand_ins.IPV6}")
PORT_53 = "meta l4proto { tcp, udp } th dport 53"
_DNS_ANSWER = "@th,80,32 & 0xf800fffe == 0x80000000"  # to a plain query, of one question at most
# With one interface, a datagram from a server's port, WireGuard's too, may answer one that the main
# router forwarded straight to its host. The router knows it only by that host's address.
FORWARDED_ANSWERS = each_family(
    f"udp sport {{ 0-32767, {WIREGUARD_PORT} }} IP saddr @routers_lan# "
    "iifname @uplinks oifname @lan_links accept"
)
# A long header of version 1 or 2.
QUIC_START = "meta l4proto udp @th,64,8 & 0xc0 == 0xc0 @th,72,32 { 0x1, 0x6b3343cf }"
_HTTP_METHODS = b"GET ", b"HEAD", b"POST", b"PUT ", b"PATC", b"DELE", b"OPTI", b"CONN", b"PROP"
# For each length of a TCP header, the usual first: its match, and the payload's first bit.
TCP_PAYLOADS = [(f"tcp doff {words}", words * 32) for words in (8, 5, 6, 7, *range(9, 16))]
# By the first four bytes, for each length of a TCP header.
HTTP_STARTS = [
    f"{length} @th,{at},32 {listed('0x' + method.hex() for method in _HTTP_METHODS)}"
    for length, at in TCP_PAYLOADS
]


def to_sniffed_port(policy: Policy, verdict: str) -> str:
    if (ports := policy.sniffed_ports) is None:
        return f"meta l4proto tcp {verdict}"
    return f"tcp dport {listed(sorted(ports))} {verdict}" if ports else ""


def persistent_table(policy: Policy) -> Table:
    table = Table(PERSISTENT_TABLE)
    add_sets(table, policy)
    # After the live table's chain, which knows more.
    table.chain("arrive", *inbound_rules(policy), hook="type filter hook prerouting priority -149;")
    add_was_direct(table)
    # Ahead of the live table, which may revoke a direct verdict and give the next in one pass.
    table.chain(
        "was_direct",
        *note_revoked(),
        *note_direct(f"ct mark & {marks.DIRECT_MASK:#x} == {marks.DIRECT:#x}"),
        hook="type filter hook output priority -151;",
    )
    table.chain(
        "late_answers",
        *revoke_late_answers(f"{FLOW_MARK} == {marks.INBOUND:#x} {FIRST_PACKET}"),
        hook="type filter hook prerouting priority -148;",
    )
    add_guard(table, policy, enforced=policy.kill_switch)
    stranger = f"{FLOW_MARK} == {marks.INBOUND:#x} ct status & dnat == 0 iifname @uplinks"
    passing = "iifname != @lan_links iifname @uplinks oifname @uplinks"
    table.chain(
        "forward",
        *(
            f"meta nfproto ipv{version:d} {unwanted} drop"
            for version in policy.guests.sealed
            for unwanted in (stranger, passing)
        ),
        hook="type filter hook forward priority 0;",
    )
    add_lan_nat(table, policy)
    return table


def add_sets(table: Table, policy: Policy) -> None:
    guests = policy.guests
    table.ranges("direct", policy.direct)
    table.ranges("private", policy.private)
    table.networks("lan", guests.lan_networks)
    table.networks("routers_lan", guests.router_networks)
    table.networks("guests", guests.lan_networks + guests.bridge_networks)
    captures = policy.steering.captures if policy.steering else ()
    table.networks("tun", [capture.network for capture in captures])
    for name in LEARNED_SETS:
        for _, version in FAMILIES:
            definition = f"type ipv{version}_addr; flags timeout; size {MAX_LEARNED};"
            table.sets[name + version] = definition, []
    table.sets["lan_links"] = "type ifname;", [link(name) for name in guests.lan]
    table.sets["uplinks"] = "type ifname;", [link(name) for name in guests.uplinks]


def for_guests(policy: Policy, rule: str) -> list[str]:
    """Bridges are matched by kind, so that one made a moment ago is covered."""
    rules = [f"iifname @lan_links {rule}"]
    if policy.guests.bridges:
        rules.append(f'meta iifkind "bridge" iifname != @uplinks {rule}')
    return rules


def for_vpn_clients(policy: Policy, verdict: str) -> list[str]:
    """Their DNS is captured like any other program's."""
    rules = []
    for each in policy.vpn_clients:
        ip, transport = "ip6" if each.is_ipv6 else "ip", each.transport
        rule = f"meta nfproto ipv{6 if each.is_ipv6 else 4} {transport} sport {each.port:d}"
        if each.source:
            rule += f" {ip} saddr {address(each.source)}"
        if each.peer:
            rule += f" {ip} daddr {address(each.peer[0])} {transport} dport {each.peer[1]:d}"
        sender = "fib saddr type local" if each.uid is None else f"meta skuid {each.uid:d}"
        rules.append(f"{rule} {transport} dport != 53 {sender} {verdict}")
    return sorted(rules)


def into(each: Exit) -> str:
    """Matches what a node sends into its link."""
    return f"oifname {link(each.link)}" + f" {FLOW_MARK} == {each.mark:#x}" * each.is_foreign


def inbound_rules(policy: Policy) -> list[str]:
    """Conntrack takes whoever speaks first for the initiator, so only a true opening counts."""
    inbound = f"{set_flow_mark(marks.INBOUND)} accept"
    old_ports = policy.steering.client_udp_ports if policy.steering else ()
    return [
        'iifname "lo" accept',
        f"{FLOW_MARK} != 0 accept",
        *([f"iifname {link(policy.steering.tun)} accept"] if policy.steering else []),
        *(
            f"iifname {link(each.link)} {FIRST_PACKET} {set_flow_mark(each.mark)} accept"
            for each in policy.exits
            if not each.is_foreign
        ),
        *for_guests(policy, "fib daddr type != local accept"),
        *([f"udp dport {listed(sorted(old_ports))} accept"] if old_ports else []),
        f"{FIRST_PACKET} {BARE_SYN} {inbound}",
        # A late DNS answer. Taken for a request, it would let queries from its port out as replies.
        # Even unmarked, its entry would keep them from being captured.
        f"{FIRST_PACKET} udp sport 53 udp dport >= 1024 {_DNS_ANSWER} fib daddr type local drop",
        "udp sport 53 udp dport >= 1024 accept",
        f"{FIRST_PACKET} meta l4proto udp {inbound}",
        f"{FIRST_PACKET} icmp type echo-request {inbound}",
        f"{FIRST_PACKET} icmpv6 type echo-request {inbound}",
    ]


def add_guard(table: Table, policy: Policy, enforced: bool) -> None:
    """In postrouting, since only there is the link known that a marked packet was rerouted to."""
    tunnels = ["lo", *(each.link for each in policy.exits if not each.is_foreign)]
    if policy.steering:
        tunnels.append(policy.steering.tun)
    answered = marks.RELAY, marks.DNS, *(each.mark for each in policy.exits)
    carried = marks.DIRECT, marks.UNCHECKED, marks.CHECKING
    is_answer = f"{FLOW_MARK} {any_mark(*answered)} ct direction reply"
    rules = [
        f"{PACKET_MARK} == {marks.DIRECT:#x} accept",  # first, since it is the busiest
        # An answer whose client has no route would be taken for a new flow, and sent to the world.
        *([f"oifname {link(policy.steering.tun)} {is_answer} drop"] if policy.steering else []),
        f"oifname {listed(map(link, tunnels))} accept",
        *(f"{into(each)} accept" for each in policy.exits if each.is_foreign),
        # A dead daemon's sockets go on sending what they hold, and the TUN's route has gone.
        *each_family("IP daddr @tun# counter drop"),
        *each_family("IP saddr @tun# counter drop"),
        *(f"{match} counter drop" for match in TO_STAND_INS),
        f"{PACKET_MARK} == {marks.SELF:#x} accept",
        *for_vpn_clients(policy, "accept"),
        f"{PACKET_MARK} == {marks.REPLY:#x} goto answer",
        f"{FLOW_MARK} == {marks.INBOUND:#x} accept",
        f"{FLOW_MARK} {any_mark(*carried, marks.SELF)} ct direction reply accept",
        f"{FLOW_MARK} {any_mark(*answered, marks.ASK)} ct direction reply goto answer",
        *([f"iifname {link(policy.steering.tun)} goto answer"] if policy.steering else []),
        f"{FLOW_MARK} {any_mark(marks.RELAY, marks.DNS)} drop",
        # The kernel's own adverts seem to come from a guest's link. None can have been forwarded.
        f"{DISCOVERY[0]} accept",
        *for_guests(policy, "goto unjudged"),
        "meta iif != 0 accept",
        *(f"{rule} accept" for rule in DHCP + DISCOVERY),
        # What this machine, as their router, tells its guests.
        *each_family("IP daddr @guests# ct state related ct direction reply accept"),
        "goto unjudged",
    ]
    table.chain(
        "guard", *(rules if enforced else ()), hook="type filter hook postrouting priority 200;"
    )
    # What comes back from a tunnel is for a client. If that was this machine, at an address that it
    # has lost since, the packet would take the default route, in the clear.
    table.chain(
        "answer",
        "oifname @lan_links accept",
        'meta oifkind "bridge" oifname != @uplinks accept',
        "counter drop",
    )
    table.chain(
        "unjudged",
        f"{PORT_53} counter drop",
        # A flow that was tunnelled stays in, even if its address has entered a table since.
        f"{FLOW_MARK} == {marks.ASK:#x} counter drop",
        f"ct mark & {marks.EXITS_MASK:#x} == {marks.EXITS[0]:#x} counter drop",
        *each_family("IP daddr @withheld# counter drop"),
        *each_family("IP daddr @private# accept"),
        *each_family("IP daddr @direct# accept"),
        *each_family("IP daddr @bypass# goto bypassed"),
        "counter drop",
    )
    # The address may serve a tunnelled name too, so a hello waits for a daemon to read it.
    table.chain(
        "bypassed",
        f"{FLOW_MARK} == {marks.DIRECT:#x} accept",
        f"{FLOW_MARK} == {marks.CHECKING:#x} counter drop",
        to_sniffed_port(policy, "counter drop"),
        f"{QUIC_START} counter drop",
        *(
            f"{length} @th,{at},16 0x1603 @th,{at + 40},8 0x1 {set_flow_mark(marks.CHECKING)} drop"
            for length, at in TCP_PAYLOADS
        ),
        *(f"{start} {set_flow_mark(marks.CHECKING)} drop" for start in HTTP_STARTS),
        "accept",
    )


def add_lan_nat(table: Table, policy: Policy) -> None:
    """Masquerades the LAN, unless the machine's own NAT rules, which come first, have done so."""
    table.chain("lan_nat", *_lan_nat(policy), hook="type nat hook postrouting priority 101;")


def _lan_nat(policy: Policy) -> list[str]:
    if not policy.guests.lan:
        return []
    return [
        f"{FLOW_MARK} == {marks.INBOUND:#x} accept",
        *([f"oifname {link(policy.steering.tun)} accept"] if policy.steering else []),
        *each_family("IP daddr @guests# accept"),
        *FORWARDED_ANSWERS,
        "iifname @lan_links meta nfproto ipv4 masquerade",
        "iifname @lan_links ip6 saddr fc00::/7 masquerade",
    ]
