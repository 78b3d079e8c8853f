import gzip

import pytest
import uvloop

from tests.dns.mocks import server_tls
from tests.list_server import list_server
from turnout.upstream.direct import DirectDialer
from turnout.upstream.download import DownloadError, download

OK = b"HTTP/1.1 200 OK\r\n"
PACKED = OK + b"Content-Encoding: gzip\r\n\r\n"


def get(url, **options):
    async def connect(_host, port, public_only=False):
        return await DirectDialer(None).connect(["127.0.0.1"], port)

    return uvloop.run(download(url, connect, limit=1000, **options))


def moved(location):
    return f"HTTP/1.1 302 Found\r\nLocation: {location}\r\n\r\n".encode()


@pytest.fixture
def web():
    with list_server() as server:
        yield server


def test_redirects_validators_and_progress(web):
    web.pages |= {"/a": moved("b"), "/b": moved(f"http://other.example:{web.port}/c"), "/c": b"hi"}
    url, steps = f"http://me:p%40ss@lists.example:{web.port}/a", []
    first = get(url, progress=lambda *step: steps.append(step))
    assert (first.body, steps) == (b"hi", [(2, 2)])
    logins = [headers["Authorization"] for *_, headers in web.seen]
    assert logins == ["Basic bWU6cEBzcw==", "Basic bWU6cEBzcw==", None]
    assert get(url, validators=first.validators).body is None


@pytest.mark.parametrize(
    "page", [PACKED + gzip.compress(b"hi", mtime=0), gzip.compress(b"hi", mtime=0)]
)
def test_gzip_is_unpacked(web, page):
    web.pages["/a"] = page
    assert get(f"{web.url}/a").body == b"hi"


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (None, "404 Not Found"),
        (b"HTTP/1.1 304 secret\r\n\r\n", "304 Not Modified"),
        (b"HTTP/nonsense\r\n\r\n", "no valid HTTP answer"),
        (OK + b"Content-Length: 9\r\n\r\nhi", "cut short"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n", "cut short"),
        (PACKED + gzip.compress(b"hi", mtime=0)[:-4], "cut short"),
        (OK + b"Content-Length: 1001\r\n\r\n", "limit of 1,000"),
        (OK + b"\r\n" + b"x" * 1001, "limit of 1,000"),
        (PACKED + gzip.compress(b"x" * 1001), "when unpacked"),
        (moved("/secret"), "more than 5 redirects"),
        (moved("file:///secret"), "no http or https URL"),
        (moved("http://127.0.0.1:9/secret"), "private address"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_name_the_cause_and_no_secret(web, page, cause):
    web.pages["/secret"] = page
    with pytest.raises(DownloadError, match=cause) as raised:
        get(f"http://me:secret@lists.example:{web.port}/secret?token=secret")
    assert "secret" not in str(raised.value)


def test_tls_is_verified_and_never_left(tmp_path, monkeypatch):
    with list_server(server_tls(tmp_path)) as web:
        web.pages |= {"/a": b"hi", "/b": moved(f"http://dns.example:{web.port}/a")}
        url = f"https://dns.example:{web.port}"
        with pytest.raises(DownloadError, match="certificate"):
            get(f"{url}/a")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert get(f"{url}/a").body == b"hi"
        with pytest.raises(DownloadError, match="certificate"):
            get(f"https://other.example:{web.port}/a")
        with pytest.raises(DownloadError, match="from https to http"):
            get(f"{url}/b")


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_a_redirect_cannot_reach_loopback_by_the_unspecified_address(web, host):
    web.pages |= {"/a": moved(f"http://{host}:{web.port}/b"), "/b": b"hi"}
    with pytest.raises(DownloadError, match="private address"):
        get(f"http://lists.example:{web.port}/a")
