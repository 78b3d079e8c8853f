"""The real gateway on a real Mac. It takes over that machine's network, so it must be asked for.

TURNOUT_TEST_SERVER is the IPv4 address of a web server of yours, on port 80 beyond the router.
"""

import http.client
import os
import socket
import subprocess
import sys
from contextlib import closing

import dns.message
import dns.query
import pytest

pytestmark = [
    pytest.mark.other_os,
    pytest.mark.skipif(
        sys.platform != "darwin" or os.environ.get("TURNOUT_TEST_MAC") != "1",
        reason="needs a spare Mac, root and TURNOUT_TEST_MAC=1",
    ),
]

BLOCKED = "198.51.100.1"
CONFIG = f"""
gateway: {{enabled: true}}
proxy: {{socks_port: false, http_port: false}}
dns: {{port: false, direct: ['127.0.0.1:9'], tunnel: ['127.0.0.1:9']}}
split_tunnel:
  mode: inclusive
  rules: ['SERVER -> direct', '{BLOCKED} -> block', 'blocked.example -> block']
"""


def test_the_gateway_captures_and_then_restores(tmp_path):
    from turnout.tun.routes_darwin import survey
    from turnout.tun.system_darwin import Mac

    server = os.environ["TURNOUT_TEST_SERVER"]

    def fetch():
        with closing(http.client.HTTPConnection(server, timeout=10)) as connection:
            connection.request("HEAD", "/")
            return connection.getresponse().status

    def network():
        return set(survey(Mac().run).routes), Mac().run("scutil", "--dns").count("198.19.")

    (config := tmp_path / "config.yaml").write_text(CONFIG.replace("SERVER", server))
    env = os.environ | {"TURNOUT_CONFIG": str(config), "TURNOUT_STATE": str(tmp_path / "state")}
    program = [sys.executable, "-c", "from turnout.ui.cli.main import main; main()"]
    before, output = network(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    status = fetch()
    with subprocess.Popen([*program, "run"], env=env, text=True, **output) as daemon:
        try:
            assert any("ready" in line for line in daemon.stdout)
            assert "utun" in Mac().run("route", "-n", "get", BLOCKED)
            assert "utun" in Mac().run("route", "-n", "get", server)
            assert fetch() == status
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((BLOCKED, 4000), timeout=5)
            query = dns.message.make_query("blocked.example", "A")
            for ask in (dns.query.udp, dns.query.tcp):  # TCP goes through the rewriting
                assert query.is_response(ask(query, BLOCKED, timeout=5))
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    assert network() == before
