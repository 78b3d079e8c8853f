"""Imports a document, and asks Turnout and the real engine where flows go."""

import asyncio
import json
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

from tests.routing import TableResolver
from turnout.apps.owners.lookup import Owners
from turnout.config.compiled import build_classifier
from turnout.config.edits import EditRequest
from turnout.config.store import ConfigStore
from turnout.control.messages import ExplainQuery
from turnout.convert.importing.detection import read_foreign
from turnout.convert.importing.findings import Existing
from turnout.convert.importing.plan import make_plan
from turnout.router.explain import _flow_of
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot


def imported(folder, document):
    text = document if isinstance(document, str) else json.dumps(document)
    nothing = Existing({}, "default", None, {})
    _, found = read_foreign(text.encode(), folder / "original", nothing)
    plan = make_plan(found, None, "imported")
    store = ConfigStore(folder / "config.yaml")
    with store.edit(EditRequest(plan.edits)):
        pass
    return store.load(), found


def turnout_routes(config, flows, hosts):
    snapshot, resolver = Snapshot(config, build_classifier(config)), TableResolver(hosts)
    judge = Judge(snapshot, lambda _: True, Owners(lambda _: []), lambda: resolver)

    async def route(host, port):
        flow = _flow_of(judge, ExplainQuery(host, port=port), is_daemon=False)
        await judge.settle(flow)
        if group := config.groups.get(flow.route):
            (node,) = group.usable_nodes  # the engine's choice is known only where there is one
            return node
        return flow.route

    return {flow: asyncio.run(route(*flow)) for flow in flows}


class _Signpost(socketserver.BaseRequestHandler):
    """A SOCKS server that dials nothing, and answers with the user name that it was given."""

    def handle(self):
        with suppress(OSError, IndexError), self.request.makefile("rb") as file:
            file.read(file.read(2)[1])
            self.request.sendall(b"\5\2")
            user = file.read(file.read(2)[1])
            file.read(file.read(1)[0])
            self.request.sendall(b"\1\0")
            kind = file.read(4)[3]
            file.read((file.read(1)[0] if kind == 3 else 4 if kind == 1 else 16) + 2)
            self.request.sendall(b"\5\0\0\1" + bytes(6))
            file.read(1)
            self.request.sendall(user + b"\n")


@contextmanager
def signpost():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Signpost) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def engine_routes(command, document, port, flows, log):
    with log.open("wb") as output:
        engine = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
    try:
        with engine.stdin:
            engine.stdin.write(json.dumps(document).encode())
        deadline = time.monotonic() + 30
        while "Xray" not in (said := log.read_text()) or " started" not in said:
            if "sing-box started" in said:
                break
            assert engine.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.02)
        return {flow: _ask(port, *flow) for flow in flows}
    finally:
        engine.kill()
        engine.wait()


def _ask(proxy, host, port):
    target = b"\3" + bytes([len(host)]) + host.encode()
    for kind, family in ((b"\1", socket.AF_INET), (b"\4", socket.AF_INET6)):
        with suppress(OSError):
            target = kind + socket.inet_pton(family, host)
    with (
        socket.create_connection(("127.0.0.1", proxy), 10) as client,
        client.makefile("rb") as file,
    ):
        client.sendall(b"\5\1\0")
        file.read(2)
        client.sendall(b"\5\1\0" + target + port.to_bytes(2))
        with suppress(ConnectionError):
            if (reply := file.read(4))[1:2] == b"\0":
                file.read(6 if reply[3] == 1 else 18)
                client.sendall(b"?")
                return file.readline().decode().strip() or "block"
    return "block"
