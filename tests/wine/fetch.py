"""Runs on Windows: `fetch.py HOST` prints what HOST's site says by each of the two proxy ports."""

import http.client
import socket
import sys


def by_http(host):
    connection = http.client.HTTPConnection("127.0.0.1", 8080)
    connection.request("GET", f"http://{host}/")
    response = connection.getresponse()
    return response.read().decode() if response.status == 200 else "refused"


def by_socks(host):
    with socket.create_connection(("127.0.0.1", 1080)) as proxy, proxy.makefile("rb") as replies:
        proxy.sendall(b"\5\1\0")
        assert replies.read(2) == b"\5\0"
        proxy.sendall(b"\5\1\0\3" + bytes([len(host)]) + host.encode() + b"\0\x50")
        if replies.read(10)[1]:
            return "refused"
        proxy.sendall(f"GET / HTTP/1.0\r\nHost: {host}\r\n\r\n".encode())
        return replies.read().partition(b"\r\n\r\n")[2].decode()


print(by_http(sys.argv[1]), by_socks(sys.argv[1]))
