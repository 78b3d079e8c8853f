"""A server that knows the route that each payload must take, and checks the one that it took."""

import asyncio
import contextlib
import secrets

from soak import plan

KEY_SIZE = 64  # of a payload's first bytes, which tell it from every other


class Arrivals:
    def __init__(self, services, findings):
        self._findings = findings
        self._expected, self._routes = {}, {}
        self._is_checking = True
        services.tcp(plan.ARRIVAL_PORT, self._stream)
        services.udp(plan.ARRIVAL_PORT, self._note)

    def expect(self, payload, what, route):
        self._expected[payload[:KEY_SIZE]] = what, route

    def stop_checking(self):
        """Before the network is opened: a closed socket's kernel still resends what it held."""
        self._is_checking = False

    def new_payload(self, what, route):
        payload = secrets.token_hex(KEY_SIZE // 2).encode()
        self.expect(payload, what, route)
        return payload

    async def route_of(self, payload, seconds):
        """The route by which it last arrived, or None if it does not within that time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while payload[:KEY_SIZE] not in self._routes:
                    await asyncio.sleep(0.01)
        return self._routes.get(payload[:KEY_SIZE])

    async def _stream(self, seen, reader, writer):
        writer.write(self._note(seen, await reader.readexactly(KEY_SIZE)))

    def _note(self, seen, payload):
        """A direct payload may take a tunnel while its program is unknown; its sender checks it."""
        key, taken = payload[:KEY_SIZE], plan.route_from(seen.source)
        what, route = self._expected.get(key, ("an unknown payload", None))
        if self._is_checking and route != "direct" and taken != route:
            kind = "leak" if taken == "direct" else "wrong route"
            self._findings.add(kind, f"{what} came by {taken}: {seen}")
        self._routes[key] = taken
        return payload
