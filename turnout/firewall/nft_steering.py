"""The live table, which steers each flow and dies with the daemon.

A packet that nothing settles is queued for the daemon, and meets its hook again with the verdict
as its mark: direct, or ASK, which routes it into the TUN. The verdict is copied to the connection,
and later packets follow that. If another name at its address would not go direct, a direct flow's
hello is queued too.
"""

from turnout.core import marks
from turnout.firewall.nft_guard import (
    DHCP,
    DISCOVERY,
    FIRST_PACKET,
    FORWARDED_ANSWERS,
    HTTP_STARTS,
    PORT_53,
    QUIC_START,
    TCP_PAYLOADS,
    TO_STAND_INS,
    add_guard,
    add_lan_nat,
    add_sets,
    for_guests,
    for_vpn_clients,
    inbound_rules,
    into,
    to_sniffed_port,
)
from turnout.firewall.nft_late_answers import (
    add_was_direct,
    note_direct,
    note_revoked,
    revoke_late_answers,
)
from turnout.firewall.nft_queue import FIRST_PACKETS, HELLOS
from turnout.firewall.nft_text import (
    BARE_SYN,
    FAMILIES,
    FLOW_MARK,
    OWNED,
    PACKET_MARK,
    Table,
    address,
    any_mark,
    each_family,
    ends_type,
    link,
    listed,
    mark_map,
    set_flow_mark,
    set_packet_mark,
)
from turnout.firewall.policy import LIVE_TABLE, Capture, Policy, Steering

OWN_ZONE = 7420  # of conntrack
MAX_VISITORS = 262_144  # connections that reach a guest past this machine
CHECKED_DATAGRAMS = 32  # of a flow whose verdict holds for one socket alone
MAX_AWAITED = 65_536  # guests' connections whose hello has yet to begin

_NOT_UNICAST = "fib daddr type { local, broadcast, multicast, anycast }"
_ASK = f"{set_packet_mark(marks.ASK)} accept"
_JUDGE, _READ_HELLO = f"goto {FIRST_PACKETS.chain}", f"goto {HELLOS.chain}"
_ASKED = f"{PACKET_MARK} == {marks.ASK:#x}"
_ON_TRIAL = f"{FLOW_MARK} == {marks.TRIAL:#x}"
_MID_STREAM = "tcp flags & (syn | rst) == 0 accept"
_IS_DIRECT = f"ct mark & {marks.DIRECT_MASK:#x} == {marks.DIRECT:#x}"
_UNMARKED_DIRECT = f"{FLOW_MARK} == {marks.DIRECT:#x} {PACKET_MARK} == 0"
_OURS = f"{PACKET_MARK} {any_mark(*sorted(marks.ALL))}"
# A datagram is taken for DNS if its header counts one question at most, and few records.
_DNS = ("tcp dport 53", "udp dport 53 @th,96,64 & 0xfffeff00ff00ff00 == 0")
_VISIT = "IP saddr . tcp sport . IP daddr . tcp dport"
_OTHERS_MARK = f"meta mark & {~marks.MASK & 0xFFFFFFFF:#x} != 0"
# Tailscale's resolver answers for its own network, and its upstream queries are captured.
_OTHER_VPN_DNS = ("ip daddr 100.100.100.100", "ip6 daddr fd7a:115c:a1e0::53")


def live_table(policy: Policy, steering: Steering) -> Table:
    table = Table(LIVE_TABLE, flags=OWNED)
    add_sets(table, policy)
    if policy.direct_now is not None:
        table.ranges("direct", policy.direct_now)
    _add_visits(table)
    _add_first_syn(table, policy, steering)
    _add_hello_check(table, policy, steering)
    _add_output(table, policy, steering)
    _add_arrival(table, policy, steering)
    _add_steer(table, policy, steering)
    _add_redirection(table, policy, steering)
    _add_source_translation(table, policy, steering)
    add_guard(table, policy, enforced=steering.gateway or policy.kill_switch)
    return table


def _left_alone() -> list[str]:
    return [
        f"{_NOT_UNICAST} accept",
        "ip6 daddr fe80::/10 accept",
        *each_family("IP daddr @tun# accept"),
        *(f"{dns} accept" for dns in _DNS),
    ]


def _bypassing(verdict: str, if_learned: str) -> list[str]:
    """A socket has the TUN's address only if its family has no route, so it cannot go direct."""
    return [
        *each_family(f"IP daddr @direct# IP saddr != @tun# {verdict}"),
        *each_family(f"IP daddr @bypass# IP saddr != @tun# {if_learned}"),
    ]


def _is_one_armed(policy: Policy) -> bool:
    return not set(policy.guests.lan).isdisjoint(policy.guests.uplinks)


def _add_visits(table: Table) -> None:
    """Lets a guest answer a connection that the main router forwarded straight to it.

    Only the guest's half passes here, which conntrack cannot follow, so a set holds these instead.
    """
    for ip, version in FAMILIES:
        key, name = _VISIT.replace("IP", ip), f"visits{version}"
        definition = f"type {ends_type(version)}; flags dynamic; timeout 3h; size {MAX_VISITORS};"
        table.sets[name] = definition, []
        table.chain(
            f"visit{version}",
            f"{BARE_SYN} delete @{name} {{ {key} }} return",  # the guest's own, to be judged
            f"update @{name} {{ {key} }} notrack {set_packet_mark(marks.DIRECT)} accept",
        )


def _add_first_syn(table: Table, policy: Policy, steering: Steering) -> None:
    """A SYN is judged before it is tracked, so that its verdict can still choose its NAT."""
    active = steering.gateway and steering.offload
    asked = f"{_ASKED} {BARE_SYN} notrack accept"
    local = [
        asked,
        f"{_OURS} accept",
        *for_vpn_clients(policy, "accept"),
        *(
            [f"{match} {BARE_SYN} goto first_syn" for match in TO_STAND_INS]
            if steering.paused
            else [f"{BARE_SYN} goto first_syn"]
        ),
    ]
    table.chain(
        "early_output",
        _MID_STREAM,
        # Another socket may take a port that ours has just used, or the reverse. In a zone of
        # their own, our entries never match its packets. Replies are still found in the default.
        f"{PACKET_MARK} == {marks.SELF:#x} meta l4proto udp oifname != {link('lo')} "
        f"ct original zone set {OWN_ZONE}",
        # The refusal of an untracked SYN would be `invalid`, which other firewalls drop.
        f"{PACKET_MARK} == {marks.REPLY:#x} tcp flags == rst | ack notrack" if active else "",
        *(local if active else ()),
        hook="type route hook output priority -290;",
    )
    table.chain(
        "early_guest",
        asked,
        f"{PACKET_MARK} {any_mark(marks.PASSED, marks.UNCHECKED, marks.TRIAL)} accept",
        *each_family("IP daddr @guests# accept"),
        "goto first_syn",
    )
    judged = BARE_SYN if active else f"tcp dport 53 {BARE_SYN}"
    table.chain(
        "early_arrival",
        *(
            each_family(f"iifname @lan_links iifname @uplinks {_VISIT} @visits# jump visit#")
            if _is_one_armed(policy)
            else ()
        ),
        _MID_STREAM,
        *(for_guests(policy, f"{judged} goto early_guest") if steering.gateway else ()),
        hook="type filter hook prerouting priority -290;",
    )
    # It may turn out not to be DNS, so the daemon first notes how it would have left.
    table.chain(
        "port_53",
        f"{PACKET_MARK} == {marks.RESUME:#x} {set_packet_mark(0)} accept",
        f"fib daddr type unicast {_JUDGE}",
        "accept",
    )
    table.chain(
        "first_syn",
        "tcp dport 53 goto port_53",
        *(f"{match} {_JUDGE}" for match in TO_STAND_INS),
        *_bypassing("accept", "accept"),
        *_left_alone(),
        _JUDGE,
    )


def _add_hello_check(table: Table, policy: Policy, steering: Steering) -> None:
    """On a port that is not sniffed, only what begins like a hello visits the daemon."""
    table.chain("learned", "meta l4proto { tcp, udp } goto unchecked", "goto direct")
    # It stays unchecked, since one socket may begin many QUIC connections.
    table.chain(
        "unchecked_datagram",
        set_flow_mark(marks.UNCHECKED),
        f"{QUIC_START} {_READ_HELLO}",
        *_sending_direct(steering),
    )
    table.chain(
        "unchecked",
        "meta l4proto udp goto unchecked_datagram",
        *(
            f"{length} @th,{at},8 {test} 0x16 goto {chain}"
            for length, at in TCP_PAYLOADS
            for test, chain in (("==", "check"), ("!=", "other_payload"))
        ),
        f"{FLOW_MARK} != {marks.CHECKING:#x} {set_flow_mark(marks.UNCHECKED)}",
        *_sending_direct(steering),
    )
    # A full queue may have dropped the first segment, so the daemon is told which ones are not it.
    later_segment = (
        f"{FLOW_MARK} == {marks.CHECKING:#x} {set_packet_mark(marks.CHECKING)} {_READ_HELLO}"
    )
    table.chain(
        "other_payload",
        later_segment,
        "meta iif != 0 jump in_order",
        to_sniffed_port(policy, "goto check"),
        *(f"{start} goto check" for start in HTTP_STARTS),
        "goto direct",
    )
    table.chain(
        "check",
        later_segment,
        "meta iif != 0 jump in_order",
        f"{set_flow_mark(marks.CHECKING)} {_READ_HELLO}",
    )
    # A guest's first segment may be lost on its way here, and the rest says nothing without it.
    for name, key in (("awaited", "ct id"), ("first_bytes", "tcp sequence")):
        table.sets[name] = f"typeof {key}; flags dynamic, timeout; size {MAX_AWAITED};", []
    table.chain(
        "in_order",
        "ct id @awaited tcp sequence != @first_bytes drop",
        "delete @awaited { ct id } delete @first_bytes { tcp sequence }",
    )
    # Marked direct, a relayed connection's answers could leave by the uplink.
    still_relayed = f"{FLOW_MARK} == {marks.RELAY:#x} accept"
    # Without our mark again, the packet is routed as the sender's others are.
    table.chain(
        "passed",
        set_packet_mark(0),
        still_relayed,
        f"meta l4proto udp {FLOW_MARK} == {marks.UNCHECKED:#x} goto send_direct",
        "goto direct",
    )
    table.chain("send_direct", *_sending_direct(steering))
    table.chain("handed_off", set_packet_mark(0), still_relayed, "goto unchecked")


def _sending_direct(steering: Steering) -> list[str]:
    """The direct mark waits until after routing where it can.

    Another VPN's rules may compare the whole mark, and a changed mark makes the kernel route the
    packet a second time.
    """
    return [
        f"{_OTHERS_MARK} accept",
        f"meta iif 0 oifname != {link(steering.tun)} accept",
        f"{set_packet_mark(marks.DIRECT)} accept",
    ]


def _add_output(table: Table, policy: Policy, steering: Steering) -> None:
    verdicts = {marks.SELF: "own", marks.RELAY: "relay"}
    verdicts |= {each.mark: f"exit_{each.mark >> 24:x}" for each in policy.exits}
    well_routed = f"oifname != {link(steering.tun)}"
    table.chain("direct", set_flow_mark(marks.DIRECT), *_sending_direct(steering))
    for mark, chain in verdicts.items():
        table.chain(chain, set_flow_mark(mark), f"{set_packet_mark(mark)} accept")
    add_was_direct(table)
    table.chain("asked", *note_revoked(), f"meta l4proto udp {set_flow_mark(marks.ASK)}", "accept")
    table.chain("sniff", f"{set_flow_mark(marks.RELAY)} accept")
    verdicts |= {marks.SNIFF: "sniff", marks.DIRECT: "direct"}
    verdicts |= {marks.UNCHECKED: "handed_off", marks.PASSED: "passed"}
    unmarked = f"{_IS_DIRECT} {PACKET_MARK} == 0"
    table.chain(
        "routed",
        f"{unmarked} meta l4proto tcp {set_packet_mark(marks.DIRECT)} accept",
        f"{unmarked} {set_packet_mark(marks.DIRECT)}",
        f'{PACKET_MARK} == {marks.SELF:#x} oif "lo" accept',
        f"{_ON_TRIAL} {_JUDGE}",
        f"{_ASKED} {well_routed} {BARE_SYN} {_JUDGE}" if steering.offload else "",
        *_clamps(policy, "oifname"),
        # Not redirected, since the daemon is ahead of this table: it would go round for ever.
        f"{PACKET_MARK} {any_mark(marks.RELAY, marks.SNIFF)} fib daddr type != local drop",
        # It would show a host on the uplink's own link the way round us. No sysctl stops it.
        "icmpv6 type nd-redirect oifname @lan_links drop",
        hook="type filter hook postrouting priority -160;",
    )
    ports = listed(sorted(steering.listening_ports))
    # The report of a closed socket takes a moment, in which another program could use its port.
    table.sets["watched"] = "type inet_service; flags dynamic; timeout 3m; size 65536;", []
    judged = any_mark(marks.DIRECT, marks.UNCHECKED, marks.ASK, *(e.mark for e in policy.exits))
    released = *marks.JUDGED, marks.RESUME
    direct = any_mark(marks.DIRECT, marks.PASSED | marks.WATCHED, marks.UNCHECKED | marks.WATCHED)
    # A closed socket has no user. Its port may have been another's by the time of the look-up.
    table.chain(
        "if_open",
        f"meta skuid >= 0 meta mark set meta mark & {~marks.IF_OPEN & 0xFFFFFFFF:#x} return",
        f"{set_packet_mark(marks.ORPHANED)} {_JUDGE}",
    )
    table.chain(
        "datagram",
        f"{PACKET_MARK} == 0 udp sport @watched {FLOW_MARK} {judged} "
        f"ct original packets <= {CHECKED_DATAGRAMS} {set_packet_mark(marks.RESUME)} {_JUDGE}",
        f"{PACKET_MARK} {any_mark(*(mark | marks.WATCHED | marks.IF_OPEN for mark in released))} "
        "jump if_open",
        *note_direct(f"{PACKET_MARK} {direct}"),
        f"{PACKET_MARK} {any_mark(*(mark | marks.WATCHED for mark in released))} "
        f"update @watched {{ udp sport }} meta mark set meta mark & {marks.WATCHED - 1:#x}",
        # Its entry was deleted while it waited. It is judged anew, and then handed back for a copy.
        f"ct status dying {PACKET_MARK} == {marks.RESUME:#x} {set_flow_mark(marks.REVOKED)}",
        f"ct status dying {PACKET_MARK} {any_mark(*marks.JUDGED)} {_JUDGE}",
        f"{PACKET_MARK} == {marks.RESUME:#x} {set_packet_mark(0)}",
    )
    # Its packets keep their marks, by which the client may route them. A datagram leaves no verdict
    # behind, since another program may have the port next.
    table.chain(
        "vpn_client",
        f"meta l4proto udp {FLOW_MARK} == {marks.DIRECT:#x} {set_flow_mark(0)}",
        f"meta l4proto tcp {FLOW_MARK} {any_mark(0, marks.DIRECT)} {set_flow_mark(marks.SELF)}",
        "accept",
    )
    table.chain(
        "output",
        *for_vpn_clients(policy, f"{PACKET_MARK} == 0 goto vpn_client"),
        f"{PACKET_MARK} == {marks.SELF:#x} {FLOW_MARK} == {marks.SELF:#x} accept",
        "meta l4proto udp jump datagram" if steering.gateway else "",
        # Short cuts for flows that are settled. The rules after them would come to the same.
        f"{_UNMARKED_DIRECT} {well_routed} accept",
        f"{FLOW_MARK} == {marks.UNCHECKED:#x} {PACKET_MARK} == 0 {well_routed} "
        "meta l4proto udp @th,64,8 & 0x80 == 0 accept",
        f"{PACKET_MARK} == 0 {FLOW_MARK} {any_mark(marks.RELAY, marks.INBOUND, marks.DNS)} accept",
        f"{FLOW_MARK} == {marks.ASK:#x} {PACKET_MARK} == 0 ct direction original "
        f"meta l4proto {{ tcp, udp }} {_ASK}"
        if steering.gateway
        else "",
        f"{_ASKED} goto asked",
        # The guest must not hear that its trial was refused: a tunnel may yet take the flow.
        f"{_ON_TRIAL} drop",
        # A flow that the daemon answered: a later daemon must not take it for a direct one.
        f"{PACKET_MARK} == {marks.REPLY:#x} meta l4proto udp {FLOW_MARK} == 0 "
        f"{set_flow_mark(marks.ASK)}",
        # A tunnel's late answer. If the port has closed, an error would quote it in the clear.
        f"{PACKET_MARK} == {marks.REPLY:#x} meta l4proto udp {_IS_DIRECT} drop",
        f"{PACKET_MARK} == {marks.REPLY:#x} accept",
        # The client's next packet made a new connection before ours could: too late for NAT.
        *(
            f"{PACKET_MARK} == {each.mark:#x} {FLOW_MARK} != {each.mark:#x} "
            f"ct status confirmed {_ASK}"
            for each in policy.exits
        ),
        f"{PACKET_MARK} == {marks.DIRECT:#x} {FLOW_MARK} != {marks.DIRECT:#x} "
        f"meta l4proto udp ct status confirmed fib saddr type != local {_ASK}",
        f"{PACKET_MARK} {mark_map({mark: f'goto {chain}' for mark, chain in verdicts.items()})}",
        f"{FLOW_MARK} == 0 tcp sport {ports} tcp flags & syn == 0 "
        f"{set_flow_mark(marks.INBOUND)} accept"
        if steering.listening_ports
        else "",
        *(f"{rule} accept" for rule in DHCP + DISCOVERY),
        "goto steer",
        hook="type route hook output priority -150;",
    )


def _add_arrival(table: Table, policy: Policy, steering: Steering) -> None:
    visits = [
        f"ct state untracked {PACKET_MARK} == {marks.DIRECT:#x} accept",
        *each_family(
            "iifname @uplinks tcp flags & (syn | ack) == syn | ack ct state invalid "
            f"update @visits# {{ {_VISIT} }} {set_packet_mark(marks.DIRECT)} accept"
        ),
    ]
    table.chain(
        "trial",
        set_packet_mark(0),
        f"{FLOW_MARK} != {marks.DNS:#x} {set_flow_mark(marks.TRIAL)}",  # or it is a resent SYN
        "accept",
    )
    released = {marks.ASK: "goto asked", marks.TRIAL: "goto trial"}
    released |= {marks.PASSED: "goto passed", marks.UNCHECKED: "goto handed_off"}
    table.chain(
        "guest",
        f"{PACKET_MARK} {mark_map(released)}",
        "fib daddr type local return",
        *each_family("IP daddr @guests# accept"),
        *(visits if _is_one_armed(policy) else ()),
        "goto steer",
    )
    table.chain(
        "await_hello",
        *each_family("ct original IP saddr @guests# goto await_guest"),
    )
    table.chain(
        "await_guest",
        "add @first_bytes { tcp ackseq timeout 6m } add @awaited { ct id timeout 5m }",
    )
    table.chain(
        "arrive",
        f"{FLOW_MARK} == {marks.DIRECT:#x} ct direction reply accept",
        'iif "lo" accept',
        f"{FLOW_MARK} == {marks.UNCHECKED:#x} tcp flags & (syn | ack) == syn | ack "
        "ct direction reply jump await_hello",
        *_clamps(policy, "iifname"),
        f"iifname {link(steering.tun)} meta l4proto udp {FLOW_MARK} == 0 "
        f"{set_flow_mark(marks.ASK)} accept",
        f"iifname {link(steering.tun)} meta l4proto tcp ct direction reply {FLOW_MARK} == 0 "
        f"{set_flow_mark(marks.ASK)} accept",
        *for_guests(policy, "jump guest"),
        *revoke_late_answers(FIRST_PACKET),
        *inbound_rules(policy),
        hook="type filter hook prerouting priority -150;",
    )


def _add_steer(table: Table, policy: Policy, steering: Steering) -> None:
    followed = {marks.INBOUND: "accept", marks.RELAY: "accept", marks.DNS: "accept"}
    followed |= {marks.DIRECT: "goto direct", marks.SELF: "goto own"}
    followed |= dict.fromkeys((marks.UNCHECKED, marks.CHECKING), "goto unchecked")
    exits = {each.mark: f"goto exit_{each.mark >> 24:x}" for each in policy.exits}
    to_daemon = _JUDGE if steering.offload else _ASK
    proxied = f"{FLOW_MARK} == {marks.ASK:#x} {_ASK}"
    # Without offload too, since only in the queue can a datagram's socket be watched.
    watches = steering.gateway and steering.tests_owners
    table.chain(
        "steer",
        f"{FLOW_MARK} {mark_map(followed)}",
        # An error about an unjudged flow is not a flow. The guard keeps it from the outside.
        "ct state related ct direction reply meta l4proto { icmp, icmpv6 } accept",
        f"{FLOW_MARK} {mark_map(exits)}" if exits else "",
        "ct state related meta l4proto { icmp, icmpv6 } accept",
        # Replies from a published port, on a connection older than the daemon.
        f"{FLOW_MARK} == 0 ct status dnat ct direction reply {set_flow_mark(marks.INBOUND)} accept",
        *_left_alone(),
        # With the gateway just turned off, the guard drops what the TUN was carrying.
        proxied if steering.gateway else f"{FLOW_MARK} == {marks.ASK:#x} meta l4proto tcp accept",
        # Only the daemon knows where these lead, in a pause too.
        *(f"{match} meta iif 0 meta l4proto udp {_JUDGE}" for match in TO_STAND_INS if watches),
        *(f"{match} {to_daemon if steering.gateway else 'drop'}" for match in TO_STAND_INS),
        "meta iif 0 goto direct" if steering.paused else "",
        *(
            _bypassing("goto direct", "goto learned")
            if steering.offload or not steering.gateway
            else ()
        ),
        f"meta iif 0 meta l4proto udp {_JUDGE}" if watches else "",
        to_daemon if steering.gateway else "accept",
    )


def _add_redirection(table: Table, policy: Policy, steering: Steering) -> None:
    def to(capture: Capture, port: int) -> tuple[str, str]:
        if ":" in capture.address:
            return "meta nfproto ipv6", f"dnat ip6 to [{address(capture.address)}]:{port}"
        return "meta nfproto ipv4", f"dnat ip to {address(capture.address)}:{port}"

    table.chain(
        "capture_dns",
        *(
            f"{family} meta l4proto {{ tcp, udp }} {set_flow_mark(marks.DNS)} {dnat}"
            for family, dnat in (to(each, each.dns_port) for each in steering.captures)
        ),
    )
    ipv6_dns_ports = [each.dns_port for each in steering.captures if ":" in each.address]
    table.chain(
        "redirect_output",
        *(
            f"{PACKET_MARK} == {mark:#x} {family} meta l4proto tcp {dnat}"
            for each in steering.captures
            for mark, port in ((marks.RELAY, each.relay_port), (marks.SNIFF, each.sniff_port))
            for family, dnat in [to(each, port)]
        ),
        f"{PACKET_MARK} == {marks.DNS:#x} goto capture_dns",
        f"{_OURS} accept",
        *(f"{server} {PORT_53} oifname != @uplinks goto direct" for server in _OTHER_VPN_DNS),
        # A socket that asks a link-local server is tied to its link, and cannot reach the TUN.
        *(
            f"ip6 daddr fe80::/10 {PORT_53} {set_flow_mark(marks.DNS)} "
            f"dnat ip6 to ip6 saddr : {port}"
            for port in ipv6_dns_ports
        ),
        *(f"{dns} goto capture_dns" for dns in _DNS),
        hook="type nat hook output priority -110;",
    )
    # So that listener is on every address, IPv4 too, and only captured queries may reach it.
    table.chain(
        "shield_dns",
        f"{FLOW_MARK} == {marks.DIRECT:#x} ct direction reply accept",
        f"{_ON_TRIAL} drop",
        *(
            f"meta l4proto {{ tcp, udp }} th dport {port} {FLOW_MARK} != {marks.DNS:#x} drop"
            for port in ipv6_dns_ports
        ),
        # A host on any link can route a packet to the TUN's address.
        *(
            f"ip daddr {address(each.address)} meta l4proto {{ tcp, udp }} "
            f"th dport {each.dns_port} {FLOW_MARK} != {marks.DNS:#x} drop"
            for each in steering.captures
            if ":" not in each.address
        ),
        hook="type filter hook input priority 0;",
    )
    table.chain(
        "redirect_guests",
        # Unchanged, so that the machine's own redirection does not end the trial.
        *each_family(f"{_ON_TRIAL} tcp dport 53 dnat IP to IP daddr"),
        *(rule for dns in _DNS for rule in for_guests(policy, f"{dns} goto capture_dns")),
        hook="type nat hook prerouting priority -110;",
    )


def _add_source_translation(table: Table, policy: Policy, steering: Steering) -> None:
    resent = f"{PACKET_MARK} == {marks.DIRECT:#x} meta iif 0 fib saddr type != local"
    table.chain(
        "translate",
        # Keeps another table's masquerade from hiding a container behind the TUN's address.
        *each_family(f"oifname {link(steering.tun)} meta iif != 0 snat IP to IP saddr"),
        # The same for a guest's query that the daemon sent on, whose asker chooses its route.
        *each_family(f"{PACKET_MARK} == {marks.DNS:#x} snat IP to IP saddr"),
        *(f"{into(each)} masquerade" for each in policy.exits),
        *each_family("IP daddr @guests# accept"),
        *FORWARDED_ANSWERS,
        f"{resent} ip saddr @lan4 masquerade",
        f"{resent} ip daddr != @private4 masquerade",
        f"{resent} ip6 saddr fc00::/7 ip6 daddr != @private6 masquerade",
        # With one interface the router would answer a host itself, and we would see half a flow.
        "ip6 saddr @lan6 oifname @lan_links oifname @uplinks fib saddr type != local masquerade",
        hook="type nat hook postrouting priority 98;",
    )
    add_lan_nat(table, policy)  # as in the other table, which a flush of the ruleset removes


def _clamps(policy: Policy, direction: str) -> list[str]:
    """They have no chains of their own, since even an empty one costs every packet a call."""
    return [
        f"{direction} {link(each.link)} meta nfproto ipv{version} tcp flags & syn == syn "
        f"tcp option maxseg size > {each.mtu - headers} "
        f"tcp option maxseg size set {each.mtu - headers}"
        for each in policy.exits
        for version, headers in ((4, 40), (6, 60))
    ]
