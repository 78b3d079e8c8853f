"""Changes the desktop's proxy setting, with the old values journalled first."""

from pathlib import Path

from turnout.control.messages import ProxyTarget
from turnout.core.errors import Failure
from turnout.system_proxy.desktops import Desktops
from turnout.system_proxy.journal import VERSION, Change, Journal, Record
from turnout.system_proxy.session import Session
from turnout.system_proxy.store import Store, Values

NO_DESKTOP = (
    "found no proxy setting of GNOME or KDE here. Enter the proxy in each program's own settings"
)


class ProxySetting:
    """Every method blocks."""

    def __init__(self, journal: Journal, desktops: Desktops) -> None:
        self._journal, self._desktops = journal, desktops

    @classmethod
    def of(cls, state: Path) -> "ProxySetting":
        return cls(Journal(state), Desktops(Session(state)))

    def record(self) -> Record | None:
        return self._journal.read()

    def is_available(self) -> bool:
        return bool(self._desktops.present())

    def points_at(self, target: ProxyTarget) -> bool:
        """Whether the desktop holds just what `point_at` would write."""
        with self._journal.locked():
            record = self._journal.read()
            stores = [self._desktops.store(name) for name in record.changes] if record else []
            return bool(stores) and not any(
                _differing(store.pointing_at(target), store.read()) for store in stores
            )

    def point_at(self, target: ProxyTarget) -> None:
        """If it fails, a switch that was off is off again, and one that was on stays on."""
        with self._journal.locked():
            old = self._journal.read()
            names = dict.fromkeys([*(old.changes if old else ()), *self._desktops.present()])
            if not names:
                raise Failure(NO_DESKTOP)
            record, steps = Record(VERSION, target, {}), []
            for name in names:
                store = self._desktops.store(name)
                now, wanted = store.read(), store.pointing_at(target)
                earlier = old.changes.get(name) if old and not old.is_put_back else None
                before = now | _undoing(earlier, store, now) if earlier else now
                record.changes[name] = Change(
                    before, [wanted, *(earlier.written if earlier else ())]
                )
                steps.append((name, store, _differing(wanted, now)))
            self._journal.write(record)
            try:
                for step in steps:
                    _write(*step)
            except (Failure, OSError):
                if old is None:
                    self._undo(record)
                    self._journal.remove()
                raise
            for change in record.changes.values():
                del change.written[1:]
            record.is_complete = True
            self._journal.write(record)

    def put_back(self, until_next_start: bool = False) -> str | None:
        """Returns a sentence on what it did, or None if the setting was not Turnout's."""
        if not self._journal.path.exists():
            return None
        with self._journal.locked():
            if (record := self._journal.read()) is None:
                return None
            said = None if record.is_put_back else self._undo(record)
            if until_next_start:
                record.is_put_back = True
                self._journal.write(record)
            else:
                self._journal.remove()
            return said

    def _undo(self, record: Record) -> str:
        is_whole = True
        for name, change in record.changes.items():
            store = self._desktops.store(name)
            now = store.read()
            undoing = _undoing(change, store, now)
            _write(name, store, _differing(undoing, now))
            is_whole &= not _differing(change.before, now | undoing)
        said = "Put the desktop's proxy setting back"
        return f"{said}." if is_whole else f"{said}, except for what was changed meanwhile."


def _undoing(change: Change, store: Store, now: Values) -> Values:
    """The old value of each key that still holds Turnout's, the last written first."""
    ours = [
        key
        for key in reversed(change.written[0])
        if key in now and any(key in each and each[key] == now[key] for each in change.written)
    ]
    others = [key for key in store.addresses if key not in ours and now[key] != change.before[key]]
    # Someone has entered another proxy, which must stay switched on.
    kept = store.switches if others else ()
    return {key: change.before.get(key) for key in ours if key not in kept}


def _differing(wanted: Values, now: Values) -> Values:
    return {key: value for key, value in wanted.items() if now.get(key) != value}


def _write(name: str, store: Store, values: Values) -> None:
    """Reads the values back, since `gsettings` reports success when it has saved nothing."""
    if values:
        store.write(values)
        if _differing(values, store.read()):
            raise Failure(
                f"{name} did not keep the proxy setting. "
                "It may be locked, or this may be running outside the desktop's session"
            )
