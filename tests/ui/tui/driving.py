"""Drives the terminal UI through Textual's pilot, and reads what is on its screen."""

import asyncio
import functools
import time
from contextlib import asynccontextmanager

import pytest
from textual import events

from tests.lab.machine import TIMEOUT
from turnout.control.client import ControlClient
from turnout.ui.tui.app import TurnoutApp
from turnout.ui.tui.backend import Backend


def piloted(test):
    """Lets pytest run a test that is a coroutine."""

    @functools.wraps(test)
    def run(*args, **fixtures):
        asyncio.run(test(*args, **fixtures))

    return run


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def cursor(self):
        return next((line for line in self.screen.splitlines() if line.startswith("> ")), "")

    async def press(self, *keys):
        """All at once, as over a slow link."""
        for key in keys:
            character = key if len(key) == 1 else " " if key == "space" else None
            name = {" ": "space", "/": "slash", "?": "question_mark"}.get(key, key)
            self.app.post_message(events.Key(name, character))
        await self.pilot.pause(0.03)

    async def type(self, text):
        await self.press(*text)

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self.pilot.pause(0.03)

    async def until(self, probe, what="it is so"):
        give_up = time.monotonic() + TIMEOUT
        while not probe():
            if time.monotonic() > give_up or self.app.crash:
                pytest.fail(f"gave up waiting until {what}:\n{self.screen}")
            await asyncio.sleep(0.02)

    async def sees(self, *texts):
        """Also where a line was wrapped."""

        def all_there():
            words = " ".join(self.screen.replace("│", " ").split())
            return all(" ".join(text.split()) in words for text in texts)

        await self.until(all_there, f"the screen shows {texts}")


@asynccontextmanager
async def opened(config, state, size=(80, 24)):
    app = TurnoutApp(Backend(config, ControlClient(state / "control.sock")))
    async with app.run_test(size=size) as pilot:
        yield User(pilot)
