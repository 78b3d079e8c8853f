import pytest

from tests.proxy.conftest import rig
from tests.proxy.rig import Rig
from tests.xray_server import NAME, xray_server
from turnout.nodes.links import parse_link
from turnout.relay import make_relay

__all__ = ["rig"]


@pytest.fixture(scope="module")
def vless(tmp_path_factory):
    with xray_server(tmp_path_factory.mktemp("server")) as links:
        yield parse_link(links["vless"].replace(NAME, "127.0.0.1"))


@pytest.fixture
def native(vless):
    """A rig with a real node, whose `dialled` are the clients that the fast path dialled for."""
    loop = pytest.importorskip("uvloop").new_event_loop()
    rig = Rig(loop, make_relay, nodes={"node": vless}, selected="node")
    rig.apply(mixed_port=0)
    rig.resolver, rig.dialled, rig.silent = rig.router.judge.resolver, [], []
    rig.resolver.ttl, rig.resolver.hosts = 600, dict.fromkeys(["a.test", "site.test"], "127.0.0.1")
    acceptor = rig.router.relay.acceptor
    enter = acceptor.on_new_flows

    def note_and_enter(flows):
        rig.dialled.extend(flow.client for flow in flows)
        enter(flows)

    acceptor.on_new_flows = note_and_enter
    yield rig
    rig.close()
