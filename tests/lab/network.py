"""Builds the lab: four machines, none linked to the real network.

    lan ──── host ──── internet ──── vpn
       eth0  lan0 eth0  isp0  vpn0  eth0

Turnout runs on `host`. `internet` is its on-link router and resolver, and every site.
"""

import contextlib
import os
import secrets
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.lab import nodes, plan
from tests.lab.machine import Machine
from tests.lab.nameserver import Nameserver
from tests.lab.services import Services
from tests.lab.sites import serve_sites
from tests.lab.wire import Wire
from tests.waiting import eventually


class Site(NamedTuple):
    name: str | None
    v4: str
    v6: str

    @property
    def addresses(self):
        return self.v4, self.v6


@contextlib.contextmanager
def open_lab():
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("the namespace lab needs root on Linux")
    with contextlib.ExitStack() as exits:
        yield Lab(exits)


def _link(name, *pairs):
    commands = [f"link set {name} up"]
    for pair in pairs:
        commands.append(f"address add {pair.v4}/24 dev {name}")
        commands.append(f"address add {pair.v6}/64 dev {name} nodad")
    return commands


def _leaf(router, *own):
    defaults = [f"route add default via {address}" for address in router]
    return ["link set lo up", *_link("eth0", *own), *defaults]


class Lab:
    def __init__(self, exits):
        self.exits = exits
        self.tag = secrets.token_hex(4)
        # pytest's own folders are too deep for the path of a Unix socket.
        self.folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="lab-")))
        self.lan, self.host, self.internet, self.vpn = (
            Machine(f"turnout-{self.tag}-{role}", self.folder, exits)
            for role in ("lan", "host", "internet", "vpn")
        )
        self._site_numbers = iter(plan.SITE_NUMBERS)
        self._connect_machines()
        self.wire = Wire(self.internet, "isp0")
        self.services = exits.enter_context(contextlib.closing(Services(self.internet)))
        self.dns = Nameserver(self.services)
        serve_sites(self.services, self.folder)

    def _connect_machines(self):
        for router in (self.internet, self.vpn):
            router.sysctl("net/ipv4/ip_forward", 1)
            router.sysctl("net/ipv6/conf/all/forwarding", 1)
        self.internet.sysctl("net/ipv6/ip_nonlocal_bind", 1)
        self.internet.ip(
            "link set lo up",
            f"link add isp0 type veth peer name eth0 netns {self.host.name}",
            f"link add vpn0 type veth peer name eth0 netns {self.vpn.name}",
            *_link("isp0", plan.ROUTER),
            *_link("vpn0", plan.VPN_ROUTER),
            f"address add {plan.ROUTER_LINK_LOCAL}/64 dev isp0 nodad",
            *(f"route add local {network} dev lo" for network in plan.SITES),
        )
        self.host.ip(
            f"link add lan0 type veth peer name eth0 netns {self.lan.name}",
            *_link("lan0", plan.LAN_GATEWAY),
            *_leaf(plan.ROUTER, plan.HOST),
        )
        self.lan.ip(*_leaf(plan.LAN_GATEWAY, plan.LAN_HOST))
        # Xray binds no address, so the routes choose its own.
        self.vpn.ip(
            *_leaf(plan.VPN_ROUTER, *plan.NODES.values()),
            *(
                f"route add {network} via {router} src {own}"
                for network, router, own in zip(
                    plan.SITES, plan.VPN_ROUTER, plan.NODES["xray"], strict=True
                )
            ),
        )
        self.lan.set_resolvers(plan.ROUTER.v4)
        self.host.set_resolvers(plan.ROUTER.v4, f"{plan.ROUTER_LINK_LOCAL}%eth0")
        self.vpn.set_resolvers(plan.TUNNEL_RESOLVER)
        self.internet.set_resolvers("127.0.0.1")
        for machine in (self.lan, self.host, self.internet, self.vpn):
            eventually(lambda machine=machine: _links_are_up(machine), "the links are up")

    def site(self, name=None, ttl=60):
        """A fresh pair of addresses, published under `name` in place of any earlier pair."""
        number = next(self._site_numbers)
        v4, v6 = (network.partition("/")[0].removesuffix("0") for network in plan.SITES)
        site = Site(name, f"{v4}{number}", f"{v6}{number}")
        if name:
            self.dns.set(name, "A", site.v4, ttl=ttl)
            self.dns.set(name, "AAAA", site.v6, ttl=ttl)
        return site

    @cached_property
    def xray(self):
        return nodes.start_xray(self)

    @cached_property
    def socks(self):
        return nodes.start_proxy(self, "socks")

    @cached_property
    def http(self):
        return nodes.start_proxy(self, "http")

    @cached_property
    def wireguard(self):
        return nodes.start_wireguard(self)


def _links_are_up(machine):
    """Asking for a link by name makes the kernel finish bringing it up, which can take a second."""
    names = [row.split("@")[0] for row in machine.run("ip", "-brief", "link").splitlines()[1:]]
    return all("state UP" in machine.run("ip", "link", "show", name) for name in names)
