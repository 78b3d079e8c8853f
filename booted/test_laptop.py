"""The README's path on a laptop with NetworkManager and nss-resolve, from install to removal."""

import subprocess

import pytest

from booted.guest import wait_until
from booted.image import CHECKOUT
from tests.lab.clients import REFUSED
from tests.lab.plan import TUNNEL_RESOLVER

CONFIG = "/etc/turnout/config.yaml"


@pytest.fixture(scope="module", autouse=True)
def sites(lab):
    return {name: lab.site(f"{name}.example") for name in ("bank", "news", "ads", "secret")}


@pytest.fixture(scope="module")
def untouched(guest):
    """The network before Turnout. The stock firewall service flushes all tables as it stops."""
    guest("sudo systemctl enable --now nftables")
    return guest.network_state()


def assert_rules_apply(guest):
    guest.await_route("news.example", "xray")
    assert guest.route("news.example", "curl -6") == "xray"
    assert guest.route("bank.example") == guest.route("bank.example", "curl -6") == "direct"
    assert guest.route("ads.example") == REFUSED
    assert guest.lab.dns.routes("news.example") == {"xray"}


def test_the_package_installs_with_no_compiler_and_changes_no_network(guest, package, untouched):
    assert not guest.attempt("command -v cc gcc pip pip3").stdout
    guest.install(package)
    assert guest.network_state() == untouched
    assert guest.attempt("systemctl is-active turnout").stdout == "inactive\n"


def test_the_readme_protects_the_machine(lab, guest, sites):
    guest("turnout node add home -", lab.xray.link.encode())
    guest(f"""
        echo 'dns: {{tunnel: [{TUNNEL_RESOLVER}]}}' >>~/.config/turnout/config.yaml
        turnout st mode exclusive
        turnout st add bank.example
        turnout st add ads.example --via block
        turnout gateway on
        sudo turnout service install""")
    assert_rules_apply(guest)
    assert guest.route("news.example", "curl -x socks5h://127.0.0.1:1080") == "xray"
    guest.start_probe(sites["secret"])


def test_its_user_needs_no_sudo(guest):
    guest("turnout check && turnout doctor")
    guest("EDITOR='sed -i s/ads.example/adverts.example/' turnout config edit")
    assert "adverts.example" in guest(f"sudo cat {CONFIG}")
    guest("turnout st remove adverts.example && turnout st add ads.example --via block")


def test_a_failed_reload_is_reported_and_locks_nobody_out(guest):
    guest(f"echo 'typo: 1' | sudo tee -a {CONFIG}")
    assert guest.attempt("sudo systemctl reload turnout").returncode
    assert guest.status()["kernel"]["guard"]
    assert "typo" in guest.attempt("turnout check").stderr
    guest("EDITOR='sed -i /^typo:/d' turnout config edit && sudo systemctl reload turnout")


def test_a_crash_leaks_nothing_and_the_service_comes_back(guest):
    with guest.no_leak():
        guest(f"sudo kill -KILL {guest.daemon_pid()}")
        guest.await_probe("absent")
        assert_rules_apply(guest)


def test_networkmanager_reconnects_and_leaves_our_link_alone(guest):
    with guest.no_leak():
        guest("""sudo systemd-run --wait sh -ec '
            nmcli device disconnect eth0; nmcli device connect eth0
            systemctl restart NetworkManager; nm-online'""")
        assert_rules_apply(guest)
    assert "turnout0:unmanaged" in guest("nmcli --terse --fields DEVICE,STATE device")
    assert "~." in guest("resolvectl domain turnout0")


def test_a_reboot_leaks_nothing(guest):
    boot = guest.boot_id()
    with guest.no_leak():
        guest.reboot()
        assert_rules_apply(guest)
    # The probe still had a way out after the daemon had stopped.
    assert guest.lab.wire.shows(f"probe {boot} daemon absent")
    journal = guest.journal()
    for failure in ("fatal error", "did not start", "Traceback", "Failed with result 'timeout'"):
        assert failure not in journal


def test_ufw_and_the_service_work_side_by_side(guest):
    with guest.no_leak():
        guest("sudo ufw allow ssh && sudo ufw --force enable")
        assert_rules_apply(guest)
        guest("sudo ufw --force disable")
        assert_rules_apply(guest)


def test_a_much_slower_machine_comes_up_late(guest):
    with guest.no_leak():
        guest("sudo systemctl set-property --runtime turnout CPUQuota=30%")
        guest("sudo systemctl restart turnout")
        wait_until(lambda: guest.route("news.example") == "xray", "the node is up")
        guest("sudo systemctl set-property --runtime turnout CPUQuota=")
    assert "did not start" not in guest.journal()
    assert guest("systemctl show -P NRestarts turnout") == "0\n"


def test_an_upgrade_leaks_nothing(guest, package):
    suite, arch = guest.image.suite, guest.image.arch
    make = ["make", "-C", CHECKOUT, "deb", f"SUITE={suite}", f"ARCH={arch}", "REVISION=2"]
    subprocess.run([*make, f"DIST={guest.lab.folder}"], check=True)
    before = guest.daemon_pid()
    with guest.no_leak():
        guest.install(next((guest.lab.folder / suite).glob("*.deb")))
        assert_rules_apply(guest)
    assert guest.daemon_pid() != before


def test_stopping_the_service_opens_the_network_and_the_probe_sees_it(guest, sites):
    guest("sudo systemctl stop turnout")
    guest.await_probe("absent")
    secret = sites["secret"]
    assert guest.leaks() >= {secret.name, (secret.v4, 4000), (secret.v6, 4000)}
    guest("sudo systemctl start turnout")
    guest.await_route("news.example", "xray")


def test_removing_the_package_puts_the_network_back(guest):
    guest("turnout kill-switch lockdown")
    guest("sudo apt-get remove -y turnout")
    assert "turnout" not in str(guest.network_state())
    assert guest.route("news.example") == "direct"
    guest(f"sudo test -f {CONFIG}; sudo apt-get purge -y turnout")
    places = "/etc /opt /run /usr /var/lib"
    assert not guest(f"sudo find {places} -xdev -iname '*turnout*' -not -path '/run/systemd/*'")
