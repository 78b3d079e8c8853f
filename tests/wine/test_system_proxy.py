"""`turnout system-proxy` against the registry."""

KEY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Internet Settings"
WPAD = "46000000" + "05000000" + "0d000000" + "00" * 44


def values(windows):
    rows = [line.split(None, 2) for line in windows.run("reg", "query", KEY, "/s").splitlines()]
    found = {row[0]: row[2].strip() for row in rows if len(row) == 3 and row[1].startswith("REG_")}
    return found | {"DefaultConnectionSettings": found["DefaultConnectionSettings"][16:18].lower()}


def test_the_setting_outlives_a_kill_and_down_puts_it_back(windows):
    for name, text in [("AutoConfigURL", "http://pac.test/a.pac"), ("ProxyOverride", "*.test")]:
        windows.run("reg", "add", KEY, "/v", name, "/d", text, "/f")
    record = ("/v", "DefaultConnectionSettings", "/t", "REG_BINARY", "/d", WPAD, "/f")
    windows.run("reg", "add", KEY + r"\Connections", *record)
    before = values(windows)
    windows.configure()
    windows.start()
    assert "not covered" in windows.turnout("system-proxy", "on")
    on = values(windows)
    assert (on["ProxyEnable"], on["ProxyServer"]) == ("0x1", "127.0.0.1:8080")
    assert on["ProxyOverride"] == "localhost;127.0.0.1;[::1]"
    assert "AutoConfigURL" not in on
    assert on["DefaultConnectionSettings"] == "03"  # a proxy, with no script and no detection
    seen = windows.python("import urllib.request as u; print(u.getproxies()['https'])")
    assert seen.strip() == "http://127.0.0.1:8080"

    windows.kill()
    assert values(windows) == on
    assert "had been left on" in windows.turnout("down")
    assert values(windows) == before
