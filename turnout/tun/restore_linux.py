"""Undoes every system change. It needs no daemon and no configuration, and may be repeated."""

import contextlib

from turnout.core.errors import Failure
from turnout.firewall import sysctl_linux
from turnout.firewall.journal import Journal
from turnout.firewall.nftables import Nftables
from turnout.tun import routes_linux
from turnout.tun.kernel_flows_linux import forget_all


def restore(journal: Journal) -> None:
    """Blocks. The live table and the TUN have gone with whoever held them."""
    # Forwarding stops first, or the LAN would have a moment with no guard.
    sysctl_linux.apply(journal, {})
    routes_linux.remove()
    routes_linux.unblock()
    try:
        firewall = Nftables()
    except Failure:
        if journal.exists:  # else Turnout has never had a firewall here
            raise
    else:
        with contextlib.closing(firewall):
            firewall.discard_persistent()
        forget_all()
    journal.end()
