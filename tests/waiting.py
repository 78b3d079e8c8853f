"""Polls a probe until it returns a true value, and fails the test if that takes too long."""

import asyncio
import time

import pytest

TIMEOUT = 30


def eventually(probe, what=None, *, timeout=TIMEOUT, every=0.01):
    """Blocks until `probe` returns a true value, and returns that."""
    give_up = time.monotonic() + timeout
    while not (value := probe()):
        _fail_after(give_up, what)
        time.sleep(every)
    return value


async def until(probe, what=None, *, timeout=TIMEOUT, every=0.002):
    """As `eventually`, but the event loop runs meanwhile."""
    give_up = time.monotonic() + timeout
    while not (value := probe()):
        _fail_after(give_up, what)
        await asyncio.sleep(every)
    return value


def _fail_after(give_up, what):
    if time.monotonic() > give_up:
        pytest.fail(f"gave up waiting until {what or 'the condition holds'}")
