"""The DNS server behind every lab resolver's address."""

from typing import NamedTuple

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.lab.plan import Seen

LONGEST_CHAIN = 8
SOA = dns.rrset.from_text(".", 60, "IN", "SOA", "ns.example. admin.example. 1 60 60 60 60")


class Question(NamedTuple):
    name: str
    type: str
    transport: str
    seen: Seen


class Nameserver:
    def __init__(self, services):
        self.questions = []
        self._records = {}
        self._strays = []
        services.udp(53, lambda seen, query: self._answer(seen, query, "udp"))
        services.tcp(53, self._serve_stream)

    def set(self, name, kind, *values, ttl=60, route=None):
        """Replaces a name's records of one type: for everyone, or for askers on one route."""
        self._records[name, kind, route] = dns.rrset.from_text(f"{name}.", ttl, "IN", kind, *values)

    def alias(self, name, target):
        self.set(name, "CNAME", f"{target}.")

    def add_to_every_answer(self, name, kind):
        self._strays.append(self._records[name, kind, None])

    def routes(self, name):
        """The routes by which `name` was asked for."""
        return {asked.seen.route for asked in self.questions if asked.name == name}

    def resolvers(self, name):
        """The addresses at which `name` was asked for."""
        return {asked.seen.destination for asked in self.questions if asked.name == name}

    async def _serve_stream(self, seen, reader, writer):
        while size := int.from_bytes(await reader.readexactly(2)):
            reply = self._answer(seen, await reader.readexactly(size), "tcp")
            writer.write(len(reply).to_bytes(2) + reply)

    def _find(self, name, kind, route):
        return self._records.get((name, kind, route)) or self._records.get((name, kind, None))

    def _answer(self, seen, wire, transport):
        query = dns.message.from_wire(wire)
        name = query.question[0].name.to_text(omit_final_dot=True).lower()
        kind = dns.rdatatype.to_text(query.question[0].rdtype)
        self.questions.append(Question(name, kind, transport, seen))
        reply = dns.message.make_response(query, recursion_available=True)
        for _ in range(LONGEST_CHAIN):
            if kind == "CNAME" or not (alias := self._find(name, "CNAME", seen.route)):
                break
            reply.answer.append(alias)
            name = alias[0].target.to_text(omit_final_dot=True)
        if records := self._find(name, kind, seen.route):
            reply.answer += [records, *self._strays]
        else:
            reply.authority.append(SOA)
            if all(known != name for known, _, _ in list(self._records)):
                reply.set_rcode(dns.rcode.NXDOMAIN)
        room = 65535 if transport == "tcp" else max(512, query.payload)
        return reply.to_wire(max_size=room, prefer_truncation=True)
