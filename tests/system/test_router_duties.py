"""Whatever a direct flow does without Turnout, it does with it."""

import socket

import pytest

from tests.hellos import quic_initials
from tests.lab.clients import Client, family_of, http_get, read_seen
from tests.lab.machine import need
from tests.lab.plan import HOST, LAN_HOST, NODES, ROUTER, Pair, Port

GATEWAY = {"offload": True, "lan": ["lan0"]}
SECOND, SECOND_ROUTER = Pair("10.9.0.2", "2001:db8:9::2"), Pair("10.9.0.1", "2001:db8:9::1")
# A name could change the route, so flows to ports 80 and 443 are sniffed and others handed off.
RULES = ("news.example",)
NOTHING = "nothing"


@pytest.fixture(autouse=True)
def echo_on_port_53(lab):
    to_echo = f"type nat hook prerouting priority 0; tcp dport 53 redirect to :{Port.ECHO};"
    lab.internet.run(need("nft"), f"table inet sites {{ chain echo {{ {to_echo} }}; }}")


def be_a_router(lab, forward=""):
    lab.host.sysctl("net/ipv4/ip_forward", 1)
    lab.host.sysctl("net/ipv6/conf/all/forwarding", 1)
    lab.host.run(
        need("nft"),
        f"""table inet own {{
            chain nat {{ type nat hook postrouting priority 100; iifname "lan0" masquerade; }}
            chain pass {{ type filter hook forward priority 0; {forward}
            }}
        }}""",
    )


def add_second_uplink(lab):
    lab.host.ip(f"link add wan2 up type veth peer name isp2 netns {lab.internet.name}")
    for machine, link, own in ((lab.internet, "isp2", SECOND_ROUTER), (lab.host, "wan2", SECOND)):
        machine.ip(
            f"link set {link} up",
            f"address add {own.v4}/30 dev {link}",
            f"address add {own.v6}/64 dev {link} nodad",
        )
    for router in SECOND_ROUTER:
        lab.host.ip(f"route add default via {router} table 100")
        lab.host.ip(f"route add default via {router} metric 2000")


def add_rule(lab, selector, version):
    lab.host.run("ip", f"-{version}", "rule", "add", "priority", "10000", *selector.split())


def sources(machine, address, prepare=lambda _socket: None, wait=5, without=None):
    """The source that the far end sees of each kind of flow."""

    def connected(kind, port):
        made = machine.socket(family_of(address), kind)
        made.settimeout(wait)
        prepare(made)
        made.connect((address, port))
        return made

    def stream():
        connection = connected(socket.SOCK_STREAM, Port.ECHO)
        connection.sendall(b"\n")
        return read_seen(connection).source

    def web():
        return http_get(connected(socket.SOCK_STREAM, Port.HTTP), "bank.example").source

    def not_dns():
        connection = connected(socket.SOCK_STREAM, 53)
        connection.sendall(b"SSH-2.0-x\r\n")
        return read_seen(connection).source

    def datagrams(port, payloads):
        sender = connected(socket.SOCK_DGRAM, port)
        for payload in payloads:
            sender.send(payload)
        return sender.recv(4096).split()[0].decode()

    probes = {
        "tcp": stream,
        "sniffed tcp": web,
        "port 53": not_dns,
        "udp": lambda: datagrams(Port.ECHO, [b"?"]),
        "quic": lambda: datagrams(Port.TLS, quic_initials("bank.example")),
    }
    probes.pop(without, None)
    found = {}
    for kind, probe in probes.items():
        try:
            found[kind] = probe()
        except OSError:
            found[kind] = NOTHING
    return found


def assert_unchanged(turnout, lab, machine, expected, **options):
    def seen():
        return [sources(machine, address, **options) for address in lab.site().addresses]

    before = seen()
    assert [set(each.values()) for each in before] == [{source} for source in expected]
    turnout.serve("gateway", *RULES, mode="inclusive", nodes=["socks"], gateway=GATEWAY)
    assert seen() == before


@pytest.mark.parametrize("selector", ["iif lan0", "from {}", "fwmark 7"])
def test_a_lan_host_keeps_its_second_uplink(turnout, lab, selector):
    add_second_uplink(lab)
    be_a_router(lab)
    marking = 'type filter hook prerouting priority mangle; iifname "lan0" meta mark set 7;'
    if "fwmark" in selector:
        lab.host.run("nft", f"table inet marks {{ chain mark_lan {{ {marking} }}; }}")
    for version, address in zip((4, 6), LAN_HOST, strict=True):
        add_rule(lab, f"{selector.format(address)} lookup 100", version)
    assert_unchanged(turnout, lab, lab.lan, SECOND)


@pytest.mark.parametrize("by", ["address", "link", "mark"])
def test_a_socket_keeps_its_second_uplink(turnout, lab, by):
    def prepare(made):
        if by == "address":
            made.bind((SECOND[made.family == socket.AF_INET6], 0))
        elif by == "link":
            made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"wan2")
        else:
            made.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 7)

    add_second_uplink(lab)
    for version, address in zip((4, 6), SECOND, strict=True):
        add_rule(lab, f"from {address} lookup 100", version)
        add_rule(lab, "fwmark 7 lookup 100", version)
    without = "port 53" if by == "link" else None  # such a socket cannot reach the resolver
    assert_unchanged(turnout, lab, lab.host, SECOND, prepare=prepare, without=without)


def test_a_tunnelled_connection_from_a_socket_that_is_bound_to_a_link_is_refused(turnout, lab):
    turnout.serve("gateway", nodes=["socks"], gateway=GATEWAY)
    site, bound = lab.site(), lab.host.socket(socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
    with pytest.raises(ConnectionRefusedError):
        bound.connect((site.v4, Port.ECHO))
    assert "bound to a link" in turnout("log") and not lab.wire.to(site.v4)


@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_a_device_that_may_not_use_the_uplink_gets_only_the_tunnel(turnout, lab, verdict):
    be_a_router(lab, f'iifname "lan0" oifname "eth0" {verdict};')
    assert_unchanged(turnout, lab, lab.lan, [NOTHING] * 2, wait=0.3)
    site, client = lab.site(), Client(lab.lan)
    with pytest.raises(ConnectionError):
        http_get(client.dial(site.v4, Port.HTTP), "bank.example")
    other = client.dial(site.v4, 53)
    other.sendall(b"SSH-2.0-x\r\n")
    with pytest.raises(ConnectionError):
        other.recv(1)
    client.resolver = site.v4, 53
    assert client.query("news.example", tcp=True).question
    assert not lab.wire.to(site.v4)
    assert http_get(client.dial(site.v4, Port.HTTP), "news.example").route == "socks"


def test_a_device_that_is_not_forwarded_at_all_gets_no_tunnel_either(turnout, lab):
    be_a_router(lab, f"ip saddr {LAN_HOST.v4} drop;")
    turnout.serve("gateway", "bank.example", nodes=["socks"], gateway=GATEWAY)
    site = lab.site()
    assert set(sources(lab.lan, site.v4, wait=1.2).values()) == {NOTHING}
    assert sources(lab.lan, site.v6)["tcp"] in NODES["socks"]


def test_such_a_device_gets_nothing_out_by_port_53_on_the_portable_path(turnout, lab):
    be_a_router(lab, f"ip saddr {LAN_HOST.v4} drop;")
    gateway = GATEWAY | {"offload": False}
    turnout.serve("gateway", *RULES, mode="inclusive", nodes=["socks"], gateway=gateway)
    site = lab.site()
    assert set(sources(lab.lan, site.v4, wait=0.3).values()) == {NOTHING}
    assert sources(lab.lan, site.v6)["port 53"] in HOST


@pytest.mark.parametrize(
    ("hook", "rule"),
    [
        ("postrouting priority 100", 'ip saddr {0} oifname != "lan0" masquerade'),  # as Docker's
        ("postrouting priority 100", 'ip6 saddr {1} oifname != "lan0" masquerade'),
        ("prerouting priority -100", 'iifname "lan0" tcp dport 53 redirect'),
    ],
)
def test_a_hosts_query_over_tcp_keeps_its_route_under_the_routers_nat(turnout, lab, hook, rule):
    chain = f"chain nat {{ type nat hook {hook}; {rule.format(*LAN_HOST)}; }}"
    lab.host.run(need("nft"), f"table inet own {{ {chain}; }}")
    rules = (f"from:{address}" for address in LAN_HOST)
    turnout.serve("gateway", *rules, mode="inclusive", nodes=["socks"], gateway=GATEWAY)
    client = Client(lab.lan)
    for number, server in enumerate(lab.site().addresses):
        client.resolver, site = (server, 53), lab.site(f"site{number}.example")
        assert client.query(site.name, tcp=True).answer
        assert lab.dns.routes(site.name) == {"socks"}
    resent = lab.lan.run("nstat", "--ignore", "--noupdate", "TcpExtTCPSynRetrans")
    assert "SynRetrans" not in resent


def test_the_routers_mss_clamp_applies(turnout, lab):
    site = lab.site()
    be_a_router(lab, "tcp flags syn tcp option maxseg size set 1000;")
    server = lab.internet.socket(socket.AF_INET)
    server.bind((site.v4, 9000))
    server.listen()

    def segment_size():
        with Client(lab.lan).dial(site.v4, 9000), server.accept()[0] as accepted:
            return accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)

    before = segment_size()
    turnout.serve("gateway", *RULES, mode="inclusive", nodes=["socks"], gateway=GATEWAY)
    assert segment_size() == before <= 1000


def test_an_ipv6_default_route_that_names_its_source(turnout, lab):
    lab.host.run("ip", "-6", "route", "del", "default")
    lab.host.ip(f"route add default from {HOST.v6}/128 via {ROUTER.v6}")
    lab.host.ip("address flush dev lan0")  # so that the kernel has one source to pick
    assert_unchanged(turnout, lab, lab.host, HOST)
    assert Client(lab.host).https(lab.site().v6, "news.example").route == "socks"


def test_the_routers_own_source_nat_comes_first(turnout, lab):
    lab.host.ip("address add 192.0.2.101/24 dev eth0")
    nat = 'type nat hook postrouting priority 100; iifname "lan0" snat to 192.0.2.101;'
    lab.host.run(need("nft"), f"table ip own {{ chain nat {{ {nat} }}; }}")
    turnout.serve("gateway", *RULES, mode="inclusive", nodes=["socks"], gateway=GATEWAY)
    assert Client(lab.lan).route(lab.site().v4) == "192.0.2.101"


def test_the_lan_is_still_masqueraded_while_a_flush_is_unrepaired(turnout, lab):
    site = lab.site()
    turnout.serve("gateway", site.v4, nodes=["socks"], gateway=GATEWAY)
    with turnout.frozen():
        lab.host.run("nft", "flush ruleset")
        assert Client(lab.lan).datagrams().route(site.v4) == "direct"
