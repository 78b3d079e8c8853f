"""What the everyday commands load, which is what decides how soon they answer."""

HEAVY = {
    *("asyncio", "email", "logging", "pydantic", "pyroute2", "rich", "ssl", "yaml"),
    *("turnout.config.model", "turnout.nodes.model"),
}
EVERYDAY = [
    "--version",
    "status",
    "st list",
    "st add b.example --via block --before 1",
    "st remove b.example",
    "flows",
    "explain 192.0.2.1",
    "node list",
    "log -n 5",
]


def loaded_by(cli, command):
    report = cli(*command.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_commands_that_a_daemon_answers_load_nothing_heavy(cli):
    with cli.daemon():
        for command in EVERYDAY:
            assert not HEAVY & loaded_by(cli, command), command


def test_without_a_daemon_the_file_is_parsed(cli):
    assert {"yaml", "turnout.config.model"} <= loaded_by(cli, "st list")


def test_a_file_that_the_daemon_has_not_read_yet_is_what_is_listed(cli):
    cli.configure("old.example")
    with cli.daemon():
        cli.configure("new.example")
        assert [rule["rule"] for rule in cli.json("st", "list")["rules"]] == ["new.example"]


def test_the_daemon_and_the_file_give_the_same_list(cli):
    cli.configure("a.example", "10.0.0.0/8 udp -> block")
    alone = cli.json("st", "list")
    with cli.daemon():
        assert cli.json("st", "list") == alone
