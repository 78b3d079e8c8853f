from turnout.upstream.picking import Record, choose


def checked(*milliseconds):
    record = Record()
    for each in milliseconds:
        record.passed(each / 1000)
    return record


def test_failover_ignores_one_loss_and_returns_only_to_a_stable_member():
    members = {"a": checked(90, 90, 90), "b": checked(5, 5, 5)}
    current, picks = None, ""
    for passes in (1, 0, 1, 0, 0, 1, 1, 0, 1, 1, 0, 0, 1, 1, 1):
        members["a"].passed(0.09) if passes else members["a"].failed("no answer", False)
        current = choose("failover", members, current)
        picks += current
    assert picks == "aaaabbbbaaabbba"


def test_fastest_moves_only_for_a_clear_and_lasting_gain():
    for rival, pick in (((45, 44, 43), "a"), ((5, 5, 60), "a"), ((5, 5), "a"), ((9, 20, 9), "b")):
        assert choose("fastest", {"a": checked(50, 52, 400), "b": checked(*rival)}, "a") == pick


def test_failing_members_are_a_last_resort_and_unreachable_ones_are_none():
    members = {"a": Record(), "b": Record()}
    members["a"].failed("refused", unreachable=True)
    members["b"].failed("no answer", unreachable=False)
    assert choose("fastest", members, "a") == choose("failover", members, "a") == "b"
    members["b"].failed("refused", unreachable=True)
    assert choose("fastest", members, "b") is choose("failover", members, "b") is None
