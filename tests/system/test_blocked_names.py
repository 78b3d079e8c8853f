"""Names that the resolver blocks are logged and counted, within bounds."""

from tests.lab.clients import Client
from tests.lab.plan import LAN_HOST
from turnout.control.client import ControlClient
from turnout.core.verdict import BLOCK, Verdict
from turnout.monitoring.flow_log import log_entries
from turnout.router.blocked_names import MAX_NAMES, MAX_NAMES_EACH
from turnout.router.table import FlowTable


def test_each_query_is_a_hit_and_repeats_share_a_line_that_names_the_device(turnout, lab):
    site, guest = lab.site(), Client(lab.lan)
    address = LAN_HOST.v4
    settings = {"nodes": ["socks"], "gateway": {"lan": ["lan0"]}, "devices": {"tablet": address}}
    turnout.serve("gateway", "ads.example -> block", "bank.example", **settings)

    def logged(name):
        [line] = [line for line in turnout("log").splitlines() if name in line]
        return line

    assert guest.route(site.v4) == "socks"
    for _ in range(20):  # most get the ready reply
        assert guest.resolve("cdn.ads.example") == []
    guest.query("cdn.ads.example", tcp=True)
    asker = f"from {address} (tablet)"
    assert logged("cdn.ads.example").endswith(f"-> block (rule 1) {asker}: asked 21 times")
    assert ControlClient(turnout.state / "control.sock").rules().rules[0].hits == 21
    assert asker in logged(site.v4)

    turnout("kill-switch", "lockdown")
    assert guest.resolve("www.bank.example") == []
    assert "lockdown" in logged("www.bank.example")


def test_a_chatty_device_pushes_out_only_its_own_names():
    table, verdict = FlowTable(), Verdict(BLOCK, 1, text="ads.example -> block")

    def names():
        return [entry.flow.name for entry in log_entries(table, 0, 10_000)]

    table.note_blocked_name("quiet.ads.example", ("192.0.2.1", 1), verdict)
    for number in range(3000):
        table.note_blocked_name(f"{number}.ads.example", ("192.0.2.2", 1), verdict)
    assert len(names()) == 1 + MAX_NAMES_EACH and names()[-1] == "2999.ads.example"
    for number in range(3000):
        table.note_blocked_name(f"{number}.ads.example", (f"198.51.100.{number % 200}", 1), verdict)
    assert len(names()) == MAX_NAMES and names()[0] == "quiet.ads.example"
    assert table.hits == {verdict.text: 6001}
