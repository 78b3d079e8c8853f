"""Refuses flows that would come back into this machine with a trust that their client lacks."""

from collections.abc import Collection, Sequence

from turnout.core.addresses import Endpoint, as_address
from turnout.core.protocols import Dialer, Refusal, Refused
from turnout.core.verdict import DIRECT
from turnout.router import local
from turnout.router.flow import Flow
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.sockets import refusal_for

_OWN_PORT = "that is Turnout's own port"


async def may_pass_name(flow: Flow, dialer: Dialer, control_ports: Collection[int]) -> bool:
    """Whether the node may resolve the name. One on this machine could find it to be here."""
    if not (dialer.takes_names and flow.facts.by_name and isinstance(dialer, NodeDialer)):
        return dialer.takes_names
    if flow.host.endswith(".onion"):  # it has no address, and must not be asked for (RFC 7686)
        return True
    if not (_is_remote(flow) or flow.port in control_ports):
        return True
    if not dialer.health.addresses:
        await dialer.health.confirm()
    addresses = dialer.health.addresses
    return bool(addresses) and not any(map(_leads_here, addresses))


def check(
    flow: Flow,
    hosts: Sequence[str],
    own_listeners: Collection[Endpoint],
    control_ports: Collection[int],
) -> None:
    # These two hold on any route, since a node may be a proxy on this machine.
    if _is_remote(flow) and any(map(_leads_here, hosts)):
        raise Refused(Refusal.BLOCKED, "remote clients may not reach this machine by its proxy")
    if flow.port in control_ports and any(map(_may_be_loopback, hosts)):
        raise Refused(Refusal.BLOCKED, _OWN_PORT)
    for address, port in own_listeners if flow.route == DIRECT else ():
        for host in hosts if port == flow.port else ():
            if host == address or local.is_wildcard(host):
                raise Refused(Refusal.BLOCKED, _OWN_PORT)
            if local.is_wildcard(address) and local.is_ours(host):
                raise Refused(Refusal.BLOCKED, _OWN_PORT)


def _is_remote(flow: Flow) -> bool:
    return flow.listener is not None and not local.is_loopback(flow.client[0])


def _may_be_loopback(host: str) -> bool:
    if address := as_address(host):
        return local.is_loopback(address)
    return host.rpartition(".")[2] == "localhost"


def _leads_here(host: str) -> bool:
    if _may_be_loopback(host):
        return True
    address = as_address(host)
    try:
        return address is not None and local.is_heard_here(address)
    except OSError as error:
        raise refusal_for(error.errno, "cannot tell whether the address is local") from None
