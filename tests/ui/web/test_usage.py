"""The usage screen against real traffic, at desktop and phone size."""

from playwright.sync_api import expect

from tests.ui.web.browser import PHONE, answer, button, card
from tests.ui.web.test_layout import check_fit

MILLION = 10**6


def row(page, name):
    return page.get_by_role("listitem").filter(has_text=name)


def test_totals_are_read_stopped_and_deleted(turnout, lab, browser):
    near, far = lab.site("www.near.example"), lab.site(f"{'w' * 60}.example")
    client = turnout.serve("socks", "near.example", nodes=["socks"])
    assert client.bulk(near.name, MILLION) == "direct"
    assert client.bulk(far.name, 2 * MILLION) == "socks"

    page = browser.open("usage")
    expect(row(page, "This machine")).to_contain_text("6.0 MBVPN 4.0 MBDirect 2.0 MB")
    button(page, "Servers").click()
    expect(row(page, "socks")).to_contain_text("VPN 4.0 MBDirect 0 B")
    client.bulk(near.name, MILLION)
    expect(row(page, "No server")).to_contain_text("VPN 0 BDirect 4.0 MB")

    phone = browser.open(
        "usage", viewport=PHONE, has_touch=True, is_mobile=True, color_scheme="dark"
    )
    button(phone, "Sites").tap()
    phone.get_by_label("Time").select_option("24h")
    expect(row(phone, far.name)).to_contain_text("VPN 4.0 MBDirect 0 B")
    check_fit(phone)

    button(phone, "Stop counting").tap()
    expect(card(phone, "Data used")).to_contain_text("The history is off")
    client.bulk(near.name, MILLION)
    button(phone, "Start counting").tap()
    expect(button(phone, "Stop counting")).to_be_visible()
    expect(row(phone, "near.example")).to_contain_text("VPN 0 BDirect 4.0 MB")

    button(phone, "Delete history").tap()
    answer(phone, "Delete it")
    expect(card(phone, "Data used")).to_contain_text("No traffic has been counted")
    assert "No traffic" in turnout("usage")
