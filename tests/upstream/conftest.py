import asyncio

import pytest
import uvloop

from tests.xray_server import xray_server


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


@pytest.fixture(scope="module")
def links(tmp_path_factory):
    with xray_server(tmp_path_factory.mktemp("xray")) as links:
        yield links
