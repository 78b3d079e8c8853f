"""The names that the resolver refused, kept apart so that they push no flow out of the log."""

from dataclasses import dataclass

from turnout.router.flow import Flow

MAX_NAMES = 512
MAX_NAMES_EACH = 64  # for one device


@dataclass(slots=True)
class BlockedName:
    """One device's queries for one name, as an entry of the log."""

    id: int
    time: float
    flow: Flow
    queries: int = 1


class BlockedNames:
    def __init__(self) -> None:
        self._by_device: dict[str, dict[str, BlockedName]] = {}  # oldest first
        self._count = 0

    def all(self) -> list[BlockedName]:
        return [each for names in self._by_device.values() for each in names.values()]

    def find(self, device: str, name: str) -> BlockedName | None:
        names = self._by_device.get(device)
        return names.get(name) if names else None

    def put(self, device: str, blocked: BlockedName) -> None:
        """Replaces the name's entry. Room is made at the cost of the device that has the most."""
        names = self._by_device.setdefault(device, {})
        self._count += names.pop(blocked.flow.host, None) is None
        names[blocked.flow.host] = blocked
        if len(names) > MAX_NAMES_EACH:
            self._drop_oldest(device)
        elif self._count > MAX_NAMES:
            self._drop_oldest(max(self._by_device, key=lambda each: len(self._by_device[each])))

    def _drop_oldest(self, device: str) -> None:
        names = self._by_device[device]
        del names[next(iter(names))]
        self._count -= 1
        if not names:
            del self._by_device[device]
