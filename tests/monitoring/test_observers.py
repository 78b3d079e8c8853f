"""What is told, what is kept quiet, and the bounds."""

import time
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.threaded import NO_PORTS, ThreadedDaemon
from turnout.control.messages import Total
from turnout.core.classifier import Classifier
from turnout.core.verdict import Verdict
from turnout.monitoring import app_traffic, metrics
from turnout.monitoring.app_traffic import RECENT_SECONDS, AppTraffic
from turnout.monitoring.events import Notices
from turnout.monitoring.node_watch import NodeEvents
from turnout.router.flow import Flow
from turnout.router.snapshot import Snapshot


def flow_by(way, host="198.51.100.1", port=443, number=1):
    flow = Flow("tun", "tcp", ("192.0.2.1", 1), host, port, id=number, started=time.time() + 1)
    flow.facts.address, flow.way, flow.verdict = host, way, Verdict(way, None, "default")
    return flow


def snapshot_at(revision, paused=False):
    return Snapshot(SimpleNamespace(revision=revision), Classifier((), "exclusive"), paused)


def test_a_blip_is_not_told_and_a_flapping_node_ends_up_down():
    story = NodeEvents()
    assert not any(story.health(second % 2 == 0, second) for second in range(60))
    told = [story.health(second % 20 < 10, second) for second in range(100, 1000)]
    assert list(filter(None, told)) == ["down", "up"] * 3 + ["down"]
    assert list(filter(None, (story.health(False, second) for second in range(1000, 1400)))) == [
        "up"
    ]


def test_slow_is_measured_against_the_nodes_own_baseline():
    def told(*latencies):
        story = NodeEvents()
        return [index for index, each in enumerate(latencies) if story.measured(each)]

    assert told(*[900] * 30) == []
    assert told(2, 2, 2, 50, 50, 50) == []
    assert told(40, 40, 40, 500, 500, 40, 500, 500) == []
    assert told(40, 40, 40, *[500] * 30) == [5]


def test_failed_checks_fail_a_node_unless_its_flows_are_answered():
    story = NodeEvents()

    def fail_three_checks():
        for _ in range(3):
            assert story.failing is None
            story.failed("silence")

    fail_three_checks()
    assert story.failing == "silence"
    story.answered()  # so the checks ask the wrong thing
    fail_three_checks()
    assert story.failing is None and not story.is_in_doubt
    for _ in range(3):
        story.unanswered()
    assert story.is_in_doubt
    fail_three_checks()
    assert story.failing == "silence"
    story.measured(10)
    fail_three_checks()
    assert story.failing == "silence"


def test_an_app_is_on_the_vpn_only_while_its_node_answers():
    traffic, flow = AppTraffic(), flow_by("home")
    flow.route = "group"
    traffic.see("mail", flow, 0)

    def shown(**health):
        statuses = traffic.statuses({}, {}, metrics.Sums(), 1, health.get)
        return statuses.apps[0].state, statuses.works

    assert shown(home="untried") == ("waiting", False)
    assert shown(home="up") == ("vpn", True)
    assert shown(home="down", group="down") == ("blocked", False)
    assert shown(home="down", group="up") == ("inactive", False)


def test_a_changed_route_is_told_once_unless_an_edit_explains_it():
    notices, snapshot = Notices(), snapshot_at("a")
    watch = app_traffic.Reroutes(notices, snapshot)
    watch.check("mail", None, flow_by("home"), snapshot)
    watch.check("mail", None, flow_by("other node"), snapshot)
    watch.check("mail", None, flow_by("direct", "198.51.100.2"), snapshot)
    watch.follow(snapshot := snapshot_at("b"))
    watch.check("mail", None, flow_by("direct"), snapshot)
    watch.check("chat", "tunnel", flow_by("direct"), snapshot_at("b", paused=True))
    watch.check("chat", "tunnel", flow_by("direct", "192.168.1.1"), snapshot)
    assert notices.after(0) == []

    watch.follow(snapshot := snapshot_at("b"))  # as after a download
    for way in ("home", "direct") * 5:
        watch.check("mail", None, flow_by(way), snapshot)
    assert [(each.subject, each.level) for each in notices.after(0)] == [
        ("mail", "info"),
        ("mail", "warning"),
    ]
    for number in range(100):
        watch.check(f"app{number}", "tunnel", flow_by("direct"), snapshot)
    assert len(notices.after(0)) == app_traffic.MAX_NOTICES_A_MINUTE


def test_lan_and_dns_do_not_mix_an_app_and_old_flows_are_forgotten():
    traffic = AppTraffic()

    def state(now):
        return traffic.statuses({}, {}, metrics.Sums(), now).apps[0].state

    for number, place in enumerate([("10.0.0.1", 80), ("::1", 80), ("198.51.100.9", 53)], 2):
        traffic.see("mail", flow_by("direct", *place, number), 0)
    traffic.see("mail", flow_by("home"), 0)
    assert state(1) == "vpn"
    traffic.see("mail", flow_by("direct", number=9), 10)
    assert [state(10), state(RECENT_SECONDS + 1), state(RECENT_SECONDS + 11)] == [
        "mixed",
        "direct",
        "inactive",
    ]


def test_full_totals_keep_the_biggest_rows_and_every_byte():
    sums, count = metrics.Sums(), 3 * metrics.MAX_KEYS
    sums.add("big", 1, 10**9, 0)
    for number in range(count):
        sums.add(str(number), 1, 1, 2)
    rows = sums.ranked()
    assert len(rows) <= metrics.MAX_KEYS and [row.key for row in rows[:2]] == ["big", metrics.OTHER]
    assert sum(row.flows for row in rows) == count + 1
    assert sum(row.received for row in rows) == 2 * count


def test_any_upstream_name_survives_as_a_label(tmp_path, monkeypatch):
    name = 'a "b"\\n\n} 1 東京'
    with ThreadedDaemon(tmp_path, monkeypatch) as running:
        status = running.start(NO_PORTS).client.status()
    text = metrics.render(status, [Total(key=name, sent=7)], 0, []).decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    [sample] = families["turnout_sent_bytes"].samples
    assert (sample.labels, sample.value) == ({"upstream": name}, 7)
