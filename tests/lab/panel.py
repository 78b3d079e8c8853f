"""A provider's panel on the host's loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


def serve_panel(lab, links, headers=None):
    """Returns the subscription's URL."""

    class Panel(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(links.encode())

        def log_message(self, *_):
            pass

    with lab.host.entered():
        server = HTTPServer(("127.0.0.1", 0), Panel)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    lab.exits.callback(server.server_close)
    lab.exits.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}/sub"
