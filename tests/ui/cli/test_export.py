import base64
import json
import stat
from pathlib import Path

import pytest

KEY = base64.b64encode(bytes(range(32))).decode()
NODE = "nodes: {office: office.conf}\n"


@pytest.fixture(autouse=True)
def office(cli):
    (cli.folder / "office.conf").write_text(
        f"[Interface]\nPrivateKey = {KEY}\nAddress = 10.64.0.2, fd00:64::2\n"
        f"[Peer]\nPublicKey = {KEY}\nEndpoint = 203.0.113.2:51820\nAllowedIPs = 0.0.0.0/0, ::/0\n"
    )
    cli.configure("192.0.2.1", more=NODE)


def test_the_docs_hold_the_table_that_the_program_prints(cli):
    page = (Path(__file__).parents[3] / "docs/import-export.md").read_text()
    assert f"\n\n{cli('capabilities', '--markdown').stdout}\n" in page
    cells = cli.json("capabilities", "--engine", "sing-box", "--platform", "android")
    supported = {cell["capability"]: cell["supported"] for cell in cells}
    assert supported["app_package"] and not supported["app_name"]


def test_a_refusal_names_the_line_and_exports_nothing(cli):
    cli.configure("192.0.2.1", "bank.example", more=NODE)
    refused = cli("export", "wireguard", "-o", "out.conf", status=2)
    assert "config.yaml:5: bank.example: " in refused.stderr and not refused.stdout
    assert not (cli.folder / "out.conf").exists()
    report = cli.json("check", "--engine", "wireguard", status=2)
    assert not report["valid"] and len(report["errors"]) == 1


def test_a_file_is_private_and_never_replaces_its_sources(cli):
    assert not cli("export", "wireguard", "-o", "out.conf").stdout
    assert stat.S_IMODE((cli.folder / "out.conf").stat().st_mode) == 0o600
    for name in ("config.yaml", "office.conf", "."):
        cli("export", "wireguard", "-o", name, status=2)
    assert "valid for wireguard" in cli("check", "--engine", "wireguard").stdout


@pytest.mark.parametrize(("engine", "version"), [("xray", "26.4.25"), ("sing-box", "1.12.0")])
def test_an_export_states_its_minimum_version(cli, engine, version):
    printed = cli("export", engine)
    assert f"{version} or later" in printed.stderr and json.loads(printed.stdout)["outbounds"]
    assert cli.json("export", engine, "-o", "out.json")["min_version"] == version
    assert f"{version} or later" in cli("check", "--engine", engine).stdout


def test_the_capabilities_fit_a_narrow_terminal(cli):
    text = cli("capabilities", env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "SIGHUP" in text


def test_a_qr_code_is_drawn_if_it_fits(cli):
    assert set(cli("export", "wireguard", "--platform", "ios", "--qr").stdout) == set("█▀▄ \n")
    cli("export", "wireguard", "--qr", "-o", "code.png")
    assert (cli.folder / "code.png").read_bytes().startswith(b"\x89PNG")
    cli.configure(*(f"2001:db8:{number}::1" for number in range(4)), more=NODE)
    assert "a QR code holds 2,953" in cli("export", "wireguard", "--qr", status=2).stderr


@pytest.mark.parametrize(
    "line",
    [
        "export clash",
        "export xray --qr",
        "export xray --tun --proxy",
        "export wireguard --proxy",
        "check --platform ios",
        "check --engine xray --platform beos",
    ],
)
def test_bad_usage(cli, line):
    assert not cli(*line.split(), status=2).stdout


@pytest.mark.parametrize("engine", ["xray", "sing-box"])
def test_a_long_interval_is_written_without_an_exponent(cli, engine):
    group = "groups: {auto: {nodes: [office], every: 14d}}\nselected: auto\n"
    cli.configure("192.0.2.1", more=NODE + group)
    assert 'nterval": "1209600s"' in cli("export", engine).stdout


def test_wireguard_follows_manual_choices_and_refuses_a_chain(cli):
    groups = (
        "groups:\n  home: {nodes: [direct, office], pick: manual}\n"
        "  away: {nodes: [office, direct], pick: manual}\n"
    )
    cli.configure("192.0.2.1", more=NODE)
    plain = cli("export", "wireguard").stdout
    cli.configure("192.0.2.1 -> home", more=f"{NODE}{groups}selected: away\n")
    done = cli("export", "wireguard")
    assert done.stdout == plain and "its current choice, office" in done.stderr
    chain = "nodes: {office: {link: office.conf, via: front}, front: 'socks5://192.0.2.9:1'}\n"
    cli.configure("192.0.2.1", more=chain)
    assert "reached through front" in cli("export", "wireguard", status=2).stderr
