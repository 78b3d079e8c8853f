"""A name in the hosts file follows its rule, though nobody looks it up."""

import asyncio
import time

from tests.router.test_judge import A, B, judge_of, settle
from turnout.dns.system import SystemPaths
from turnout.gateway import hosts_file
from turnout.gateway.hosts_file import HostsFile


def hosts_of(tmp_path, text):
    judge, path, enforced = judge_of(["corp.example"]), tmp_path / "hosts", asyncio.Queue()
    path.write_text(text)
    return judge, HostsFile(judge, enforced.put, SystemPaths(hosts=path)), enforced


def test_its_names_follow_their_rules_and_sinkholes_are_left_out(tmp_path):
    text = f"127.0.0.1 localhost\n0.0.0.0 ad.example\nff02::1 all\n{A} DB.corp.example db a..b\n"
    judge, hosts, _ = hosts_of(tmp_path, text)
    asyncio.run(hosts.teach())
    assert settle(judge, A, 7000)[0].route == "home"
    assert judge.observed.addresses() == [A]


def test_a_change_is_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts_file, "RECHECK_SECONDS", 0)
    judge, hosts, enforced = hosts_of(tmp_path, "")

    async def change():
        await hosts.teach()
        hosts.follow()
        (tmp_path / "new").write_text(f"{B} db.corp.example\n")
        (tmp_path / "new").replace(tmp_path / "hosts")
        assert await asyncio.wait_for(enforced.get(), 60) == [B]
        hosts.close()

    asyncio.run(change())
    assert settle(judge, B, 7000)[0].route == "home"


def test_an_entry_does_not_expire(tmp_path, monkeypatch):
    judge, hosts, _ = hosts_of(tmp_path, f"{A} db.corp.example\n")
    asyncio.run(hosts.teach())
    later = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    asyncio.run(hosts.teach())
    assert judge.observed.names_at(A) == ("db.corp.example",)
