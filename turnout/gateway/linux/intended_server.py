"""Finds the server that a captured DNS query was meant for."""

import contextlib
from collections.abc import Iterable
from socket import IPPROTO_TCP, IPPROTO_UDP

from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport
from turnout.firewall.conntrack_linux import Conntrack, Ends
from turnout.firewall.policy import Capture
from turnout.router.local import is_ours


def intended_server(
    captures: Iterable[Capture], asker: Endpoint, transport: Transport
) -> str | None:
    """Only for a query from this machine to another."""
    if not is_ours(asker[0]):
        return None
    protocol = IPPROTO_TCP if transport == "tcp" else IPPROTO_UDP
    with contextlib.suppress(OSError), contextlib.closing(Conntrack()) as conntrack:
        for capture in captures:
            if (":" in capture.address) == (":" in asker[0]):
                tracked = conntrack.get(Ends(protocol, capture.address, capture.dns_port, *asker))
                if tracked is not None and not is_ours(tracked.ends.destination):
                    return tracked.ends.destination
    return None
