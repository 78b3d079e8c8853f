import pytest
import uvloop

from tests.list_server import list_server
from turnout.config.urls import parse_url
from turnout.core.protocols import Refused
from turnout.upstream.direct import DirectDialer
from turnout.upstream.http_probe import time_request


def probe(page):
    with list_server() as web:
        web.pages["/a"] = page
        return uvloop.run(
            time_request(DirectDialer(None), parse_url(f"{web.url}/a"), ["127.0.0.1"])
        )


def test_any_answer_from_the_site_is_timed():
    assert probe(b"HTTP/1.1 204 No Content\r\n\r\n") > 0
    assert probe(None) > 0  # 404


@pytest.mark.parametrize(
    ("page", "cause"),
    [(b"HTTP/1.1 502 Bad\r\n\r\n", "HTTP status 502"), (b"HTTP/nonsense\r\n\r\n", "not HTTP")],
)
def test_a_failure_names_its_cause(page, cause):
    with pytest.raises(Refused, match=cause):
        probe(page)
