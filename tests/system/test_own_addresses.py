"""Which addresses count as this machine's, even where the kernel lets a program bind to any."""

import json
import sys

import pytest

from tests.lab.plan import HOST, LAN_GATEWAY, LAN_HOST, ROUTER

ASK = """
import json, sys
from turnout.router.local import is_ours
print(json.dumps([
    [each for each in sys.argv[1:] if is_ours(each, on_any_link=flag)] for flag in (False, True)
]))
"""


@pytest.mark.parametrize("nonlocal_bind", [0, 1])
def test_only_what_is_delivered_here_is_ours(lab, nonlocal_bind):
    for family in ("ipv4", "ipv6"):
        lab.host.sysctl(f"net/{family}/ip_nonlocal_bind", nonlocal_bind)
    lab.host.ip("address add fe80::77/64 dev lan0 nodad")
    ours = [*HOST, *LAN_GATEWAY, "127.0.0.9", "::1", "0.0.0.0", "::", "224.0.0.251"]
    ours += ["fe80::77%lan0"]
    others = [*LAN_HOST, *ROUTER, "198.51.100.9", "2001:db8:c::9", "fe80::78", "localhost"]
    others += ["fe80::77%eth0", "fe80::77%gone0"]
    found = json.loads(lab.host.run(sys.executable, "-c", ASK, *ours, *others, "fe80::77"))
    assert found == [ours, [*ours, "fe80::77"]]
