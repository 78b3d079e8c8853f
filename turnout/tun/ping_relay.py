"""Carries a ping for a stand-in address to the real one, and its echo back."""

import asyncio
import socket
import sys

from turnout.core.addresses import family_of
from turnout.core.protocols import Refusal, Refused
from turnout.ext.packets import Packet, checksum
from turnout.tun.crafting import echo_reply
from turnout.upstream.sockets import refusal_for

ECHO_TIMEOUT = 3.0


async def relay_ping(ping: Packet, address: str, mark: int | None) -> bytes | None:
    """The reply for the client, once `address` has really answered. None if it does not."""
    if sys.platform != "linux" or mark is None:
        raise Refused(Refusal.UNSUPPORTED, "a stand-in address cannot be pinged on this system")
    is_ipv6, echoed = ":" in address, ping.payload[4:]
    if is_ipv6:  # the kernel fills in the checksum
        protocol, request, answer = socket.IPPROTO_ICMPV6, b"\x80\0\0\0" + echoed, b"\x81"
    else:
        summed = checksum(b"\x08\0\0\0" + echoed).to_bytes(2)
        protocol, request, answer = socket.IPPROTO_ICMP, b"\x08\0" + summed + echoed, b"\0"
    try:
        with socket.socket(family_of(address), socket.SOCK_RAW, protocol) as raw:
            raw.setblocking(False)
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            raw.connect((address, 0))
            raw.send(request)
            async with asyncio.timeout(ECHO_TIMEOUT):
                while True:
                    data = await asyncio.get_running_loop().sock_recv(raw, 65_535)
                    message = data if is_ipv6 else data[(data[0] & 15) * 4 :]
                    if message[:1] == answer and message[4:] == echoed:
                        return echo_reply(ping)
    except TimeoutError:
        return None
    except OSError as error:
        raise refusal_for(error.errno, f"cannot ping {address}") from None
