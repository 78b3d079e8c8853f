from tests.lab.clients import REFUSED, Client
from tests.lab.plan import LAN_HOST
from tests.ui.tui.driving import opened, piloted


@piloted
async def test_a_device_is_named_and_blocked(turnout, lab):
    site, guest = lab.site(), Client(lab.lan)
    turnout.serve("gateway", nodes=["socks"], gateway={"lan": ["lan0"]})
    assert guest.route(site.v4) == "socks"
    async with opened(turnout.config, turnout.state) as user:
        await user.press("7")
        await user.sees("7 Devices", LAN_HOST.v4, "● VPN")
        await user.press("n")
        await user.sees("from:NAME")
        await user.type("telly")
        await user.press("enter")
        await user.sees("✓", "telly")
        await user.press("b")
        await user.sees("✕ Blocked")
    assert guest.route(site.v4) == REFUSED
