"""The conditions that are the same for every flow: `time:`, `day:` and `network:`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final

from turnout.core.rules import Condition, DayIn, Not, OnNetwork, Test, TimeIn, parts_of

_DAY: Final = 24 * 60
_WHOLE_DAY: Final = (1 << _DAY) - 1
_WHOLE_WEEK: Final = (1 << 7 * _DAY) - 1


@dataclass(frozen=True, slots=True)
class Circumstances:
    """When and where the rules are applied. What is left out is unknown."""

    time: datetime | None = None  # read as the local clock shows it
    networks: Mapping[str, bool] = field(default_factory=dict)  # whether the machine is on each

    def allow(self, condition: Condition) -> bool | None:
        """Whether its `time:`, `day:` and `network:` parts all hold. None if that is unknown."""
        parts = parts_of(condition)
        truths = [self._is_on(part) for part in parts if isinstance(_test_of(part), OnNetwork)]
        if (minutes := minutes_of_week(parts)) != _WHOLE_WEEK:
            truths.append(self._is_within(minutes))
        return False if False in truths else None if None in truths else True

    def _is_within(self, minutes: int) -> bool | None:
        if (now := self.time) is None:
            return None
        return bool(minutes >> (now.weekday() * _DAY + now.hour * 60 + now.minute) & 1)

    def _is_on(self, part: Test | Not) -> bool | None:
        test = _test_of(part)
        assert isinstance(test, OnNetwork)
        truths = [self.networks.get(name) for name in test.names]
        if True not in truths and None in truths:
            return None
        return any(truths) == (test is part)


def is_schedule(part: Test | Not) -> bool:
    return isinstance(_test_of(part), TimeIn | DayIn)


def is_circumstance(part: Test | Not) -> bool:
    return isinstance(_test_of(part), TimeIn | DayIn | OnNetwork)


def has_circumstances(condition: Condition) -> bool:
    return any(map(is_circumstance, parts_of(condition)))


def networks_in(condition: Condition) -> list[str]:
    tests = map(_test_of, parts_of(condition))
    return [name for test in tests if isinstance(test, OnNetwork) for name in test.names]


def minutes_of_week(parts: Iterable[Test | Not]) -> int:
    """A bit for each minute from Monday 00:00 in which the `time:` and `day:` parts all hold.

    A range over midnight belongs to the day on which it begins: Friday night ends on Saturday.
    """
    minutes, after_midnight, days = _WHOLE_DAY, 0, set(range(7))
    for part in parts:
        test = _test_of(part)
        if isinstance(test, DayIn):
            days = days.intersection(test.days) if test is part else days.difference(test.days)
        elif isinstance(test, TimeIn):
            same_day = next_day = 0
            for start, end in test.ranges:
                same_day |= (1 << (end if start < end else _DAY)) - (1 << start)
                next_day |= 0 if start < end else (1 << end) - 1
            if test is part:
                minutes &= same_day | next_day
                after_midnight |= next_day
            else:
                minutes &= ~(same_day | next_day)
    if minutes == _WHOLE_DAY and len(days) == 7:
        return _WHOLE_WEEK
    week = 0
    for day in days:
        week |= (minutes & ~after_midnight) << day * _DAY
        week |= (minutes & after_midnight) << (day + 1) % 7 * _DAY
    return week


def _test_of(part: Test | Not) -> Test:
    return part.test if isinstance(part, Not) else part
