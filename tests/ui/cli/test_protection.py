import socket
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux serves a LAN")
def test_the_lan_is_set_with_the_gateway_or_not_at_all(cli):
    assert "interface's name" in cli("gateway", "on", "--lan", 'eth"1', status=2).stderr
    assert not cli.load().gateway.enabled
    assert "hosts on eth1, eth2" in cli("gateway", "on", "--lan=eth1", "--lan=eth2").stdout
    assert cli.load().gateway.lan == ("eth1", "eth2")
    cli("gateway", "off", "--no-lan")
    assert cli.load().gateway.lan == ()


def test_after_a_crash_the_status_says_what_opens_the_network(cli, monkeypatch):
    (cli.folder / "state").mkdir()
    monkeypatch.chdir(cli.folder / "state")
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind("control.sock")
    assert "sudo turnout down" in cli("status", status=1).stderr
