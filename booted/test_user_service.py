"""A user's own unit, which serves the proxy ports without root."""

from booted.guest import wait_until
from booted.image import USER
from tests.lab.plan import TUNNEL_RESOLVER

THROUGH_THE_PROXY = "curl -4 -x socks5h://127.0.0.1:1080"


def unit(guest, name):
    return guest.attempt(f"systemctl --user show -P {name} turnout").stdout.strip()


def test_from_install_to_uninstall(lab, guest, package):
    lab.site("news.example"), lab.site("bank.example")
    guest.install(package)
    config = f"""\
nodes: {{home: "{lab.xray.link}"}}
dns: {{tunnel: [{TUNNEL_RESOLVER}]}}
split_tunnel: {{mode: exclusive, rules: [bank.example]}}
"""
    guest.write(".config/turnout/config.yaml", config, "600")
    guest(f"sudo loginctl enable-linger {USER}")
    wait_until(lambda: unit(guest, "LoadState") == "not-found", "the user's systemd answers")

    assert "Started your own" in guest("turnout service install")
    guest.await_route("news.example", "xray", THROUGH_THE_PROXY)
    guest.await_route("bank.example", "direct", THROUGH_THE_PROXY)
    first = unit(guest, "MainPID")
    assert guest(f"ps -o user= -p {first}").strip() == USER
    guest("systemctl --user reload turnout")
    assert "uninstall --user" in guest.attempt("sudo turnout service install").stderr

    guest(f"kill -KILL {first}")
    wait_until(lambda: unit(guest, "MainPID") not in ("", "0", first), "it has started again")
    guest.await_route("news.example", "xray", THROUGH_THE_PROXY)

    guest("turnout down")
    assert unit(guest, "ActiveState") == "inactive"

    guest.reboot()
    guest.await_route("news.example", "xray", THROUGH_THE_PROXY)
    wait_until(lambda: unit(guest, "ActiveState") == "active", "it is ready")

    guest("turnout service uninstall")
    assert unit(guest, "LoadState") == "not-found"
    assert guest.attempt("turnout status").returncode
    assert guest("cat .config/turnout/config.yaml") == config
