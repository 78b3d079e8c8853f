"""The real control API on a real socket, in front of a small daemon that carries no traffic."""

import asyncio
import os
import threading
import time
from contextlib import contextmanager

import uvloop

from turnout.api.listener import serve_control
from turnout.config.compiled import build_classifier
from turnout.config.store import ConfigStore
from turnout.control.messages import Applied, FlowCounts, Listener, LogEntry, NodeStatus, Status
from turnout.core.networks import UNIDENTIFIED
from turnout.router.standalone import OfflineExplainer

# Resolvers on a closed loopback port, so that no test can ask a real one.
SAFE_DNS = "dns: {direct: ['127.0.0.1:9'], tunnel: ['127.0.0.1:9']}\n"


class IdleDaemon:
    def __init__(self, path):
        self.store = ConfigStore(path)
        self.config = self.store.load()
        self.started = time.time()
        self.open_flows = []
        self.entries = []
        self.requests = []
        self.attachment = UNIDENTIFIED
        self.close_off = lambda port: None

    def record(self, message):
        number = len(self.entries) + 1
        self.entries.append(
            LogEntry(id=number, time=time.time(), kind="event", level="info", message=message)
        )

    async def status(self):
        config = self.config
        return Status(
            version="1",
            pid=os.getpid(),
            started=self.started,
            config=str(config.path),
            revision=config.revision,
            profile=config.profile,
            enabled=config.active.enabled,
            mode=config.active.mode,
            rules=len(config.active.rules),
            selected=config.selected,
            nodes=[
                NodeStatus(
                    name=name, description=node.describe(), selected=True, up=False, problem="idle"
                )
                for name, node in config.nodes.items()
            ],
            listeners=[Listener("socks", "::1", 1080, ["tcp", "udp"])],
            gateway=False,
            kill_switch="off",
            flows=FlowCounts(open=len(self.open_flows), total=7, refused=0, nameless=0),
            warnings=[],
        )

    async def flows(self, owners):
        return self.open_flows

    def log(self, after, limit):
        return self.entries[after:][-limit:]

    async def explain(self, query):
        def answer():
            with OfflineExplainer(self.config) as explainer:
                return explainer.explain([query])[0]

        self.requests.append(query)
        return await asyncio.to_thread(answer)

    async def reload(self):
        self.config = self.store.load()
        return Applied(config=str(self.config.path), revision=self.config.revision)

    async def edit(self, request):
        self.requests.append(request)
        with self.store.edit(request) as edited:
            build_classifier(edited.config)
        self.config = edited.config
        return Applied(
            config=str(self.config.path),
            revision=self.config.revision,
            ended_flows=2,
            summary=list(edited.summary),
        )


@contextmanager
def serving(daemon, path):
    loop = uvloop.new_event_loop()
    try:
        server = loop.run_until_complete(serve_control(daemon, path))
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield daemon
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(server.close())
    finally:
        loop.close()
