"""Undoes every system change. It needs no daemon and no configuration, and may be repeated."""

import contextlib

from turnout.firewall import sysctl_linux
from turnout.firewall.journal import Journal
from turnout.firewall.nftables import Nftables
from turnout.tun import routes_linux
from turnout.tun.kernel_flows import forget_all


def restore(journal: Journal) -> None:
    """Blocks. The live table and the TUN have gone with whoever held them."""
    # Forwarding stops first, or the LAN would have a moment with no guard.
    sysctl_linux.apply(journal, {})
    routes_linux.remove()
    with contextlib.closing(Nftables()) as firewall:
        firewall.discard_persistent()
    forget_all()
    journal.end()
