import pytest

from turnout import Facts
from turnout.lists.formats import read_list

TEXT = (
    "# names\na.example\n\n\tB.Example.  # why\n*.c.example\nbücher.example\nlan\n"
    "192.0.2.77/24\n198.51.100.7\n2001:DB8::/32"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_it_reads_the_same_however_it_was_saved(encoding, ending):
    parsed = read_list(TEXT.replace("\n", ending).encode(encoding))[1]
    names = ["a.example", "b.example", "c.example", "xn--bcher-kva.example", "lan"]
    assert (parsed.names, parsed.skipped.count) == ({"suffix": names}, 0)
    members = parsed.compile()
    assert list(members.networks()) == ["192.0.2.0/24", "198.51.100.7/32", "2001:db8::/32"]
    assert members.entries(Facts(name="x.b.example")) == ["domain:b.example"]


@pytest.mark.parametrize(
    "entry",
    [
        b"192.0.2.1:443",
        b"192.0.2.0/33",
        b"192.0.2",
        b"https://b.example/page",
        b"b.example##.banner",
        b"0.0.0.0 b.example",
        b"cdn*.b.example",
        b"b..example",
        b"\xff.example",
        b"\x1b[2J",
        b"a." * 130 + b"example",
    ],
)
def test_other_entries_are_skipped_with_their_line_and_never_widened(entry):
    parsed = read_list(b"a.example\n" + entry, "plain")[1]
    assert len(parsed.compile()) == 1
    assert str(parsed.skipped).startswith("skipped 1 entry: line 2: ")
    assert str(parsed.skipped).isprintable()
