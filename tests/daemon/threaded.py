"""The real daemon and its control socket on a thread, for tests that use blocking clients."""

import asyncio
import threading
from contextlib import ExitStack

import uvloop

from turnout.api import web_listener
from turnout.api.listener import serve_control
from turnout.config.store import ConfigStore
from turnout.control.client import ControlClient
from turnout.control.instance import sole_instance
from turnout.daemon.daemon import Daemon

# Resolvers on a closed loopback port, so that no test can ask a real one.
QUIET = "dns: {port: false, direct: ['127.0.0.1:9'], tunnel: ['127.0.0.1:9']}\n"
NO_PORTS = QUIET + "proxy: {socks_port: false, http_port: false}\n"


class ThreadedDaemon:
    def __init__(self, folder, monkeypatch):
        self.config, self.state = folder / "config.yaml", folder / "state"
        monkeypatch.setenv("TURNOUT_CONFIG", str(self.config))
        monkeypatch.setenv("TURNOUT_STATE", str(self.state))
        monkeypatch.setattr(web_listener, "USUAL_PORT", 0)  # other daemons share this loopback
        self.client = ControlClient(self.state / "control.sock")
        self.daemon = None

    def __enter__(self):
        self._held = ExitStack()
        self._held.enter_context(sole_instance(self.state))
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._held.close()

    def start(self, text=None):
        async def start():
            self.daemon = Daemon(ConfigStore(self.config), self.state)
            await self.daemon.start()
            self._control = await serve_control(self.daemon, self.state / "control.sock")

        if text is not None:
            self.config.write_text(text)
        self._run(start())
        return self

    def stop(self):
        if self.daemon is not None:
            self._run(self._control.close())
            self._run(self.daemon.stop(None))
            self.daemon = None

    def on_loop(self, function, *arguments):
        async def call():
            return function(*arguments)

        return self._run(call())

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)
