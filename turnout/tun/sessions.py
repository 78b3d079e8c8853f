"""Shares out the portable path's TCP sessions, which can outlast their flows by hours."""

from turnout.core.protocols import Refusal, Refused
from turnout.ext.packets import Packet
from turnout.ext.translation import Translation
from turnout.router.shares import Shortages, fits, shortage

MAX_SESSIONS = 64_512  # one for each port from 1024 up


def open_session(translation: Translation, syn: Packet, shortages: Shortages) -> int:
    """Returns the port that the listener will see."""
    total = translation.count
    if fits(syn.source, translation.held_by(syn), total, MAX_SESSIONS):
        return translation.open(syn)
    shortages.report(why := shortage(syn.source, "TCP sessions", total, MAX_SESSIONS))
    raise Refused(Refusal.OVERLOADED, why)
