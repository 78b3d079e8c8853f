"""Whoever reaches the machine from outside is answered, whatever the daemon is doing."""

import socket

import pytest

from tests.lab.clients import family_of
from tests.lab.neighbours import bound, call, converse, load_rules
from tests.lab.plan import HOST

TRACKING = "table inet other { chain input { type filter hook input priority 0; ct state new; }; }"


@pytest.mark.parametrize(("kill_switch", "already_tracked"), [("off", True), ("on", False)])
def test_sessions_survive_start_reload_crash_and_stop(turnout, lab, kill_switch, already_tracked):
    if already_tracked:
        load_rules(lab.host, TRACKING)
    listeners = [bound(lab.host, address, 22) for address in HOST]
    servers = [bound(lab.host, address, 1194, socket.SOCK_DGRAM) for address in HOST]
    sessions, callers = [], []

    def check():
        for address, listener, server in zip(HOST, listeners, servers, strict=True):
            sessions.append(call(lab, lab.vpn.socket(family_of(address)), (address, 22), listener))
            caller = lab.vpn.socket(family_of(address), socket.SOCK_DGRAM)
            caller.connect((address, 1194))
            callers.append((caller, server))
        for remote, accepted in sessions:
            converse(accepted, remote)
        for caller, server in callers:
            caller.send(b"?")
            server.sendto(b"!", server.recvfrom(1)[1])
            assert caller.recv(1) == b"!"

    check()
    turnout.serve("gateway", nodes=[], gateway={"offload": True}, kill_switch=kill_switch)
    check()
    turnout("split-tunnel", "add", "port:7 -> block")
    check()
    turnout.kill()
    check()
    turnout.start()
    check()
    assert turnout.stop() == 0
    check()


def test_the_gateways_resolver_is_closed_to_the_outside(turnout, lab):
    turnout.serve("gateway", nodes=[], gateway={"offload": True})
    ports = [port for address, port in lab.host.listeners() if address in ("::", "*")]
    assert ports, "link-local resolvers are captured by a listener on every address"
    for port in ports:
        for address in HOST:
            caller = lab.vpn.socket(family_of(address))
            caller.settimeout(0.3)
            assert caller.connect_ex((address, port)) != 0
