"""The control API, with no socket. An input's first byte says what the rest is.

It is a connection's bytes, or one request as `METHOD TARGET`, a line break and its body. Every
route's message is decoded, but only the handlers that need nothing but the configuration are run.
"""

import asyncio
import json
from base64 import b64encode
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch
from urllib.parse import urlencode

import h11
import msgspec
from msgspec import inspect

from fuzz.configs import confined, edited
from fuzz.inputs import TEXT_WORDS, YAML_WORDS, words
from fuzz.peers import steps
from turnout.api import dispatch, server
from turnout.api.handlers import HANDLERS, Call
from turnout.config.edits import EditRequest, ProfileContents
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.redaction import Redacted, accept_edit
from turnout.config.sharing import export_data, export_text
from turnout.control import routes
from turnout.control.messages import Applied
from turnout.core.networks import UNIDENTIFIED

MAX_LENGTH = 2048
WORDS = [
    *words("Transfer-Encoding: chunked Content-Length: Expect: 100-continue Connection: close"),
    *words("Upgrade: HEAD CONNECT HTTP/1.0 \r\n \r\n\r\n %00 %ff %2F ? & ="),
    *words(r'"" \n \r \u0000 \u001b \u0085 \u2028 \" # : - -> off1 tunnel direct block default'),
    *words('"via": "before": "seconds": "replaces": "replace":true "typed":true "lift":true'),
    *TEXT_WORDS,
    *YAML_WORDS,
]

_SECRET = "hidden-9f3c"
_TEXT = f"""\
nodes:
  a: socks5://user:{_SECRET}@192.0.2.1:1080  # first
  b: http://192.0.2.2:8080
groups:
  g: {{nodes: [a, b], pick: manual}}
selected: a
lists: {{ads: ads.txt}}
devices: {{tv: 10.0.0.5}}
networks: {{home: {{ssid: Home}}}}
split_tunnel:
  rules:
    - a.test -> block  # why
    - {{value: b.test, enabled: false}}
    - port:25
profiles:
  work: {{mode: inclusive, rules: [c.test]}}
"""
_HANDLED = (
    *(routes.EDIT, routes.SAVE_CONFIG, routes.IMPORT_PROFILE, routes.EXPORT_PROFILE),
    *(routes.OUTLINE, routes.CHECK_RULE, routes.PROPOSE_RULES),
)


@cache
def _config(path: Path) -> Config:
    return parse_config(_TEXT, path)


class _Daemon:
    """Each request finds the same configuration."""

    attachment = UNIDENTIFIED

    def __init__(self, path: Path) -> None:
        self.config = _config(path)

    async def edit(self, request: EditRequest) -> Applied:
        return self._applied(*edited(_TEXT, self.config.path, request.edits))

    async def rewrite(self, text: str, revision: str) -> Applied:
        return self._applied(accept_edit(text, _TEXT, self.config)[1], [])

    def _applied(self, config: Config, summary: list[str]) -> Applied:
        return Applied(config=str(config.path), revision="", summary=summary, warnings=[])


class _Client:
    """Both streams of a connection whose peer sends `data`, `step` bytes at a time."""

    def __init__(self, data: bytes, step: int) -> None:
        self._unread, self._step, self.received = data, step, b""
        self.transport = self

    async def read(self, size: int) -> bytes:
        data, self._unread = self._unread[: self._step], self._unread[self._step :]
        return data

    def write(self, data: bytes) -> None:
        self.received += data

    async def drain(self) -> None:
        pass

    def is_closing(self) -> bool:
        return False

    def get_extra_info(self, name: str) -> None:
        pass

    def set_write_buffer_limits(self, high: int) -> None:
        pass


async def _decoded_only(call: Call, message: object) -> routes.Nothing:
    return routes.Nothing()


async def _at_once(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)  # the CPU limit can stop only the main thread


def _raise_again(*_: object) -> None:
    raise


def run(data: bytes) -> None:
    with (
        confined() as path,
        patch.dict(HANDLERS, {each: _decoded_only for each in routes.ALL if each not in _HANDLED}),
        patch.object(asyncio, "to_thread", _at_once),
        patch.object(dispatch.log, "exception", _raise_again),  # instead of "internal error"
    ):
        handle = partial(dispatch.dispatch, cast(Any, _Daemon(path)))
        asyncio.run((_connection if data[:1] == b"H" else _request)(data[1:], handle))


async def _serve(data: bytes, step: int, handle: server.Handler) -> bytes:
    client: Any = _Client(data, step)
    await server._Peer(client, client, server.ByToken("t"), server._Usage()).serve(handle)
    assert _SECRET.encode() not in client.received
    return bytes(client.received)


async def _connection(data: bytes, handle: server.Handler) -> None:
    async def note(seen: list[server.Request], request: server.Request) -> server.Reply:
        assert request.headers["authorization"] == "Bearer t"
        seen.append(request)
        return await handle(request)

    whole: list[server.Request] = []
    pieces: list[server.Request] = []
    for step, seen in zip(steps(data), (whole, pieces), strict=True):
        await _serve(data, step, partial(note, seen))
    assert whole == pieces


async def _request(data: bytes, handle: server.Handler) -> None:
    line, _, body = data.partition(b"\n")
    head = b"%s HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n" % (line, _HEADERS, len(body))
    received = await _serve(head + body, len(head + body), handle)
    reader = h11.Connection(h11.CLIENT)
    reader.receive_data(received)
    response = reader.next_event()
    assert isinstance(response, h11.Response) and response.status_code in (200, 400, 404, 405)
    if not line.startswith(b"HEAD "):
        message = json.loads(received.partition(b"\r\n\r\n")[2])
        assert response.status_code == 200 or any(message.values())


_HEADERS = b"Host: a\r\nAuthorization: Bearer t\r\n"
_KEY = b64encode(bytes([8]) * 32).decode()
_WG_QUICK = (
    f"[Interface]\nPrivateKey={_KEY}\nAddress=10.0.0.2\n"
    f"[Peer]\nPublicKey={'A' * 42}E=\nEndpoint=a.test:1\nAllowedIPs=0.0.0.0/0\n"
)
_EDITS: list[dict[str, dict[str, Any]]] = [
    {"AddRule": {"rule": "d.test", "via": "g", "before": 1, "seconds": 60, "typed": True}},
    {"MoveRule": {"rule": "2", "to": 1}, "RemoveRule": {"rule": "a.test"}},
    {"EditRule": {"rule": "off1", "to": "list:ads"}, "SwitchRule": {"rule": "1", "enabled": False}},
    {"ReplaceRules": {"rules": ["port:25", "from:tv network:home"]}, "DropExpired": {}},
    {"ClearRules": {}, "SetMode": {"mode": "inclusive"}, "SetEnabled": {"enabled": False}},
    {"AddNode": {"name": "c", "link": "trojan://p@c.test", "via": "a"}, "UseNode": {"name": "c"}},
    {"AddNode": {"name": "w", "wg_quick": _WG_QUICK}, "RemoveNode": {"name": "g"}},
    {"AddGroup": {"name": "h", "nodes": ["g"], "every": "5m", "match": "^a", "title": "H"}},
    {"EditGroup": {"name": "g", "nodes": ["b"]}, "ChooseMember": {"group": "g", "member": "b"}},
    {"AddSubscription": {"name": "s", "url": "https://s.test/x", "headers": {"A": "b"}}},
    {"AddSubscription": {"name": "s", "contents": "trojan://p@c.test#one", "exclude": "x"}},
    {"AddList": {"name": "l", "contents": "YS50ZXN0"}, "RemoveList": {"name": "ads"}},
    {"AddList": {"name": "ads", "url": "https://l.test/a", "every": "1d", "replace": True}},
    {"OfferDns": {"direct": ["192.0.2.1"], "names": {"a.test": ["10.0.0.1"]}, "ipv6": False}},
    {"OfferGeodata": {"asn": "https://g.test/a"}, "SetHistory": {"enabled": False}},
    {"SetGateway": {"enabled": False}, "SetLan": {"links": ["eth1"]}},
    {"SetKillSwitch": {"mode": "off"}, "SavePreset": {"name": "p", "categories": ["browser"]}},
    {"SaveProfile": {"name": "p"}, "UseProfile": {"name": "p"}, "DeleteProfile": {"name": "work"}},
    {"PutProfile": {"name": "p", "contents": {"rules": ["d.test"], "off": [[1, "e.test"]]}}},
    {"SetDevice": {"name": "box", "ids": ["02:00:00:00:00:01"], "replaces": "tv"}},
    {"RouteDevice": {"device": "tv", "via": "b"}, "BlockDevice": {"device": "tv", "seconds": 9}},
    {"ScheduleDevice": {"device": "10.0.0.9", "hours": "22:00-07:00", "days": "mon-fri"}},
    {"RemoveDevice": {"name": "tv"}, "RemoveNetwork": {"name": "home"}},
    {"SetNetwork": {"name": "work", "gateway_mac": ["02:00:00:00:00:02"], "ssid": "Work"}},
]


def _example(kind: inspect.Type) -> object:
    match kind:
        case inspect.StructType():
            tag = {kind.tag_field: kind.tag} if kind.tag_field else {}
            return tag | {field.encode_name: _example(field.type) for field in kind.fields}
        case inspect.UnionType():
            return _example(kind.types[0])
        case inspect.CollectionType():
            return [_example(kind.item_type)]
        case inspect.DictType():
            return {}
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.BytesType():
            return b"a.test"
        case inspect.BoolType():
            return True
        case inspect.IntType() | inspect.FloatType():
            return 1
    return "a.test"


def _seed(route: routes.Route[Any, Any], message: Any) -> bytes:
    if route.method == "GET":
        return f"RGET {route.path}?{urlencode(message)}\n".encode()
    return f"RPOST {route.path}\n".encode() + msgspec.json.encode(message)


def seeds() -> list[bytes]:
    profile = export_data("p", ProfileContents(rules=["d.test -> n"]), {"n": "trojan://p@c.test"})
    edits = [[{"op": op} | fields for op, fields in each.items()] for each in _EDITS]
    get = b"GET /v1/profiles/export?name=work HTTP/1.1\r\n"
    return [
        *(_seed(route, _example(inspect.type_info(route.takes))) for route in routes.ALL),
        *(_seed(routes.EDIT, {"edits": each}) for each in edits),
        _seed(routes.SAVE_CONFIG, {"text": Redacted(_TEXT, Path()).text, "revision": ""}),
        _seed(routes.IMPORT_PROFILE, {"text": export_text(profile), "with_nodes": True}),
        b"H" + get + _HEADERS + b"\r\n" + get + b"Host: a\r\n\r\n",
        b"HPOST /v1/rules/check HTTP/1.1\r\n" + _HEADERS + b"Expect: 100-continue\r\n"
        b'Transfer-Encoding: chunked\r\n\r\n8;x\r\n{"rule":\r\n9\r\n"a.test"}\r\n0\r\nA: b\r\n\r\n',
    ]
