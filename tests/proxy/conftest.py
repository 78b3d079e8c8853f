import asyncio
import logging

import pytest

from tests.proxy.rig import Rig
from turnout.relay import make_relay
from turnout.relay.portable import PortableRelay


@pytest.fixture(params=["portable", "fastest"])
def rig(request, caplog):
    if request.param == "portable":
        rig = Rig(asyncio.new_event_loop(), PortableRelay)
    else:
        rig = Rig(pytest.importorskip("uvloop").new_event_loop(), make_relay)
    yield rig
    rig.close()
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
