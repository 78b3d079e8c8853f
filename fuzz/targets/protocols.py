"""The sniffers that tell a flow's protocol."""

from fuzz.inputs import cuts
from tests.first_bytes import DATAGRAMS, STREAMS
from turnout.core.app_protocols import datagram_protocol, stream_protocols
from turnout.core.facts import APP_PROTOCOLS

MAX_LENGTH = 2000
WORDS = [b"\x13BitTorrent", b"SSH-", b" HTTP/1.1", b"1:y1:q", b"\x21\x12\xa4\x42", b"\x41\1"]


def run(data: bytes) -> None:
    assert datagram_protocol(data) in (*APP_PROTOCOLS, None)
    whole = stream_protocols(data)
    assert len(whole) == 1 or whole[-1] is None
    for cut in cuts(data):
        early = stream_protocols(data[:cut])
        if early == (None,):  # only a rare HTTP method, cut short, is ruled out wrongly
            assert set(whole) <= {None, "http"}
        elif len(early) == 1:
            assert len(whole) == 1 and whole != (None,)


def seeds() -> list[bytes]:
    return [data for _, data in STREAMS + DATAGRAMS if data]
