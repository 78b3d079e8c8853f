from tests.sing_box_server import folder_with_sing_box

TUIC = "tuic://5783a3e7-e373-51cd-8642-c83782b807c5:secret@127.0.0.1:9"


def test_a_node_without_its_engine_is_refused_or_shown_as_down(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    env = {"PATH": str(folder)}
    refusal = cli("node", "add", "quick", TUIC, status=2, env=env).stderr
    assert "TUIC" in refusal and "secret" not in refusal
    cli.configure(more=f"nodes:\n  quick: {TUIC}\n")
    (listed,) = cli.json("node", "list", env=env)
    assert listed["up"] is False and "`sing-box` on PATH" in listed["problem"]
    assert any("node quick is down" in line for line in cli.json("check", env=env)["warnings"])
    assert "node quick is down" in cli("doctor", "--json", status=1, env=env).stdout
    folder_with_sing_box(folder)
    cli("node", "add", "other", TUIC, env=env)
    assert [node["problem"] for node in cli.json("node", "list", env=env)] == [None, None]
