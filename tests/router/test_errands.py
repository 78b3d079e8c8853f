"""A download follows no redirect to a name that resolves to a private address."""

from functools import partial

import pytest
import uvloop

from tests.list_server import list_server
from tests.router.test_judge import judge_of
from tests.upstream.test_download import moved
from turnout.router.download_dialer import DownloadDialer
from turnout.upstream.direct import DirectDialer
from turnout.upstream.download import DownloadError, download


class ToLoopback:
    """Notes what it is told to dial, and dials the test's own server."""

    def __init__(self, takes_names):
        self.takes_names, self.dialled = takes_names, []

    async def connect(self, hosts, port):
        self.dialled += hosts
        return await DirectDialer(None).connect(["127.0.0.1"], port)


def follow(dialer, hosts, first, second):
    connect = partial(DownloadDialer(judge_of([], hosts), lambda _: dialer).connect, None)
    with list_server() as web:
        web.pages |= {"/a": moved(f"http://{second}:{web.port}/b"), "/b": b"hi"}
        return uvloop.run(download(f"http://{first}:{web.port}/a", connect, limit=1000)).body


@pytest.mark.parametrize("takes_names", [False, True])
@pytest.mark.parametrize("inside", [["127.0.0.1"], ["0.0.0.0"], ["192.0.2.2", "fd00::1"]])
def test_a_private_address_behind_a_public_name_is_never_dialled(takes_names, inside):
    dialer, hosts = ToLoopback(takes_names), {"a.example": "192.0.2.1", "b.example": inside}
    with pytest.raises(DownloadError, match="private address"):
        follow(dialer, hosts, "a.example", "b.example")
    assert len(dialer.dialled) == 1


def test_the_address_that_was_checked_is_the_one_dialled():
    dialer = ToLoopback(takes_names=True)
    assert follow(dialer, {"b.example": "192.0.2.2"}, "a.example", "b.example") == b"hi"
    assert dialer.dialled == ["a.example", "192.0.2.2"]


@pytest.mark.parametrize("first", ["b.example", "nas.lan"])
def test_a_server_on_the_lan_may_redirect_within_it(first):
    hosts = {"b.example": "10.0.0.2", "nas.lan": "10.0.0.1"}
    assert follow(ToLoopback(takes_names=False), hosts, first, "b.example") == b"hi"
