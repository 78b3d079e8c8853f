"""The kill switch while the machine shuts down, as a stand-in for `systemctl` reports it."""

import os
import signal

import pytest

from tests.lab.machine import SEARCH_PATH, need, need_tun
from tests.lab.plan import LAN_HOST
from tests.lab.probe import ask_around, knock
from tests.lab.program import PROGRAM

# `ip netns exec` has made a mount namespace already.
UNDER_SYSTEMD = 'mount -t tmpfs none /run; mkdir -p /run/systemd/system; exec "$@"'


def under_systemd(lab, turnout, state):
    """The command and the environment in which `turnout` finds the machine in that state."""
    stand_in = lab.folder / "bin/systemctl"
    stand_in.parent.mkdir(exist_ok=True)
    stand_in.write_text(f"#!/bin/sh\necho {state}\n")
    stand_in.chmod(0o755)
    environment = turnout.env | {"PATH": f"{stand_in.parent}{os.pathsep}{SEARCH_PATH}"}
    return ["sh", "-ec", UNDER_SYSTEMD, "sh", PROGRAM], environment


def run_and_stop(lab, turnout, state, how=signal.SIGTERM):
    need("nft"), need_tun()
    turnout.configure(nodes=["socks"], gateway={"enabled": True}, kill_switch="on")
    command, environment = under_systemd(lab, turnout, state)
    log = lab.folder / "turnout.log"
    turnout.process = lab.host.spawn(
        *command, "run", env=environment, log=log, ready=lambda: "ready" in turnout.output
    )
    assert turnout.stop(how) == 0


def leaks(lab):
    site = lab.site("secret.example")
    lab.wire.forget()
    knock(lab.host, *site.addresses)
    ask_around(lab.host, site.name)
    return bool(lab.wire.to(*site.addresses)) or lab.wire.shows(site.name)


@pytest.mark.parametrize(
    ("state", "how", "opens"),
    [
        ("running", signal.SIGTERM, True),
        ("degraded", signal.SIGTERM, True),
        ("stopping", signal.SIGTERM, False),
        ("maintenance", signal.SIGTERM, False),
        ("", signal.SIGTERM, False),
        ("", signal.SIGINT, True),
    ],
)
def test_only_a_person_opens_the_kill_switch(lab, turnout, state, how, opens):
    run_and_stop(lab, turnout, state, how)
    assert leaks(lab) == opens


@pytest.mark.parametrize("undo", [("down",), ("service", "guard")])
def test_a_flush_of_the_firewall_late_in_the_shutdown_leaks_nothing(lab, turnout, undo):
    before = lab.host.state()
    run_and_stop(lab, turnout, "stopping")
    command, environment = under_systemd(lab, turnout, "stopping")
    for _ in range(2):
        lab.host.run(*command, "service", "guard", "--stopping", env=environment)
    lab.host.run("nft", "flush ruleset")
    assert not leaks(lab)
    for address in LAN_HOST:
        lab.host.run(need("ping"), "-c1", address)

    turnout(*undo)  # by a person, or by the guard's unit after a soft reboot
    after = lab.host.state()
    assert after | {"firewall": before["firewall"]} == before
    lab.host.run("nft", "flush ruleset")
    assert leaks(lab)


def test_stopping_the_guard_at_another_time_changes_nothing(lab, turnout):
    run_and_stop(lab, turnout, "running", signal.SIGUSR1)
    before = lab.host.state()
    command, environment = under_systemd(lab, turnout, "running")
    lab.host.run(*command, "service", "guard", "--stopping", env=environment)
    assert lab.host.state() == before
