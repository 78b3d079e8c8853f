import pytest

from turnout.core.durations import parse_duration, show_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("5m", 300), ("1h30m", 5400), ("1.5 Hours", 5400), (" 2 days ", 172_800)],
)
def test_lengths_of_time(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "5", "m", "-1s", "5ms", "1h30", "0m", "5 moons"])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError):
        parse_duration(text)


def test_shown_to_two_units():
    assert [show_duration(n) for n in (0.2, 300, 5401, 90_000)] == ["1s", "5m", "1h30m", "1d1h"]
