"""The pool of stand-in addresses: its bound, its reuse and its file."""

from turnout.core.stand_ins import is_reverse_name, slot_of
from turnout.router.stand_in_pool import FILE, HOLD_SECONDS, RENEWAL_SECONDS, StandInPool


def test_an_address_is_reused_only_long_after_its_last_use(tmp_path, caplog):
    clock = [1000.0]

    def started():
        pool = StandInPool(tmp_path, lambda _: None, lambda: clock[0], size=2)
        pool.recall()
        return pool

    pool = started()
    used, idle = pool.lend("used.example"), pool.lend("idle.example")
    assert used != idle and pool.lend("used.example") == used
    clock[0] += HOLD_SECONDS - 1
    assert pool.name_at(slot_of(used[1])) == "used.example"
    pool.close()
    pool = started()
    assert pool.lend("new.example") == () and "every stand-in address is in use" in caplog.text
    clock[0] += RENEWAL_SECONDS + 1
    assert (pool.lend("new.example"), pool.lend("idle.example")) == (idle, ())
    assert pool.name_at(slot_of(used[0])) == "used.example"
    pool.close()


def test_nothing_is_lent_that_cannot_be_written_down(tmp_path, caplog):
    (tmp_path / FILE).mkdir()
    pool = StandInPool(tmp_path, lambda _: None)
    pool.recall()
    assert pool.lend("a.example") == () and "cannot write" in caplog.text


def test_only_the_two_networks_are_stand_ins():
    others = "198.19.127.255", "198.19.192.0", "198.19.1.example", "2001:2:0:7475::4000"
    assert {slot_of(host) for host in others} == {None}
    assert slot_of("198.19.191.255") == slot_of("2001:2:0:7475::3fff") == 16_383
    assert is_reverse_name("1.128.19.198.in-addr.arpa")
    assert not is_reverse_name("1.127.19.198.in-addr.arpa")
