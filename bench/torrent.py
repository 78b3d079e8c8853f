"""A client that dials dead peers at a steady rate, as a torrent client does."""

import heapq
import random
import socket
import sys
import time


def dial(address: str, rate: float, seconds: float, timeout: float, spread: float) -> None:
    """Each attempt is given up after `timeout` seconds, give or take `spread`."""
    chance, attempts, began = random.Random(1), [], time.monotonic()
    for number in range(int(rate * seconds)):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        now = time.monotonic()
        while attempts and attempts[0][0] < now:
            heapq.heappop(attempts)[2].close()
        peer = socket.socket()
        peer.setblocking(False)
        peer.connect_ex((address, 10_000 + number % 50_000))
        heapq.heappush(attempts, (now + timeout + chance.uniform(-spread, spread), number, peer))


if __name__ == "__main__":
    dial(sys.argv[1], *map(float, sys.argv[2:]))
