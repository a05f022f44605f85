"""Every view on a desk and on a phone, a huge fleet, and a reconciler that stops answering."""

import signal
import ssl

import httpx
import psutil
import pytest
import trustme
from playwright.sync_api import expect

from tests.support.odd_demo import ODD_HOST, instance_named, odd_demo, token_for
from tests.support.server import Server
from tests.support.waiting import until

pytestmark = pytest.mark.slow

VIEWS = {
    "now": "Now",
    "fleet": "Fleet",
    "fleet?sort=fullest": "Fleet",
    "host?name=sim-c2": "sim-c2",
    f"host?name={ODD_HOST}": ODD_HOST,
    "guests?project=research": "Guests",
    "guest?id={guest}": "cache-1",
    "devices": "Devices",
    "groups": "Groups",
    "group?project=shop&id=db": "db",
    "drift": "Drift",
    "plans?kind=drain&host=sim-c2": "Plans",
    "plans?kind=losses": "Plans",
    "plans?kind=repair": "Plans",
    "plans?kind=pack&maxMoves=3": "Plans",
    "plans?kind=room&flavor=large&cold=on": "Plans",
    "now?kind=drift": "Drift",
    "journal?host=sim-b4": "Journal",
    "explain?flavor=huge": "Explain",
}
CRAMPED = """(all) => all.filter((each) =>
    each.matches(".bar") ? each.offsetWidth < 40 : each.getClientRects().length > 1
      || each.offsetHeight > 30 || each.scrollWidth > each.offsetWidth + 1
).map((each) => each.outerHTML)"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with odd_demo(tmp_path_factory.mktemp("demo")) as demo:
        yield demo


@pytest.mark.parametrize(("width", "scheme"), [(1300, "light"), (390, "dark"), (320, "light")])
def test_each_is_accessible_and_shows_whole_figures_and_bars(tab, server, width, scheme):
    tab.page.set_viewport_size({"width": width, "height": 800})
    tab.page.emulate_media(color_scheme=scheme)
    guest = instance_named(server, "cache-1")["id"]
    for address, heading in VIEWS.items():
        main = tab.open(address.format(guest=guest), heading)
        expect(main.get_by_role("alert")).to_have_count(0)
        tab.check_access()
        figures = main.locator(".bar, .figures, :is(.totals, .cell, .usage, .share) b")
        assert figures.evaluate_all(CRAMPED) == [], address
    tab.page.get_by_role("combobox", name="Search").fill("db")
    expect(tab.page.get_by_role("listbox")).to_contain_text("db-1")
    tab.check_access()
    tab.press("Sign out")
    tab.shows("Sign in")
    tab.check_access()
    tab.page.get_by_label("token").fill(token_for(server, project="research"))
    tab.page.keyboard.press("Enter")
    tab.open("guests", "Guests")
    tab.check_access()


def test_ten_thousand_hosts_by_keyboard_keep_focus_and_scroll_as_they_change(tab):
    hosts = [{"name": f"h{n}", "usage": {"VCPU": [n % 64, 64]}} for n in range(10_000)]
    overview, page = {"hosts": hosts, "consumers": 0, "simulated": False}, tab.page
    page.route("**/v1/overview", lambda route: route.fulfill(json=overview))
    tab.open("fleet", "Fleet")
    page.locator("select").last.focus()
    for key in ("Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(".readout")).to_have_text("h9998: 21%, 14 of 64 VCPU")
    scrolled = page.evaluate("scrollY")
    hosts[9998]["usage"]["VCPU"][0] = 64
    expect(page.locator(".cell:focus")).to_have_attribute(
        "aria-label", "h9998: 100%, 64 of 64 VCPU"
    )
    assert page.evaluate("scrollY") == scrolled > 0
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("there is no host")
    page.go_back()
    expect(page.locator("[href$='=h9998']")).to_be_in_viewport()
    page.locator("select").nth(1).select_option("fullest")
    expect(tab.main.locator("td .host")).to_have_count(100)
    expect(tab.main.locator("td .host").first).to_have_text("h9998")


def test_what_is_remembered_or_cannot_be_read_again_says_its_age(tab):
    main, page, held = tab.open("fleet", "Fleet"), tab.page, []
    page.route("**/v1/overview", lambda route: route.fulfill(status=504, body="The proxy gave up"))
    expect(main).to_contain_text("and cannot be read now")
    expect(main.get_by_role("link", name="sim-a1")).to_be_visible()
    tab.check_access()
    tab.open("groups", "Groups")
    expect(main).not_to_contain_text("was read")

    page.evaluate("() => { const { now } = Date; Date.now = () => now() + 3 * 3600_000; }")
    page.route("**/v1/overview", lambda route: held.append(route))
    tab.open("fleet", "Fleet")
    expect(main).to_contain_text("Some of this was read 3 h ago.")
    held.pop().continue_()
    expect(main).not_to_contain_text("was read")


def test_one_slow_read_does_not_hold_a_view_still(tab):
    page, held = tab.page, []
    tab.open("fleet", "Fleet")
    page.route("**/v1/overview", lambda route: held.append(route), times=1)
    page.wait_for_event("request", lambda sent: sent.url.endswith("/v1/overview"))
    page.wait_for_timeout(4000)  # Thirty times that is longer than the wait below.
    with page.expect_request("**/v1/overview"):
        held.pop().continue_()


def test_a_hidden_tab_asks_for_nothing(tab):
    tab.open("fleet", "Fleet")
    tab.page.evaluate("Object.defineProperty(document, 'hidden', {get: () => window.away})")
    tab.page.evaluate("window.away = true")
    tab.page.wait_for_timeout(1000)
    asked = len(tab.requests)
    tab.page.wait_for_timeout(7000)
    assert len(tab.requests) == asked
    with tab.page.expect_request("**/v1/attention*"):
        tab.page.evaluate("away = false; document.dispatchEvent(new Event('visibilitychange'))")


def test_a_stopped_reconciler_is_said_to_be_so_and_the_demo_survives_it(tab, server):
    main = tab.open("fleet", "Fleet")
    (hosts,) = psutil.Process(server.process.pid).children()
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(tab.page.get_by_role("alert")).to_contain_text("does not answer", timeout=20_000)
        expect(main.get_by_role("link", name="sim-a1")).to_be_visible()
        tab.page.get_by_role("link", name="Groups").click()
        expect(main.get_by_text("Loading…")).to_be_hidden()
        tab.page.wait_for_timeout(45_000)  # Longer than the simulated hosts wait for an answer.
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(main).to_contain_text("shop / db")
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    until(lambda: server.http.get("/v1/hosts/sim-c4").json()["secondsSinceReport"] < 10, "a report")
    assert server.process.poll() is None and hosts.status() != psutil.STATUS_ZOMBIE


def test_the_reconcilers_own_tls_serves_the_page_and_an_empty_fleet_is_said_in_words(tab, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    secure = Server(tmp_path, "--tls-cert", pem, "--tls-key", pem, auth="token")
    authority.configure_trust(trust := ssl.create_default_context())
    secure.url = secure.url.replace("http:", "https:")
    secure.http = httpx.Client(base_url=secure.url, verify=trust, trust_env=False)
    with secure:
        tab.base, tab.token = secure.url, secure.token
        expect(tab.open("", "Now")).to_contain_text("No host has reported yet")
