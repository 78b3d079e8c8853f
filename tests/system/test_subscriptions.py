"""What the running daemon makes of a provider's account, and of a node that is itself."""

import sys

from tests.lab.clients import REFUSED
from tests.waiting import eventually
from turnout.control import routes
from turnout.control.client import ControlClient

WEB_PORT = 8099


def test_a_quota_that_runs_low_is_reported_without_disturbing_the_nodes(turnout, lab):
    (folder := lab.folder / "provider").mkdir()

    def publish(used):
        info = f"#subscription-userinfo: upload=0; download={used}; total=1000"
        (folder / "sub").write_text(f"{info}\nsocks://127.0.0.1:1080#Hello\n{lab.socks.link}#One")

    publish(100)
    log = lab.folder / "provider.log"
    argv = "-um", "http.server", "-b", "127.0.0.1", "-d", folder, str(WEB_PORT)
    lab.host.spawn(sys.executable, *argv, log=log, ready=lambda: "Serving" in log.read_text())
    subscriptions = {"acme": f"http://127.0.0.1:{WEB_PORT}/sub"}
    client = turnout.serve("socks", nodes=[], subscriptions=subscriptions)
    turnout("node", "update")
    [account] = turnout.status()["subscriptions"]
    assert (account["used"], account["notices"], account["warnings"]) == (100, ["Hello"], [])
    assert client.route(lab.site().v4) == "socks"

    publish(950)
    assert '"changed":false' in turnout("node", "update", "--json").replace(" ", "")
    assert any("quota left" in warning for warning in turnout.status()["warnings"])
    api = ControlClient(turnout.state / "control.sock")
    eventually(lambda: "subscription_ending" in [each.kind for each in api.call(routes.NOTICES)])


def test_a_node_whose_name_leads_to_turnouts_own_port_is_down(turnout, lab):
    hosts = {"hosts": {"loop.example": "127.0.0.1"}}
    client = turnout.serve("socks", nodes=[("loop", "socks5://loop.example:1080")], dns=hosts)
    eventually(lambda: "own port" in (turnout.status()["nodes"][0]["problem"] or ""))
    assert client.route(lab.site().v4) == REFUSED
    assert turnout.status()["flows"]["total"] <= 1
