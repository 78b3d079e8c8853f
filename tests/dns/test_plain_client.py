"""A query whose link closes under it is sent again without the full wait."""

import asyncio
from unittest.mock import Mock

import dns.message

from turnout.config.model import DnsServer
from turnout.dns import plain_client

SERVER = DnsServer("udp", "192.0.2.53")


def test_a_closed_link_is_replaced_before_the_repeat_is_due(monkeypatch):
    monkeypatch.setattr(plain_client, "RESEND_SECONDS", 3600)
    monkeypatch.setattr(plain_client, "LOOKS_BEFORE_RESEND", 360_000)
    links = []

    async def open_datagrams(receive):
        def send(query, host, port):
            if link is links[0]:
                link.closed = True
            else:
                reply = dns.message.make_response(dns.message.from_wire(query))
                receive(reply.to_wire(), host, port)

        links.append(link := Mock(closed=False, send=send))
        return link

    async def main():
        client = plain_client.PlainClient(SERVER, Mock(), share_port=False)
        query = dns.message.make_query("a.example", "A").to_wire()
        async with asyncio.timeout(20):
            return await client.exchange(Mock(open_datagrams=open_datagrams), query)

    assert asyncio.run(main()) and len(links) == 2
