"""What the real daemon's API refuses, and what it keeps to itself."""

import ctypes
import http.client
import json
import os
from contextlib import closing, contextmanager

import msgspec
import pytest

from tests.nodes.test_wg_quick import FILE, PRIVATE
from turnout.config import edits
from turnout.control import routes, transport
from turnout.control.client import AccessDenied, Conflict, ControlClient
from turnout.control.messages import (
    AppRoutes,
    ExplainQuery,
    Favourite,
    ListQuery,
    NewConfigText,
    NodeTestRequest,
    ProfileImport,
    RuleDraft,
    UpdateRequest,
)
from turnout.control.routes import Nothing
from turnout.core.errors import BadInput

PROFILE = "turnout_profile: 1\nname: trip\nrules: [a.example]\n"
GUEST, STRANGER = 54321, 54322
CLOSED = "127.0.0.1:9"  # in the lab's own namespace
IN_MODIFY, IN_OPEN, IN_CREATE, IN_DELETE = 0x2, 0x20, 0x100, 0x200


def start(turnout, *rules, nodes=(), **settings):
    turnout.env["PYTHON_KEYRING_BACKEND"] = "keyring.backends.fail.Keyring"
    turnout.serve("socks", *rules, nodes=list(nodes), **settings)
    return ControlClient(turnout.state / "control.sock")


def send(turnout, method, target, body=None):
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = transport.connect(turnout.state / "control.sock", 30)
        connection.request(method, target, body)
        with connection.getresponse() as response:
            return response.status, response.read()


@contextmanager
def watching(folder):
    """Yields a function that says whether any process has opened or made a file there."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        mask = IN_MODIFY | IN_OPEN | IN_CREATE | IN_DELETE
        assert libc.inotify_add_watch(events.fileno(), bytes(folder), mask) > 0
        yield lambda: bool(events.read(65_536))


@contextmanager
def as_user(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def test_no_call_reaches_a_path_of_the_callers_choosing(turnout, lab):
    (folder := lab.folder / "private").mkdir()
    (file := folder / "wg.conf").write_text(FILE)
    client = start(turnout, "app:curl", nodes=[("home", f"socks5://{CLOSED}")])
    hook = FILE.replace("[Interface]", f"[Interface]\nPostUp = touch {folder}/ran")
    plugin = f"ss://aes-128-gcm:x@{CLOSED}?plugin="

    def edits_with(path):
        yield edits.AddNode("n", path)
        yield edits.AddNode("n", wg_quick=path)
        yield edits.AddNode("n", wg_quick=hook)
        yield edits.AddNode("n", plugin + path)
        yield edits.AddNode("n", f"{plugin}v2ray-plugin%3Btls%3Bcert%3D{path}")
        yield edits.AddNode(path, wg_quick=FILE)
        yield edits.AddList("l", url=path)
        yield edits.AddList(path, contents=b"a.example\n")
        yield edits.AddList("l", contents=b"a.example\n", format=path)
        yield edits.AddListFile("l", path=path)
        yield edits.AddSubscription("s", path)
        yield edits.AddSubscription(path, f"http://{CLOSED}/")
        yield edits.AddGroup("g", ["home"], url=path)
        yield edits.AddGroup("g", [path])
        yield edits.OfferDns(names={"a.example": [path]})
        yield edits.AddRule(f"list:{path}")
        yield edits.AddRule("a.example", via=path)
        yield edits.ReplaceRules([f"geosite:{path}"])
        yield edits.PutProfile(path, edits.ProfileContents())
        yield edits.PutProfile("p", edits.ProfileContents(engines={path: edits.ProfileContents()}))
        yield edits.SavePreset(path, ["browser"])
        for by_name in ("RemoveNode", "UseNode", "RemoveList", "UseProfile", "DeleteProfile"):
            yield getattr(edits, by_name)(path)
        yield edits.SaveProfile(path)

    def calls_with(path):
        yield from ((routes.EDIT, edits.EditRequest([edit])) for edit in edits_with(path))
        yield routes.TEST_NODES, NodeTestRequest(url=path)
        yield routes.TEST_NODES, NodeTestRequest([path])
        yield routes.ROUTE_APPS, AppRoutes({path: "block"})
        yield routes.UPDATE, UpdateRequest([path])
        yield routes.IMPORT_PROFILE, ProfileImport(path)
        yield routes.IMPORT_PROFILE, ProfileImport(PROFILE, name=path)
        for more in (f"nodes: {{n: '{path}'}}", f"lists: {{l: '{path}'}}", f"geoip: '{path}'"):
            yield routes.IMPORT_PROFILE, ProfileImport(PROFILE + more, with_nodes=True)
        for route in (routes.EXPORT_PROFILE, routes.APP_ICON, routes.EXEC):
            yield route, route.takes(path)

    before = turnout.config.read_bytes()
    with watching(folder) as was_touched:
        for path in (str(file), f"file://{file}", "./private/wg.conf", "../private/wg.conf"):
            for route, message in calls_with(path):
                with pytest.raises(BadInput):
                    client.call(route, message)
                assert not was_touched(), message
            assert client.call(routes.LISTS, ListQuery(path)) == []
        assert turnout.config.read_bytes() == before

        # These take a path, but only as text to compare.
        rule = f"app:{file} -> block"
        assert client.call(routes.CHECK_RULE, RuleDraft(rule)).rule == rule
        client.add_rule(rule)
        for app, action in ((str(file), "block"), (f"{folder}/\0", "tunnel")):
            [outcome] = client.explain([ExplainQuery("a.example", app=app, resolve=False)])
            assert outcome.explanation.action == action
        included = f"a.example\ninclude:{file}\nconf-file={file}\n!#include {file}\n"
        client.apply(edits.AddList("l", contents=included.encode()), edits.AddRule("list:l"))
        client.call(routes.FAVOURITE, Favourite(str(file), True))
        with pytest.raises(BadInput):
            client.call(routes.APP_ICON, routes.APP_ICON.takes(f"app:{file}"))
        client.call(routes.APPS)
        assert not was_touched()

        turnout.configure(nodes=[], lists={"own": str(file)})
        client.reload()
        client.lists()
        assert was_touched()


def test_the_command_line_follows_a_link_in_the_daemons_place(turnout, lab):
    (program := lab.folder / "program").touch(0o700)
    (link := lab.folder / "link").symlink_to(program)
    client = start(turnout, f"app:{program} -> block")
    assert json.loads(turnout("explain", "a.example", "--app", link, "--json"))["rule"] == 1
    [outcome] = client.explain([ExplainQuery("a.example", app=str(link))])
    assert outcome.explanation.rule is None


def test_stale_misshapen_and_oversized_writes_change_nothing(turnout):
    client = start(turnout)
    stale = client.status().revision
    client.add_rule("first.example")
    client.add_rule("second.example")
    client.remove_rule("second.example")
    assert "second.example" not in turnout.config.read_text()
    before = turnout.config.read_bytes()
    writes = {
        routes.SAVE_CONFIG: NewConfigText(client.call(routes.CONFIG).text + "# more\n", ""),
        routes.EDIT: edits.EditRequest([edits.ReplaceRules(["b.example"])]),
        routes.IMPORT_PROFILE: ProfileImport(PROFILE),
        routes.ROUTE_APPS: AppRoutes({}, mode="inclusive"),
    }
    fields = {route: getattr(route.takes, "__struct_fields__", ()) for route in routes.ALL}
    assert set(writes) == {route for route in routes.ALL if "revision" in fields[route]}
    for route, message in writes.items():
        with pytest.raises(Conflict):
            client.call(route, msgspec.structs.replace(message, revision=stale))
    for route in routes.ALL:
        if route.method == "POST":
            assert (
                send(turnout, "POST", route.path, b" " * (routes.body_limit(route.path) + 1))[0]
                == 413
            )
        if route.takes is Nothing:
            continue
        tries = [(f"{route.path}?unknown=1", None)]
        if route.method == "POST":
            bodies = b"", b"{", b"7", b"null", b"[7]", b'{"unknown": 1}', b"\xff", b"[" * 100_000
            tries = [(route.path, body) for body in bodies]
        for target, body in tries:
            status, reply = send(turnout, route.method, target, body)
            assert status == 400 and json.loads(reply)["error"], (target, body)
    assert turnout.config.read_bytes() == before
    for route, message in writes.items():
        revision = client.status().revision
        applied = client.call(route, msgspec.structs.replace(message, revision=revision))
        assert applied.revision != revision


def test_only_control_users_may_steer_a_root_daemon(turnout, lab):
    lab.folder.chmod(0o711)
    client = start(turnout)
    client.status()
    with as_user(GUEST), pytest.raises(AccessDenied):
        client.status()

    turnout.configure(nodes=[], control={"users": [GUEST]})
    client.reload()
    client.add_rule("root.example")
    with as_user(GUEST):
        client.add_rule("guest.example")
    with as_user(STRANGER):
        assert {send(turnout, route.method, route.path)[0] for route in routes.ALL} == {403}
        with pytest.raises(AccessDenied):
            client.add_rule("stranger.example")
    assert [rule.rule for rule in client.outline().rules] == ["root.example", "guest.example"]

    turnout.configure(nodes=[], control={"users": [STRANGER]})
    client.reload()
    with as_user(GUEST), pytest.raises(AccessDenied):
        client.status()


def test_no_reply_holds_a_secret(turnout):
    secret = "hunter2"
    client = start(
        turnout,
        "list:ads -> block",
        "a.example -> home",
        nodes=[("home", f"socks5://ann:{secret}@{CLOSED}"), ("web", f"http://a:{secret}@{CLOSED}")],
        dns={"names": {"b.example": [f"https://{CLOSED}/{secret}"]}},
        proxy={"users": {"ann": secret}},
        probe=f"http://{CLOSED}/{secret}",
        groups={"both": {"nodes": ["home", "web"], "url": f"http://{CLOSED}/?{secret}"}},
        lists={"ads": f"http://ann:{secret}@{CLOSED}/{secret}"},
        subscriptions={"shop": f"http://{CLOSED}/{secret}"},
    )
    answers = [
        client.apply(edits.AddNode("wg", wg_quick=FILE)),
        client.test_nodes(NodeTestRequest(["home", "both"])),
        client.explain([ExplainQuery(name) for name in ("a.example", "b.example")]),
        client.lists(),
    ]
    with client.events(log=True) as events:
        answers.append(next(events))
    replies = [msgspec.json.encode(answers)]
    for route in routes.ALL:
        if route.method == "GET" and route not in (routes.EVENTS, routes.APP_ICON):
            query = "?name=default" * (route is routes.EXPORT_PROFILE)
            status, reply = send(turnout, "GET", route.path + query)
            assert status == 200, (route.path, reply)
            replies.append(reply)
    said = b"".join(replies).decode()
    assert CLOSED in said and secret in turnout.config.read_text()
    assert secret not in said and PRIVATE not in said
