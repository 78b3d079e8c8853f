import asyncio
import logging

import pytest

from tests.proxy.rig import Rig


@pytest.fixture(params=["asyncio", "uvloop"])
def rig(request, caplog):
    module = asyncio if request.param == "asyncio" else pytest.importorskip("uvloop")
    rig = Rig(module.new_event_loop())
    yield rig
    rig.close()
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
