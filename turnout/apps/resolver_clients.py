"""Narrows down which of a resolver's clients asked for a name.

A connection carries one look-up at a time. So a client that is known to wait for one name did not
ask for another, and a slow look-up by one app does not decide the route of the others'.
"""

from collections.abc import Callable, Collection

from turnout.apps.process_model import Socket


class WaitingClients:
    def __init__(self) -> None:
        self._names: dict[Socket, list[str]] = {}  # of the queries that have no reply yet
        self._asking_in_parallel: set[Socket] = set()

    def possible_askers(self, name: str, clients: Collection[Socket]) -> list[Socket]:
        if clients:
            self._asking_in_parallel.intersection_update(clients)
        if name.startswith("_"):  # a service's targets are then looked up all at once
            self._asking_in_parallel.update(clients)
        return [
            client
            for client in clients
            if client in self._asking_in_parallel
            or all(_may_go_with(name, other) for other in self._names.get(client, ()))
        ]

    def add(self, client: Socket, name: str) -> Callable[[], None]:
        """Notes that the client waits for the name. Returns what to call before the reply."""
        names = self._names.setdefault(client, [])
        names.append(name)

        def remove() -> None:
            names.remove(name)
            if not names:
                del self._names[client]

        return remove


def _may_go_with(name: str, other: str) -> bool:
    """Whether one look-up can ask for both: under two search domains, or for a zone's keys."""
    return name.partition(".")[0] == other.partition(".")[0] or other.endswith(f".{name}")
