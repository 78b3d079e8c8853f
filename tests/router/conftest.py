import contextlib

import pytest

from tests.router.rig import Peers


@pytest.fixture
def peers():
    with contextlib.ExitStack() as exits:
        yield Peers(exits)
