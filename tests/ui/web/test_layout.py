"""Every screen with awkward data: hostile names, a small phone, and very long lists."""

from playwright.sync_api import expect

from tests.ui.web.browser import PHONE, button, card, tick_box, visit
from tests.waiting import eventually

HOSTILE = "<img src=x onerror=alert(1)><b>&amp;" + "W" * 80
MAX_ELEMENTS = 2000

# A tick box or a file chooser is pressed through the label around it.
SMALL_TARGETS = """() => [...document
    .querySelectorAll("a, button, input, select, textarea, summary")]
    .map((control) => control.matches("[type=checkbox], [type=radio], [type=file]")
        ? control.closest("label") : control)
    .filter((target) => {
        const { width, height } = target.getBoundingClientRect();
        return target.checkVisibility() && Math.min(width, height) < 43.5;
    })
    .map((target) => target.outerHTML)"""
OVERFLOW = """() => Math.max(...[document.documentElement, ...document.querySelectorAll("dialog")]
    .map((box) => box.scrollWidth - box.clientWidth))"""


def check_fit(page):
    eventually(lambda: page.evaluate(OVERFLOW) == 0, "the page fits")  # a resize takes a frame
    assert page.evaluate(SMALL_TARGETS) == []
    assert page.locator("b, [onerror], [style]").count() == 0


def test_every_screen_fits_a_phone_and_shows_names_as_text(turnout, lab, desktop, browser):
    desktop.install("odd", HOSTILE)
    node, name = "n" * 64, f"{'w' * 60}.example"
    rules = "app:odd not private -> tunnel", f'regexp:"{HOSTILE}" -> {node}', name, f"www.{name}"
    client = turnout.serve("socks", *rules, nodes=[(node, lab.socks.link)])
    client.connect(lab.site(name).name)
    page = browser.open(viewport=PHONE, has_touch=True, is_mobile=True)
    for screen, text in [
        ("dashboard", HOSTILE),
        ("apps", HOSTILE),
        ("rules", HOSTILE),
        ("settings/nodes", "Add a server"),
        ("settings/protection", "unreadable on the disk"),
        ("settings/lists", "No lists yet"),
        ("settings/networks", "Named networks"),
        ("settings/profiles", "Import a profile"),
        ("flows", name),
    ]:
        visit(page, screen)
        expect(page.locator("h1")).to_have_text(screen.partition("/")[0].title())
        expect(page.locator("main")).to_contain_text(text)
        check_fit(page)

    page.get_by_role("button", name="Make a rule").tap()
    expect(page.get_by_role("dialog")).to_contain_text("goes through")
    check_fit(page)
    button(page, "Close dialog").tap()

    visit(page, "welcome")
    for text in ("Add a server", HOSTILE, "unreadable on the disk", "Apps via VPN"):
        expect(page.locator("main")).to_contain_text(text)
        check_fit(page)
        page.locator(".savebar .primary").tap()

    theme = page.get_by_role("button", name="Theme")
    theme.tap()
    expect(theme).to_have_accessible_name("Theme: light")
    theme.tap()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 20, 22)")


def test_long_lists_keep_the_document_small(turnout, lab, desktop, browser):
    for number in range(2000):
        desktop.entry(f"lab-{number}", f"Program {number}", "Game")
    rules = [f"site{number}.example" for number in range(10_000)]
    client = turnout.serve("socks", *rules, nodes=["socks"])
    client.connect(lab.site().v4)
    page = browser.open("apps")

    page.get_by_label("Search apps").fill("lab-")
    expect(page.get_by_text("1–50 of 2,000")).to_be_visible()  # noqa: RUF001
    button(page, "Tick all").click()
    button(page, "Next page").click()
    expect(tick_box(page, "Program 50")).to_be_checked()
    expect(page.get_by_text("2,000 unsaved changes")).to_be_visible()
    assert page.locator("*").count() < MAX_ELEMENTS
    button(page, "Cancel").click()

    visit(page, "rules")
    expect(card(page, "Your rules")).to_contain_text("of 10,000")
    assert page.locator("*").count() < MAX_ELEMENTS
    page.get_by_label("Filter rules").fill("site9999")
    expect(page.locator(".rule .place")).to_have_text(["10000"])

    def multiply(route):
        route.fulfill(json=[real | {"id": n, "name": f"host{n}.example"} for n in range(10_000)])

    with page.expect_response("**/v1/flows?*") as first:
        visit(page, "flows")
    (real,) = first.value.json()
    page.route("**/v1/flows?*", multiply)
    expect(card(page, "Connections")).to_contain_text("10,000 connections")
    assert page.locator("*").count() < MAX_ELEMENTS
    page.get_by_label("Filter by").fill("host9999")
    expect(page.locator(".flow")).to_have_count(1)
