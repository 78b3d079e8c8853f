from turnout.engines.common import ChildUser
from turnout.engines.xray import child_config, outbound
from turnout.nodes.links import parse_link
from turnout.nodes.xray import link_from_xray

NODE = parse_link("trojan://secret@a.test:443?type=ws&path=/p")


def test_an_address_replaces_the_name_only_for_dialling():
    written = outbound(NODE, "t", address="192.0.2.1")
    assert written["settings"]["servers"][0]["address"] == "192.0.2.1"
    assert written["streamSettings"]["tlsSettings"]["serverName"] == "a.test"
    assert written["streamSettings"]["wsSettings"]["host"] == "a.test"
    assert outbound(NODE, "t")["settings"]["servers"][0]["address"] == "a.test"


def test_a_host_with_no_sni_is_the_name_in_tls():
    def name_in(options):
        written = outbound(parse_link(f"trojan://secret@192.0.2.1:443?{options}"), "t")
        return written["streamSettings"]["tlsSettings"]["serverName"]

    assert name_in("type=tcp&host=a.test") == name_in("type=ws&host=a.test") == "a.test"
    assert name_in("type=tcp&host=a.test&sni=b.test") == "b.test"
    assert name_in("type=tcp&host=%2F") == "192.0.2.1"


def test_the_child_drops_unclaimed_traffic_and_outlasts_silence():
    config = child_config([ChildUser("u", "p", NODE, "192.0.2.1")], 1080, None)
    assert [item["protocol"] for item in config["outbounds"]] == ["blackhole", "trojan"]
    timers = config["policy"]["levels"]["0"]
    assert timers["connIdle"] > 3600 and timers["downlinkOnly"] > 30


def test_hysteria_is_kept_alive_within_quics_idle_limit():
    for query in ("", "?obfs=salamander&obfs-password=x"):
        masks = outbound(parse_link(f"hy2://pw@a.test{query}"), "t")["streamSettings"]["finalmask"]
        assert 2 <= masks["quicParams"]["keepAlivePeriod"] <= 15
        assert ("udp" in masks) == bool(query)


def test_outbounds_can_be_imported_again():
    for link in (
        "hy2://pw@a.test:443?sni=a.test&alpn=h3",
        "hy2://pw@a.test:443,500-600?sni=a.test&alpn=h3&obfs=gecko&obfs-password=x",
        "https://me:pw@a.test:443?sni=b.test",
    ):
        written = outbound(parse_link(link), "t")
        assert parse_link(link_from_xray(written)) == parse_link(link)
