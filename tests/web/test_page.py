"""Looking at the demo fleet in headless Chromium. Nothing here changes it."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.odd_demo import (
    FAILED,
    ODD_GUEST,
    ODD_HOST,
    TAKEN,
    instance_named,
    odd_demo,
    token_for,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with odd_demo(tmp_path_factory.mktemp("demo")) as demo:
        yield demo


@pytest.fixture(autouse=True)
def looking_only_reads(tab):
    yield
    assert {method for method, _ in tab.requests} == {"GET"}


def card(tab, heading):
    return tab.main.locator(".concern", has=tab.page.get_by_role("heading", name=heading))


def test_the_printed_link_opens_on_what_needs_an_operator(tab, server):
    tab.base = server.url
    tab.page.goto(server.link)
    tab.shows("Now")
    assert server.token not in tab.page.url
    expect(tab.page.get_by_text("Simulated fleet")).to_be_visible()
    expect(card(tab, "Drift 3")).to_contain_text("cache-1 on sim-a4")
    expect(card(tab, "Violated groups 1")).to_contain_text("db-1 and db-2 share a host")
    expect(card(tab, "cannot build")).to_contain_text("<i>no KVM")
    expect(card(tab, "Losses")).to_contain_text("rack west-1")
    expect(card(tab, "Disabled hosts")).to_contain_text("a fan is being replaced")
    expect(tab.main).to_contain_text("Every host reports")
    expect(tab.main).not_to_contain_text("No drift")
    tab.check_access()


def test_signing_in_leads_to_the_address_that_was_asked_for(tab):
    def sign_in(token):
        tab.page.get_by_label("token").fill(token)
        tab.page.keyboard.press("Enter")

    tab.page.goto(f"{tab.base}/ui/#/host?name=sim-a1")
    sign_in("wrong")
    expect(tab.page.get_by_role("alert")).to_contain_text("refused")
    assert "sim-a1" not in tab.page.content()
    sign_in(f" {tab.token} ")
    tab.shows("sim-a1")
    expect(card(tab, "Violated groups")).to_contain_text("shop / db")
    tab.press("Sign out")
    tab.shows("Sign in")
    assert tab.page.evaluate("sessionStorage.length") == 0
    tab.page.set_extra_http_headers({"Authorization": f"Bearer {tab.token}"})
    tab.page.reload()
    tab.shows("sim-a1")


def test_one_box_finds_guests_hosts_groups_and_devices(tab, server):
    guest = instance_named(server, "notebook-1")
    (address,) = guest["addresses"]
    tab.open("", "Now")
    for text, heading in [
        (" NOTEBOOK ", "notebook-1"),
        ("sim-b2", "sim-b2"),
        (guest["id"][:13], "notebook-1"),
        ("routers", "routers"),
        (address["mac"].upper(), "notebook-1"),
        ("sim-b3", "sim-b3"),
        (address["ip"], "notebook-1"),
        ("0000:88:00.0", "train-2"),
        ("sim-c3-gpu", "Devices"),
    ]:
        tab.search(text)
        tab.shows(heading)
    box = tab.page.get_by_role("combobox", name="Search")
    box.fill("no such thing")
    expect(tab.page.get_by_text("Nothing matches.")).to_be_visible()
    box.fill("db-")
    expect(tab.page.get_by_role("listbox").get_by_role("option")).to_have_count(3)
    for key in ("ArrowUp", "Enter"):
        tab.page.keyboard.press(key)
    tab.shows("db-3")


@pytest.mark.parametrize(("name", "count"), [("east-2", 5), ("east", 10)])
def test_a_rack_or_a_zone_that_is_found_opens_its_hosts(tab, name, count):
    main = tab.open("", "Now")
    tab.search(name)
    tab.shows("Fleet")
    expect(main.get_by_label("Filter by")).to_have_value(name)
    expect(main).to_contain_text(f"{count} hosts shown")


def test_a_guests_page_says_where_it_is_and_all_about_it(tab, server):
    pytest.importorskip("libvirt")
    guest, main = instance_named(server, "cache-1"), tab.open("guests", "Guests")
    tab.page.get_by_label("Name", exact=True).fill(" ACHE ")
    expect(main.get_by_role("row")).to_have_count(2)
    main.get_by_role("link", name="cache-1").click()
    tab.shows("cache-1")
    for words in ("running", "sim-a4", "MEMORY_MB 8,192", guest["addresses"][0]["ip"], "instance."):
        expect(main).to_contain_text(words)
    expect(card(tab, "Drift 1")).to_contain_text("16384")
    main.get_by_text("Console log").click()
    expect(main.get_by_role("region", name="Console log")).to_contain_text("cache-1 is simulated")


def test_a_member_sees_one_project_with_its_quota_and_never_a_host(tab, server):
    theirs, answers = instance_named(server, "train-1"), []
    tab.token = token_for(server)
    tab.page.on("requestfinished", lambda sent: "/v1/" in sent.url and answers.append(sent))
    main = tab.open("", "Guests")
    expect(tab.page.get_by_role("navigation").get_by_role("link")).to_have_text(
        ["Guests", "Groups"]
    )
    expect(main.locator(".totals")).to_contain_text("vCPUs")
    expect(main).not_to_contain_text(re.compile("train-1|sim-"))
    tab.search("db-1")
    tab.shows("db-1")
    expect(main.get_by_role("button")).to_have_text(["Reboot…", "Stop…"])
    main.get_by_role("link", name="db", exact=True).click()
    expect(main.get_by_role("row")).to_have_count(4)
    tab.open(f"guest?id={theirs['id']}")
    expect(tab.page.get_by_role("alert")).to_contain_text("there is no guest")
    tab.open("host?name=sim-a1", "Not for this token")
    said = [each.response() for each in list(answers)]
    assert not [each.url for each in said if each.status == 403 or "sim-" in each.text()]


def test_the_fleet_marks_drift_and_groups_filters_and_sorts_by_fullness(tab):
    main, page = tab.open("fleet", "Fleet"), tab.page
    for host, mark in {"sim-b4": "disabled", "sim-a4": "drift", "sim-a1": "violated group"}.items():
        expect(main.get_by_role("link", name=host)).to_contain_text(mark)
    expect(main).to_contain_text("5 need attention")
    page.get_by_label("Show").focus()
    for key in ("Tab", "End", "PageUp", "PageDown", "ArrowDown", "ArrowRight", "ArrowUp"):
        page.keyboard.press(key)
    expect(page.locator(".readout")).to_contain_text("sim-c2: 25%, 16 of 64 VCPU")
    expect(page.locator(".map .cell:not([tabindex='-1'])")).to_have_count(1)
    page.get_by_label("Resource class").select_option("MEMORY_MB")
    page.get_by_label("Order").select_option("fullest")
    page.get_by_label("Filter").fill(" EAST 1")
    expect(main).to_contain_text("5 hosts shown")
    page.reload()
    expect(main.locator("td .host")).to_have_text([f"sim-a{n}" for n in (3, 1, 2, 5, 4)])


def test_the_devices_view_has_every_gpu_and_its_holder(tab):
    main = tab.open("devices", "Devices")
    expect(main.get_by_role("row")).to_have_count(11)
    expect(main.get_by_role("row", name="notebook-1")).to_contain_text("sim-c2")
    expect(main.get_by_role("row", name=ODD_GUEST)).to_contain_text("its host is disabled")
    expect(main.get_by_role("row", name=ODD_GUEST)).to_contain_text("no claim")
    tab.page.get_by_label("State").select_option("free")
    expect(main.get_by_role("row")).to_have_count(6)


def test_names_and_reasons_that_look_like_markup_stay_text(tab):
    main = tab.open("fleet", "Fleet")
    expect(main.get_by_role("heading", name="<b>z")).to_be_visible()
    main.get_by_role("link", name="cannot build, withheld").click()
    tab.shows(ODD_HOST)
    expect(main).to_contain_text("It cannot build guests: <i>no KVM")
    expect(main).to_contain_text(f"No guest is built on {ODD_HOST}-gpu-{TAKEN}: <i>no IOMMU")
    expect(main).to_contain_text(f"{FAILED} is withheld: <i>ECC errors")
    expect(main.locator(".tree .card", has_text=f"gpu-{FAILED}")).to_contain_text("1 withheld")
    expect(main.locator(".tree .card", has_text=f"gpu-{TAKEN}")).to_contain_text("block 1 PGPU")
    for name, heading in [("drift", "Drift"), ("journal", "Journal"), (ODD_GUEST, ODD_GUEST)]:
        main.get_by_role("link", name=name, exact=True).first.click()
        tab.shows(heading)
        expect(main).to_contain_text(ODD_HOST)
        expect(main.locator("script, img, i")).to_have_count(0)
        tab.page.go_back()


def test_drift_shows_evidence_and_totals_and_a_clean_host_says_so(tab):
    main = tab.open("drift", "Drift")
    for words in ("heal would release", "complete, 2 domains", "no domain", "32,768"):
        expect(main.locator("details", has_text="orphaned")).to_contain_text(words)
    tab.page.get_by_label("Filter").fill("Wrong Size ")
    expect(main.locator(".diff tr", has_text="MEMORY_MB").locator("td")).to_have_text(
        ["8,192", "16,384"]
    )
    expect(main).not_to_contain_text("`")
    expect(tab.open("host?name=sim-c3", "sim-c3")).to_contain_text("Its books match")
    main.get_by_role("link", name="drift").click()
    expect(main).to_contain_text("The books match sim-c3.")
    expect(main).not_to_contain_text("drifted")
    main.get_by_role("link", name="the whole fleet").click()
    for text, said in [("SIM-C2", "The books match sim-c2."), ("sim-c22", "No finding matches.")]:
        tab.page.get_by_label("Filter").fill(text)
        expect(main).to_contain_text(said)


def test_the_journal_names_guest_host_and_run_and_back_returns_to_the_same_place(tab):
    main, page = tab.open("journal?host=sim-b44"), tab.page
    expect(main).to_contain_text("did you mean 'sim-b4'")
    page.get_by_label("Host").fill(" SIM-B4 ")
    page.keyboard.press("Enter")
    memory = main.locator("details[open] tr", has_text="MEMORY_MB").first
    expect(memory.locator("del")).not_to_contain_text("reserved 65,536")
    expect(memory.locator("ins")).to_contain_text("reserved 65,536")
    tab.open("journal?consumer=+DB-3")
    expect(main.locator("summary")).to_have_text([re.compile("db-3 on sim-b2.*run [0-9a-f]{12}")])

    tab.open("journal")
    row = main.locator("details").nth(40)
    row.locator("summary").click()
    (link := row.locator("a.host")).scroll_into_view_if_needed()
    host, scrolled = link.inner_text(), page.evaluate("scrollY")
    link.click()
    tab.shows(host)
    assert scrolled > 500 and page.evaluate("scrollY") == 0
    page.go_back()
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == scrolled


def test_a_violated_group_comes_first_and_marks_who_is_not_apart(tab):
    main = tab.open("groups", "Groups")
    expect(main.locator("summary")).to_contain_text(["violatedshop / db", "keptedge / routers"])
    expect(main.get_by_role("row", name="not apart")).to_contain_text(["db-1", "db-2"])


def test_explain_gives_the_most_that_fits_and_that_can_be_tried(tab):
    main, page = tab.open("explain", "Explain"), tab.page
    page.get_by_label("Request").fill("resources=")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("the query is not valid")
    page.get_by_label("Request").fill("resources=VCPU:512")
    page.keyboard.press("Enter")
    main.get_by_role("row", name="ask for 64 VCPU").get_by_role("link", name="resources").click()
    expect(main.locator(".notice.good")).to_be_visible()
    tab.open("explain?query=resources=PGPU:2")
    main.get_by_role("row", name="each of 2 groups").get_by_role("link", name="resources").click()
    expect(main.locator(".notice.good")).to_be_visible()


def test_the_demo_says_why_its_plans_cannot_be_applied(tab):
    main = tab.open("plans?kind=drain&host=sim-c2", "Plans")
    expect(main).to_contain_text("simulated and move no guests")
    expect(main.get_by_role("button")).to_have_text(["Plan"])
    expect(main.get_by_role("row", name="notebook-1")).to_contain_text("may be shut down")
