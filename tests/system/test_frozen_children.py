"""Each kind of child is restarted when it freezes, and none because its server has died."""

import os
import signal

from tests.lab.clients import route_of
from tests.waiting import eventually


def test_frozen_children_are_restarted_and_one_with_a_dead_server_is_not(turnout, lab):
    home, office = lab.site(), lab.site()
    client = turnout.serve("socks", f"{office.v4} -> wireguard", nodes=["xray", "wireguard"])
    surviving = client.connect(office.v4)
    frozen = turnout.children()
    assert len(frozen) == 2
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    eventually(lambda: turnout.output.count("is frozen") == 2, "both are noticed")
    eventually(lambda: client.route(home.v4) == "xray", "Xray is back")
    assert route_of(surviving) == "wireguard"
    restarted = turnout.children()
    assert restarted.isdisjoint(frozen)

    lab.xray.kill()
    lab.wireguard.kill()
    surviving.sendall(b"\n")
    eventually(lambda: "no handshake" in turnout.output, "the server's death is noticed")
    assert turnout.children() == restarted
