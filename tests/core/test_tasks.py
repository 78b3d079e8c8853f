"""Background work outlives its errors, and says so."""

import asyncio

from turnout.core import tasks
from turnout.core.errors import Failure


def test_work_is_begun_anew_and_each_error_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "RETRY_SECONDS", 0)
    errors = [Failure("no room"), Failure("no room"), KeyError("a bug")]

    async def work():
        if errors:
            raise errors.pop(0)

    async def main():
        await tasks.supervise("tidy up", work)

    asyncio.run(main())
    assert [(each.getMessage(), bool(each.exc_info)) for each in caplog.records] == [
        ("cannot tidy up, so trying again: no room", False),
        ("cannot tidy up, so trying again: 'a bug'", True),
    ]


def test_it_can_be_cancelled():
    async def main():
        task = tasks.supervise("wait", asyncio.Event().wait)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=5)
        return task.cancelled()

    assert asyncio.run(main())
