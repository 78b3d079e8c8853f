import os
import pty

import pytest

LINK = "trojan://hunter2@127.0.0.1:9?sni=node.example"


def test_add_list_use_remove(cli):
    (cli.folder / "link.txt").write_text(f"\ufeff# from the provider\r\n{LINK}\r\n")
    printed = [
        cli("node", "add", "a", LINK),
        cli("node", "add", "b", "link.txt"),
        cli("node", "add", "c", "-", stdin=f"{LINK}\n"),
        cli("node", "use", "b"),
        cli("node", "remove", "a"),
        cli("node", "list"),
    ]
    assert not any("hunter2" in done.stdout + done.stderr for done in printed)
    assert cli.load().active.mode == "exclusive"
    with cli.daemon():
        nodes = cli.json("node", "list")
    assert [(n["name"], n["selected"], n["problem"]) for n in nodes] == [
        ("b", True, "idle"),
        ("c", False, "idle"),
    ]


@pytest.mark.parametrize(
    ("args", "stdin", "complaint"),
    [
        ([LINK, "home"], "", "name comes before"),
        (["home", "absent.txt"], "", "absent.txt is neither"),
        (["home", "hunter2@127.0.0.1:9"], "", "neither a link"),
        (["home", "-"], "", "holds no link"),
        (["home", "-"], "vless://hunter2\nssr://hunter2\n", "stdin: it has no usable node"),
        (["home", "-"], "\ntrojan://hunter2@127.0.0.1:99999\n", "stdin:2: "),
    ],
)
def test_bad_links_are_refused_without_their_secret(cli, args, stdin, complaint):
    done = cli("node", "add", *args, stdin=stdin, status=2)
    assert complaint in done.stderr
    assert "hunter2" not in done.stderr
    assert not cli.load().nodes


def test_only_the_first_node_asks_at_a_terminal(cli):
    def add(name, typed):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, typed)
        process = cli.start("node", "add", name, LINK, stdin=terminal, stderr=terminal)
        assert process.wait(30) == 0
        os.close(keyboard)
        os.close(terminal)

    add("home", b"what?\n2\n")
    assert cli.load().active.mode == "inclusive"
    add("spare", b"1\n")
    assert cli.load().active.mode == "inclusive"


def test_a_group_is_listed_searched_and_sorted_without_a_daemon(cli):
    for name in ("west", "east"):
        cli("node", "add", name, "socks5://127.0.0.1:9")
    cli("node", "group", "inner", "direct", "west", "east", "--pick", "manual", "--title", "Films")
    cli("node", "group", "outer", "inner", "--pick", "manual")

    def names(*options):
        return [row["name"] for row in cli.json("node", "list", *options)]

    assert names("inner") == ["direct", "west", "east"]
    assert names("inner", "--sort", "name") == ["direct", "east", "west"]
    assert names("--search", "FILMS") == ["inner"]
    assert names("--groups") == ["inner", "outer"]
    assert "goes direct, with no VPN, by way of inner" in cli("node", "list").stdout
