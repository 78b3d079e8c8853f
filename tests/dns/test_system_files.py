"""The machine's own files about names."""

from tests.descriptors import no_descriptors
from turnout.dns.system import SystemConfig, SystemPaths


def test_files_that_could_not_be_opened_for_a_moment_are_read_later(tmp_path):
    (conf := tmp_path / "resolv.conf").write_text("nameserver 127.0.0.9\n")
    (hosts := tmp_path / "hosts").write_text("127.0.0.8 printer\n")
    system = SystemConfig(SystemPaths(conf, hosts, tmp_path / "absent", ()))
    with no_descriptors():
        system.refresh(at_once=True)
        system.host_addresses("printer")
    assert system.refresh(at_once=True)
    assert [server.host for server in system.view.servers] == ["127.0.0.9"]
    assert system.host_addresses("printer") == ["127.0.0.8"]
