"""Groups in the terminal UI, compared with where traffic goes."""

from tests.ui.tui.driving import opened, piloted


@piloted
async def test_a_group_is_made_searched_tested_switched_and_edited(turnout, lab):
    site = lab.site()
    client = turnout.serve("socks", nodes=["socks", "http"])
    async with opened(turnout.config, turnout.state) as user:
        await user.press("5")
        await user.until(lambda: "selected" in user.cursor)
        await user.press("g")
        await user.sees("Make a group")
        for typed in ("video", "socks http direct"):
            await user.type(typed)
            await user.press("tab")
        await user.press("end", *["backspace"] * len("fastest"))
        await user.type("manual")
        await user.press("enter")
        await user.until(lambda: "manual of 3" in user.cursor and "Members" not in user.screen)
        await user.press("enter")
        await user.until(lambda: "selected" in user.cursor)
        assert client.route(site.v4) == "socks"

        await user.press("o", "T")
        await user.sees("Tested 2 nodes: 2 working")
        for member in ("http", "direct"):
            await user.press("/", *member)
            await user.press("enter")
            await user.until(lambda name=member: user.cursor.startswith(f"> {name}"))
            await user.press("enter")
            await user.until(lambda: "in use" in user.cursor)
            assert client.route(site.v4) == member
            await user.press("escape")
        await user.press("escape")
        await user.until(lambda: "video" in user.cursor and "◆ direct" in user.cursor)

        await user.press("e")
        await user.sees("Edit video")
        await user.press("end", *" block")
        await user.press("enter")
        await user.until(lambda: "manual of 4" in user.cursor)

        await user.press("1")
        await user.sees("No VPN is in use", "all else goes ◆ Direct: video")
        await user.press("6")
        await user.sees("ALL ELSE GOES", "◆ Direct: video")
