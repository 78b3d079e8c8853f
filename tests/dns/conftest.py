import asyncio
import inspect

import pytest
import uvloop

from tests.dns.mocks import World
from turnout.router import observed


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture(autouse=True)
def far_from_a_renewal(monkeypatch):
    """In the last second of a sighting's step, a reply is rightly not kept."""
    monkeypatch.setattr(observed, "_rounded", lambda expires: expires // 1000 * 1000 + 2000)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an `async def` test inside its `world`, and fails it on any stray exception."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    strays = []

    async def run():
        asyncio.get_running_loop().set_exception_handler(lambda _, stray: strays.append(stray))
        async with arguments["world"]:
            await test(**arguments)

    uvloop.run(run())
    assert not strays
    return True
