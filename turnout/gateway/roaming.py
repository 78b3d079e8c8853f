"""Ends what was connected to a node from an address that the machine has lost.

No reset can reach such a connection, so a call or a game that it carries would hang for minutes.
"""

import logging

from turnout.core import marks
from turnout.router.local import is_heard_here, source_towards
from turnout.router.router import Router
from turnout.upstream.manager import Upstreams

log = logging.getLogger(__name__)


class Roaming:
    def __init__(self, router: Router, upstreams: Upstreams) -> None:
        self._router, self._upstreams = router, upstreams
        self._sources: dict[str, str | None] = {}  # by node

    def note_new_nodes(self) -> None:
        self._sources = {
            name: self._sources.get(name) or source_towards(server, marks.SELF)
            for name, server in self._upstreams.servers().items()
        }

    def follow(self) -> None:
        """After a change of the network. An address that comes back has cost nothing."""
        sources, stranded = {}, set()
        for name, server in self._upstreams.servers().items():
            old = self._sources.get(name)
            sources[name] = source_towards(server, marks.SELF) or old
            if old is not None and old != sources[name] and not is_heard_here(old):
                stranded.add(name)
        self._sources = sources
        if stranded:
            log.info("the machine's address changed; connecting anew to the nodes")
            self._upstreams.reconnect(stranded)
            self._router.end_flows_by(stranded)
