import json

XRAY = """// made by hand
{"inbounds": [{"protocol": "socks", "listen": "0.0.0.0", "port": 4444}],
 "log": {"access": "access.log"},
 "outbounds": [
  {"tag": "home", "protocol": "trojan", "streamSettings": {"security": "tls"},
   "settings": {"servers": [{"address": "127.0.0.1", "port": 9, "password": "hush//hush"}]}},
  {"tag": "direct", "protocol": "freedom"},  /* the rest */
 ],
 "routing": {"rules": [{"domain": NAMES, "outboundTag": "direct"} MORE]}}
""".replace("NAMES", json.dumps([f"domain:n{n}.test" for n in range(50)]))
WHOLE = XRAY.replace("MORE", "")


def test_keeps_what_is_there_and_repeats_harmlessly(cli):
    cli.configure("mine.test", more="nodes: {home: 'socks5://127.0.0.1:9'}\n")
    (cli.folder / "x.json").write_text(WHOLE.replace("\n", "\r\n"), encoding="utf-16")
    before = cli.config.read_text()
    assert "home-2" in cli("import", "x.json", "--dry-run").stdout
    assert cli.config.read_text() == before
    said = cli("import", "x.json").stdout
    assert "profile default keeps its rules" in said
    assert "hush" not in said
    config, once = cli.load(), cli.config.read_text()
    assert (config.profile, list(config.nodes)) == ("xray", ["home", "home-2"])
    assert [rule.text for rule in config.split_tunnel.rules] == ["mine.test"]
    assert "4444" not in once
    assert "No change" in cli("import", "x.json").stdout
    assert cli.config.read_text() == once
    assert "other rules" in cli("import", "x.json", "--profile", "default", status=2).stderr


def test_one_undo_takes_back_a_whole_import(cli):
    cli.configure("mine.test")
    before = cli.config.read_text()
    cli("import", "-", stdin=WHOLE)
    assert cli.config.read_text() != before
    assert "hush" not in cli("undo").stdout
    assert cli.config.read_text() == before
    files = (path for path in cli.folder.rglob("*") if path.is_file())
    assert not any(b"hush" in path.read_bytes() or "turnout-" in path.name for path in files)


def test_refuses_until_told_to_skip_and_works_live(cli):
    partly = XRAY.replace("MORE", ', {"user": ["me"], "outboundTag": "direct"}')
    before = cli.config.read_text()
    assert "routing.rules[1].user" in cli("import", "-", stdin=partly, status=2).stderr
    assert cli.config.read_text() == before
    with cli.daemon():
        report = cli.json("import", "-", "--skip-unsupported", stdin=partly)
    assert (report["applied"], report["live"], report["profile"]) == (True, True, "default")
    assert report["rules"] == cli.rules()
    assert cli.json("explain", "www.n7.test")["action"] == "direct"
    assert cli.json("explain", "other.test")["node"] == "home"


def test_a_skipped_rule_that_may_now_go_direct_is_named(cli):
    lost = ', {"user": ["me"], "outboundTag": "home"}'
    more = lost + ', {"port": 25, "outboundTag": "direct"}' + lost
    said = cli("import", "-", "--skip-unsupported", stdin=XRAY.replace("MORE", more)).stdout
    (note,) = (line for line in said.splitlines() if "may go direct rather than to home" in line)
    assert "routing.rules[1]" in note


def test_an_import_that_would_block_everything_needs_force(cli):
    template = """
proxy-providers: {mine: {type: http, url: your URL here}}
proxy-groups: [{name: all, type: select, use: [mine]}]
rules: ["DOMAIN,a.test,DIRECT", "MATCH,all"]
"""
    before = cli.config.read_text()
    assert "URL is a placeholder" in cli("import", "-", stdin=template, status=2).stderr
    skipping = "import", "-", "--skip-unsupported"
    assert "block everything" in cli(*skipping, stdin=template, status=2).stderr
    tried = cli.json(*skipping, "--force", "--dry-run", stdin=template)
    assert [sample["action"] for sample in tried["samples"]] == ["block"] * 5
    assert cli.config.read_text() == before
    assert "block everything" in cli(*skipping, "--force", stdin=template).stderr


def test_share_links_become_the_selected_subscription(cli):
    cli.configure("mine.test")
    (cli.folder / "links.txt").write_text("socks5://127.0.0.1:9#One\nsocks5://127.0.0.1:8#Two\n")
    cli("import", "links.txt")
    config = cli.load()
    assert (config.selected, list(config.nodes)) == ("links", ["links.one", "links.two"])
    assert cli.rules() == ["mine.test"]
    assert "No change" in cli("import", "links.txt").stdout


def test_a_process_name_keeps_the_case_rule_of_its_tool(cli):
    cli("import", "-", stdin='rules: ["PROCESS-NAME,teleGram,REJECT"]')
    cli("st", "add", "process:signal", "--via", "block")
    programs = ("/opt/Telegram", "/opt/telegram", "/opt/signal", "/opt/Signal")
    actions = [cli.json("explain", "a.test", "--app", each)["action"] for each in programs]
    assert actions == ["block", "block", "block", "direct"]
