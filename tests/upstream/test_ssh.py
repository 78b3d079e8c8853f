"""SSH nodes, against a real SSH server."""

import asyncio
import os
import sys
from contextlib import suppress
from urllib.parse import quote

import asyncssh
import pytest

from tests.sing_box_server import folder_with_sing_box
from tests.upstream.peers import LOCAL, echoes, tcp_server, upstreams
from tests.upstream.test_link_forms import asks_dns_over_tcp
from turnout.core.protocols import Refused
from turnout.nodes.clash import link_from_clash
from turnout.nodes.sing_box import link_from_sing_box

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's engines")


def public(key):
    return key.export_public_key().decode().strip()


def test_a_login_goes_only_to_the_server_with_the_host_key(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(folder_with_sing_box(tmp_path)), prepend=os.pathsep)
    edwards, ours, stranger = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(3))
    others = [asyncssh.generate_private_key(kind) for kind in ("ecdsa-sha2-nistp256", "ssh-rsa")]
    private, logins = ours.export_private_key().decode(), set()

    class Server(asyncssh.SSHServer):
        def begin_auth(self, username):
            logins.add(username)
            return True

        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == "se#cret"

        def connection_requested(self, host, port, *origin):
            return host == LOCAL

    async def scenario():
        allowed = asyncssh.import_authorized_keys(public(ours))
        listening = asyncssh.listen(
            LOCAL,
            0,
            server_factory=Server,
            server_host_keys=[*others, edwards],
            authorized_client_keys=allowed,
            config=None,
            gss_host=None,
        )
        async with listening as server, tcp_server() as site:
            port = server.get_port()
            common, login = {"type": "ssh", "server": LOCAL}, f"se%23cret@{LOCAL}:{port}"
            clash = {"username": "clash", "private-key": private, "host-key": [public(others[1])]}
            box = {"user": "box", "private_key": private.splitlines(), "host_key": public(edwards)}
            good = {
                "link": f"ssh://link:{login}?hk={public(edwards).split()[1]}",
                "any": f"ssh://any:{login}?insecure=1",
                "clash": link_from_clash(common | clash | {"port": port}),
                "box": link_from_sing_box(common | box | {"server_port": port}),
            }
            wrong = {"wrong": f"ssh://wrong:{login}?hk={quote(public(stranger))}"}
            async with upstreams(good | wrong) as manager:
                for name in good:
                    assert await echoes(manager.dialer(name), LOCAL, site), name
                    await asks_dns_over_tcp(manager.dialer(name))
                with suppress(Refused, OSError):
                    assert not await echoes(manager.dialer("wrong"), LOCAL, site)
            assert logins == set(good)

    asyncio.run(scenario())
