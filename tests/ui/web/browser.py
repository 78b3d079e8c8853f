"""The system's Chromium, run on a machine of the lab so that it can reach nothing else."""

import re
import shlex

import yaml

from tests.lab.machine import TIMEOUT, need
from tests.lab.plan import LAN_GATEWAY

DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 360, "height": 740}

_NO_NAMES = f"MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE {LAN_GATEWAY.v4}"

# Chromium itself logs each refusal and each lost connection, which the page then handles.
_HANDLED = re.compile(r"Failed to load resource: (net::ERR_|.* status of (40[0139]|413))")


class Browser:
    def __init__(self, playwright, lab, turnout, machine=None):
        machine = machine or lab.host
        launcher = lab.folder / f"chromium-in-{machine.name}"
        command = shlex.join([need("ip"), "netns", "exec", machine.name, need("chromium")])
        launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        launcher.chmod(0o700)
        self._turnout = turnout
        self._chromium = playwright.chromium.launch(
            executable_path=launcher,
            args=[f"--host-resolver-rules={_NO_NAMES}", "--disable-gpu"],
            env={"HOME": str(lab.folder), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"},
        )
        self.log_throttle = []  # script errors, and violations of the content security policy

    def open(self, screen=None, *, link=None, viewport=DESKTOP, **options):
        """A page in a fresh profile, signed in as `turnout web` does it."""
        context = self._chromium.new_context(viewport=viewport, reduced_motion="reduce", **options)
        context.set_default_timeout(TIMEOUT * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: self.log_throttle.append(error.stack))
        page.on("console", self._hear)
        page.goto(link or self._turnout("web", "--print").strip())
        page.locator("h1").wait_for()
        if screen:
            visit(page, screen)
        return page

    def _hear(self, message):
        if message.type in ("error", "warning") and not _HANDLED.match(message.text):
            self.log_throttle.append(f"{message.text} at {message.location['url']}")

    def close(self):
        self._chromium.close()


def visit(page, screen):
    page.evaluate("screen => { location.hash = `#/${screen}` }", screen)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def tick_box(page, name):
    return page.get_by_role("checkbox", name=name, exact=True)


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def answer(page, choice):
    """Presses a button of the dialog, and waits until that has gone."""
    button(page.get_by_role("dialog"), choice).click()
    page.get_by_role("dialog").wait_for(state="detached")


def saved_rules(turnout):
    return yaml.safe_load(turnout.config.read_text())["split_tunnel"]["rules"]
