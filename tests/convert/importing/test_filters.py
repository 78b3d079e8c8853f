"""Python's own engine, which can look around, says what each filter should pass."""

import re

import pytest

from turnout.convert.importing.filters import read_filter
from turnout.core.regexes import compile_regex

NAMES = (
    *("🇭🇰 香港 01", "HK-2 trial", "hk 3", "US 1", "Russia", "Plus", "US2", "日本 x2", "港日 relay"),
    *("JP IPLC", "IPLC to JP", "traffic: 5 GB", "尼日利亚"),
)


@pytest.mark.parametrize(
    ("keep", "drop"),
    [
        ("US|港", ""),
        ("(?i)us|hk", "trial`Plus"),
        ("US`JP", "^(?!.*1)"),
        ("(?i)^(?!.*(?:港|hk|jp)).*", ""),
        ("(?=.*(港|HK))^((?!(日|trial)).)*$", ""),
        ("^((?!(traffic|US)).)*$", ""),
        ("^(?=.*JP)(?=.*IPLC).*$", ""),
        ("^(?!HK|US).+", ""),
        ("(?i)^(?!.*trial).*(hk|jp).*$", ""),
        ("(?i)(?<![a-z])us(?![a-z])|(?<!尼|-)日", ""),
        (r"\u9999\u6e2f", ""),
    ],
)
def test_the_patterns_pass_what_the_filter_does(keep, drop):
    def finds(patterns, name):
        return any(re.search(each, name) for each in patterns.split("`") if each)

    read = read_filter(keep, drop)
    wanted, unwanted = compile_regex(read.match or ""), compile_regex(read.exclude or "^$")
    expected = [name for name in NAMES if finds(keep, name) and not finds(drop, name)]
    assert 0 < len(expected) < len(NAMES)
    assert [n for n in NAMES if wanted.search(n) and not unwanted.search(n)] == expected
    assert list(filter(read.passes, NAMES)) == expected


@pytest.mark.parametrize("keep", ["a(?!b)c", "(?<!two)x", "(a", r"(a)\1", "(?=a)" * 9, "x" * 5000])
def test_what_cannot_be_said_is_refused(keep):
    with pytest.raises(ValueError, match="filter"):
        read_filter(keep)
