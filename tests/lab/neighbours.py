"""What shares a machine or a link with Turnout: containers, another VPN, a firewall, peers."""

import socket

from tests.lab.clients import family_of, read_exactly
from tests.lab.machine import Machine, need
from tests.lab.plan import LAN_GATEWAY, ROUTER, Pair
from tests.waiting import eventually

BRIDGE = Pair("172.17.0.1", "fd00:17::1")
CONTAINER = Pair("172.17.0.2", "fd00:17::2")
PUBLISHED_PORT, CONTAINER_PORT = 8000, 80
MESH_SELF, MESH_PEER, MESH_RESOLVER = "100.70.0.1", "100.70.0.2", "100.100.100.100"
MESH_MARK = 0x80000


def load_rules(machine, script):
    machine.run(need("nft"), "-f", "-", stdin=script)


def add_machine(lab, role):
    return Machine(f"turnout-{lab.tag}-{role}", lab.folder, lab.exits)


def add_device(lab, address, mac="02:00:00:00:50:77"):
    """A second host on the LAN, with a MAC of its own."""
    device = add_machine(lab, "dev")
    lab.lan.ip(
        f"link add link eth0 name second0 address {mac} type macvlan mode bridge",
        f"link set second0 netns {device.name}",
    )
    device.ip(
        "link set lo up",
        "link set second0 up",
        f"address add {address}/24 dev second0",
        f"route add default via {LAN_GATEWAY.v4}",
    )
    return device


def wait_for_link(machine, name):
    eventually(lambda: "state UP" in machine.run("ip", "link", "show", name), f"{name} is up")


def add_container(lab):
    """A bridge with Docker's masquerade, published port and default-deny forwarding."""
    container = add_machine(lab, "box")
    lab.host.sysctl("net/ipv4/ip_forward", 1)
    lab.host.sysctl("net/ipv6/conf/all/forwarding", 1)
    lab.host.ip(
        "link add docker0 type bridge mcast_snooping 0",
        f"link add veth0 type veth peer name eth0 netns {container.name}",
        "link set veth0 master docker0 up",
        "link set docker0 up",
        f"address add {BRIDGE.v4}/16 dev docker0",
        f"address add {BRIDGE.v6}/64 dev docker0 nodad",
    )
    container.ip(
        "link set lo up",
        "link set eth0 up",
        f"address add {CONTAINER.v4}/16 dev eth0",
        f"address add {CONTAINER.v6}/64 dev eth0 nodad",
        *(f"route add default via {address}" for address in BRIDGE),
    )
    publish = f"tcp dport {PUBLISHED_PORT} dnat ip to {CONTAINER.v4}:{CONTAINER_PORT}"
    load_rules(
        lab.host,
        f"""table inet docker {{
            chain publish {{
                type nat hook prerouting priority dstnat
                fib daddr type local {publish}
            }}
            chain hide {{
                type nat hook postrouting priority srcnat
                ip saddr 172.17.0.0/16 oifname != "docker0" masquerade
                ip6 saddr fd00:17::/64 oifname != "docker0" masquerade
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop
                iifname "docker0" accept
                oifname "docker0" ct state established,related accept
                oifname "docker0" ct status dnat accept
            }}
        }}
        """,
    )
    for machine, link in ((container, "eth0"), (lab.host, "veth0"), (lab.host, "docker0")):
        wait_for_link(machine, link)
    return container


def add_mesh(lab):
    """Tailscale's rules, table and filter. The peer, which is also its resolver, is `internet`."""
    lab.host.sysctl("net/ipv4/conf/all/src_valid_mark", 1)
    marked = f"fwmark {MESH_MARK:#x}/0xff0000"
    lab.host.ip(
        f"link add mesh0 type veth peer name mesh0 netns {lab.internet.name}",
        "link set mesh0 up",
        f"address add {MESH_SELF}/32 dev mesh0",
        *(f"route add {address} dev mesh0 table 52" for address in (MESH_PEER, MESH_RESOLVER)),
        f"rule add priority 5210 {marked} lookup main",
        f"rule add priority 5230 {marked} lookup default",
        f"rule add priority 5250 {marked} unreachable",
        "rule add priority 5270 lookup 52",
    )
    lab.internet.ip(
        "link set mesh0 up",
        *(f"address add {address}/10 dev mesh0" for address in (MESH_PEER, MESH_RESOLVER)),
    )
    load_rules(
        lab.host,
        """table inet mesh {
            chain input {
                type filter hook input priority filter
                iifname != { "mesh0", "lo" } ip saddr 100.64.0.0/10 drop
            }
        }
        """,
    )
    for machine in (lab.host, lab.internet):
        wait_for_link(machine, "mesh0")


def add_firewall(machine, reverse_path):
    """A desktop's default-deny input chain, with or without a strict reverse-path filter."""
    load_rules(
        machine,
        f"""table inet desktop {{
            chain spoofing {{
                type filter hook prerouting priority filter
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept
                {"fib saddr . iif oif missing drop" if reverse_path else ""}
            }}
            chain input {{
                type filter hook input priority filter; policy drop
                ct state invalid drop
                ct state established,related accept
                iifname "lo" accept
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept
            }}
        }}
        """,
    )


def move_beside_host(lab, address):
    """Puts the LAN's host on the uplink's segment, so that the box has one interface."""
    lab.host.ip("link delete lan0")
    lab.internet.ip(
        "link add switch type bridge mcast_snooping 0",
        f"link add isp1 type veth peer name eth0 netns {lab.lan.name}",
        f"address delete {ROUTER.v4}/24 dev isp0",
        f"address delete {ROUTER.v6}/64 dev isp0",
        "link set isp0 master switch",
        "link set isp1 master switch up",
        "link set switch up",
        f"address add {ROUTER.v4}/24 dev switch",
        f"address add {ROUTER.v6}/64 dev switch nodad",
    )
    lab.lan.ip(
        "link set eth0 up",
        f"address add {address.v4}/24 dev eth0",
        f"address add {address.v6}/64 dev eth0 nodad",
    )
    lab.host.ip("neighbour flush all")
    for machine, link in ((lab.lan, "eth0"), (lab.internet, "isp1"), (lab.internet, "switch")):
        wait_for_link(machine, link)


def bound(machine, address, port, kind=socket.SOCK_STREAM, listen=True):
    made = machine.socket(family_of(address), kind)
    made.bind((address, port))
    if listen and kind == socket.SOCK_STREAM:
        made.listen()
    return made


def call(lab, caller, target, listener):
    """Connects the socket `caller` to `target`, and returns it with the accepted end."""
    caller.connect(target)
    accepted = lab.exits.enter_context(listener.accept()[0])
    accepted.settimeout(caller.gettimeout())
    return caller, accepted


def converse(first, second):
    """A line each way over two connected sockets, `first` speaking first."""
    for speaker, hearer in ((first, second), (second, first)):
        speaker.sendall(b"line")
        assert read_exactly(hearer, 4) == b"line"


def pings(machine, address, wait=5):
    return machine.attempt(need("ping"), "-n", "-c1", f"-W{wait}", address).returncode == 0
