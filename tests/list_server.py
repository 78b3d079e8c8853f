"""A web server on loopback whose pages a test sets, and a proxy node that notes what it carries."""

import hashlib
import select
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


class _Server(ThreadingTCPServer):
    """Unlike `HTTPServer`, it asks no resolver for its own name."""

    daemon_threads = True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """A page is its body, or a whole answer if it starts with `HTTP/`."""
        page = self.server.pages.get(self.path.partition("?")[0])
        tag = f'"{hashlib.sha256(page or b"").hexdigest()}"'
        status = 404 if page is None else 304 if self.headers["If-None-Match"] == tag else 200
        self.server.seen.append((self.path, status, self.headers))
        if page and page.startswith(b"HTTP/"):
            self.wfile.write(page)
            return
        body = page if status == 200 else b""
        self.send_response(status)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self):
        """Every name is at 127.0.0.1."""
        self.server.tunnelled.append(self.path)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while ready := select.select(list(other), [], [], 10)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                other[ready[0]].sendall(data)

    def log_message(self, *_):
        pass


@contextmanager
def list_server(tls=None, address="127.0.0.1"):
    with _Server((address, 0), _Handler) as server:
        server.pages, server.seen, server.tunnelled = {}, [], []
        server.handle_error = lambda *_: None
        server.port = server.server_address[1]
        server.url = f"http://{address}:{server.port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
