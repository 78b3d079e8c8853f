"""The direct and the tunnel resolver, which can be dead, slow or lying."""

import asyncio
import socket

import dns.flags
import dns.message
import dns.rdatatype
import dns.rrset

from soak import plan
from tests.lab.plan import DIRECT_RESOLVER

LIED_ABOUT = {
    f"lie-{kind}-{route}.{plan.zone('direct')}": sites[route]
    for kind, sites in (("listed", plan.LISTED), ("named", plan.NAMED))
    for route in plan.ROUTES[1:]
}


def _records(name, kind, pair, ttl=0):
    address = pair.v4 if kind == dns.rdatatype.A else pair.v6
    return dns.rrset.from_text(f"{name}.", ttl, "IN", kind, address)


def _reply(query, name, pair, ttl=0):
    reply = dns.message.make_response(query, recursion_available=True)
    if (kind := query.question[0].rdtype) in (dns.rdatatype.A, dns.rdatatype.AAAA):
        reply.answer.append(_records(name, kind, pair, ttl))
    return reply


class Resolver(asyncio.DatagramProtocol):
    def __init__(self, machine, address, findings):
        self._machine, self._address, self._findings = machine, address, findings
        self._transport = None
        self.ttl = 0  # so that each look-up must reach the server
        self.asked = set()
        self.last_port = 0  # of the latest query that came directly
        self.silent = False
        self.delay = 0.0
        self.lies = None  # a source of random choices, while it lies

    async def open(self):
        with self._machine.entered():
            bound = socket.socket(type=socket.SOCK_DGRAM)
        bound.bind((self._address, plan.RESOLVER_PORT))
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_datagram_endpoint(lambda: self, sock=bound)

    async def close(self):
        self._transport.abort()
        await asyncio.sleep(0)

    def datagram_received(self, data, asker):
        query = dns.message.from_wire(data)
        name = query.question[0].name.to_text(omit_final_dot=True).lower()
        self._check(name, asker)
        if self.silent:
            return
        reply = _reply(query, name, LIED_ABOUT.get(name) or plan.addresses_of(name), self.ttl)
        replies = self._forge(query, name, reply) if self.lies else [reply.to_wire()]
        asyncio.get_running_loop().call_later(self.delay, self._send, replies, asker)

    def _check(self, name, asker):
        """Each name must come by its own route, and to that route's resolver."""
        taken, route = plan.route_from(asker[0]), plan.route_of_name(name)
        is_direct = self._address == DIRECT_RESOLVER
        self.asked.add(name)
        if taken == "direct":
            self.last_port = asker[1]
        if name.endswith(".invalid"):  # a health check
            return
        if taken != route or is_direct != (route == "direct"):
            kind = (
                "leak" if route != "direct" and (is_direct or taken == "direct") else "wrong route"
            )
            self._findings.add(kind, f"{name} was asked of {self._address} by way of {taken}")

    def _send(self, replies, asker):
        for reply in replies if not self._transport.is_closing() else ():
            self._transport.sendto(reply, asker)

    def _forge(self, query, name, truth):
        """Replies that a careful resolver can tell from the truth, which may or may not follow."""
        forged = _reply(query, name, plan.POISON)
        match self.lies.randrange(6):
            case 0:
                forged.id ^= 1
            case 1:
                other = dns.message.make_query(f"other.{name}", query.question[0].rdtype)
                forged.question = other.question
            case 2:
                stray = f"stray.{name}"
                forged.answer = [_records(stray, dns.rdatatype.A, plan.POISON), *truth.answer]
            case 3:
                forged.flags |= dns.flags.TC  # and nothing listens on TCP
            case 4:
                return [forged.to_wire()[: -self.lies.randrange(1, 14)]]
            case 5:
                return [query.id.to_bytes(2) + self.lies.randbytes(40)]
        return [forged.to_wire(), truth.to_wire()][: self.lies.randint(1, 2)]
