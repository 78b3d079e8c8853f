import os
import subprocess

import pytest

from turnout import __version__
from turnout.ui.cli.root import COMMANDS


def test_version_and_help(cli):
    assert cli("--version").stdout == f"turnout {__version__}\n"
    page = cli("--help").stdout
    assert all(f"\n  {name} " in page for name in COMMANDS)
    assert "Examples:" in cli("st", "add", "-h").stdout
    assert "Commands:" in cli("node", status=2).stderr


def test_usage_errors_suggest_and_keep_secrets(cli):
    assert "'status'" in cli("stauts", status=2).stderr
    complaint = cli("node", "use", "a", "trojan://hunter2@127.0.0.1:9", "\x1b[2J", status=2).stderr
    assert "hunter2" not in complaint


@pytest.mark.parametrize("position", [0, 1, 2])
def test_shared_options_go_anywhere(cli, position):
    (cli.folder / "other.yaml").write_text("split_tunnel: {rules: [other.example]}\n")
    args = ["st", "list"]
    args[position:position] = ["--config", "other.yaml", "--json"]
    assert '"rule": "other.example"' in cli(*args).stdout


def test_a_closed_pipe_is_quiet(cli):
    reader, writer = os.pipe()
    os.close(reader)
    process = cli.start("st", "list", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.communicate()[1] == b""


def test_status_imports_nothing_heavy(cli):
    with cli.daemon():
        trace = cli("status", "--config", "config.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in trace.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"aiohttp", "asyncio", "dns", "pydantic", "rich", "ruamel"}


def test_a_missing_file_is_not_valid(cli):
    assert "typo.yaml: no such file" in cli("st", "list", "--config", "typo.yaml", status=2).stderr
    cli.config.unlink()
    assert "no such file" in cli("check", status=2).stderr
    assert cli.json("node", "list") == []


def test_check(cli):
    cli.configure("example.com", "a.example.com -> block", more="  engines: {wireguard: {}}\n")
    done = cli("check")
    assert "exports only" in done.stdout
    assert f"warning: {cli.config}:5" in done.stderr
    cli.configure("10.0.0.0/33", "port:0x")
    done = cli("check", "--json", status=2)
    assert '"valid": false' in done.stdout
    assert f"error: {cli.config}:4: " in done.stderr
    assert f"error: {cli.config}:5: " in done.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sp", ["split-tunnel"]),
        ("node use h", ["home"]),
        ("st add a.example --via ", ["direct", "block", "tunnel", "home"]),
        ("st remove ", ["a.example", "2", "full:c.example"]),
        ("st remove full : c", ["c.example"]),
    ],
)
def test_bash_completion(cli, line, expected):
    rules = "a.example -> block", "b.example udp", "full:c.example"
    cli.configure(*rules, more="nodes: {home: 'socks5://127.0.0.1:9'}\n")
    env = {
        "_TURNOUT_COMPLETE": "complete_bash",
        "COMP_WORDS": f"turnout {line}",
        "COMP_CWORD": str(len(line.split(" "))),
    }
    assert cli(env=env).stdout.split() == expected


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completion_follows_the_config_option(cli, shell):
    (cli.folder / "other.yaml").write_text("nodes: {spare: 'socks5://127.0.0.1:9'}\n")
    env = {
        "_TURNOUT_COMPLETE": f"complete_{shell}",
        "_TYPER_COMPLETE_ARGS": "turnout --config other.yaml node use ",
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    assert "spare" in cli(env=env).stdout
