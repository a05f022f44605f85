"""Each action from its preview to its outcome, on simulated hosts that build and move guests."""

import asyncio
import itertools
import re
import threading

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.agents import domain, host_tree
from tests.support.applying import SMALL_HOST
from tests.support.ledgers import uuid_of
from tests.support.moving_site import SimMover
from tests.support.odd_demo import instance_named, token_for
from tests.support.server import Server
from tests.support.waiting import until

pytestmark = pytest.mark.slow

INSTANCES = "/v1/projects/shop/compute/instances"
_zones = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = '[heal]\nperiodic = false\ngrace = "0s"\n'
    with Server(tmp_path_factory.mktemp("server"), auth="token", config=config) as running:
        small = {"name": "small", "vcpus": 2, "ramMb": 2048}
        running.http.post("/v1/flavors", json=small).raise_for_status()
        yield running


@pytest.fixture
def hosts(server):
    """Two hosts of the test's own, at work in a thread. Each has room for four guests."""
    peers, zone, ended = {}, next(_zones), threading.Event()
    for name in (f"h{zone}a", f"h{zone}b"):
        peers[name] = SimMover(name, host_tree(**SMALL_HOST), peers)

    async def work():
        async with httpx.AsyncClient(
            base_url=server.url, headers=server.http.headers, trust_env=False, timeout=60
        ) as http:
            for host in peers.values():
                await host.sync(http)
            while not ended.is_set():
                for host in peers.values():
                    await host.work(http)
                await asyncio.sleep(0.2)

    (thread := threading.Thread(target=lambda: asyncio.run(work()))).start()
    until(lambda: all(server.http.get(f"/v1/hosts/{each}").is_success for each in peers), "hosts")
    yield list(peers.values())
    ended.set()
    thread.join()
    for name in peers:
        server.http.post(f"/v1/hosts/{name}/retire", json={"apply": True}).raise_for_status()


def launch(server, hosts, *names):
    """All on the first host."""
    server.http.patch(f"/v1/hosts/{hosts[1].name}", json={"disabled": True}).raise_for_status()
    for name in names:
        server.http.post(INSTANCES, json={"name": name, "flavor": "small"}).raise_for_status()
    until(lambda: all(instance_named(server, e)["status"] == "ACTIVE" for e in names), "guests")
    server.http.patch(f"/v1/hosts/{hosts[1].name}", json={"disabled": False}).raise_for_status()
    return [instance_named(server, name)["id"] for name in names]


def claimed(server, host):
    (tree,) = server.http.get("/v1/trees", params={"host": host.name}).json()["trees"]
    return {each["name"]: bool(each["allocations"]) for each in tree["guests"]}


def test_heal_makes_what_it_previewed_and_is_undone_and_its_hold_lifted(tab, server, hosts):
    host, main, dialog = hosts[0], tab.open("", "Now"), tab.dialog
    expect(main).to_contain_text("Nothing needs you.")
    host.start(domain("<b>first"))
    expect(main).to_contain_text("1 thing needs you.")
    tab.press("Heal…")
    expect(dialog.get_by_role("listitem")).to_contain_text(["<b>firstadopt"])
    tab.check_access()
    host.start(domain("later"))
    until(lambda: claimed(server, host) == {"<b>first": False, "later": False}, "the other domain")
    tab.press("Make 1 repair")
    expect(dialog).to_contain_text("1 change made. 1 refused.")
    assert claimed(server, host) == {"<b>first": True, "later": False}

    dialog.get_by_role("link", name="the journal").click()
    tab.press("Undo this run…")
    expect(dialog).to_contain_text("restore")
    assert claimed(server, host)["<b>first"]
    tab.press("Restore 1 claim")
    expect(dialog).to_contain_text("1 change made.")
    assert not claimed(server, host)["<b>first"]

    expect(tab.open("fleet").get_by_role("link", name=host.name)).to_contain_text("drift, hold")
    tab.open(f"host?name={host.name}")
    tab.press("Lift…")
    expect(dialog).to_contain_text("may then repair this")
    assert len(server.http.get("/v1/holds").json()["holds"]) == 1
    tab.press("Lift the hold")
    expect(dialog).to_contain_text("The hold is lifted.")
    tab.page.keyboard.press("Escape")
    expect(main.get_by_role("heading", name="Holds")).to_have_count(0)
    assert server.http.get("/v1/holds").json()["holds"] == []


def test_a_host_is_disabled_by_keyboard_and_typing_survives_an_update(tab, server, hosts):
    host, keyboard = hosts[0], tab.page.keyboard
    main = tab.open(f"host?name={host.name}", host.name)
    main.get_by_role("button", name="Disable…").focus()
    keyboard.press("Enter")
    expect(tab.dialog.get_by_role("heading")).to_be_focused()
    for key in ("Enter", "Tab", "Tab"):  # A second Enter confirms nothing.
        keyboard.press(key)
    keyboard.type("a <i>fan`s")
    host.start(domain("meanwhile"))
    expect(tab.page.locator("main table")).to_contain_text("meanwhile")
    keyboard.type(" is loud")
    tab.check_access()
    assert not server.http.get(f"/v1/hosts/{host.name}").json()["disabled"]
    for key in ("Tab", "Tab", "Enter"):
        keyboard.press(key)
    expect(tab.dialog).to_contain_text("It is disabled.")
    keyboard.press("Escape")
    expect(main).to_contain_text("Disabled: a <i>fan`s is loud")
    expect(main.get_by_role("button", name="Enable…")).to_be_focused()
    keyboard.press("Enter")
    tab.press("Enable it")
    expect(tab.dialog).to_contain_text("It is enabled.")
    assert not server.http.get(f"/v1/hosts/{host.name}").json()["disabled"]


def test_a_drain_is_drawn_changes_nothing_until_applied_and_shows_its_progress(tab, server, hosts):
    (source, target), ids = hosts, launch(server, hosts, "d1", "d2")
    main = tab.open(f"host?name={source.name}")
    main.get_by_role("link", name="Drain…").click()
    bars = main.locator("tr", has=tab.page.get_by_role("meter"))
    expect(bars).to_have_text([f"{source.name}50%0%2 out", f"{target.name}0%50%2 in"])
    expect(main.get_by_role("img", name="After: 2 hosts, from 0% to 50% full")).to_be_visible()
    tab.press("Apply…")
    expect(tab.dialog).to_contain_text(f"This disables {source.name}.")
    assert not server.http.get(f"/v1/hosts/{source.name}").json()["disabled"]
    source.stalled = True
    tab.press("Make 2 moves")
    expect(main.get_by_role("progressbar", name="Sent").first).to_have_attribute(
        "aria-valuenow", "25"
    )
    tab.check_access()
    tab.page.get_by_role("link", name="Now").click()
    for heading in ("Plans under way 1", "Moves under way"):
        expect(main.get_by_role("heading", name=heading)).to_be_visible()
    tab.page.go_back()
    source.stalled = False
    expect(main.locator(".title .badge")).to_have_text("done")
    assert (set(source.domains), set(target.domains)) == (set(), set(ids))
    assert server.http.get(f"/v1/hosts/{source.name}").json()["disabled"]


def test_the_plan_on_the_screen_is_the_one_applied_and_a_stale_one_is_refused(tab, server, hosts):
    launch(server, hosts, "r1", "r2", "r3", "r4")
    main = tab.open("plans", "Plans")
    tab.page.get_by_label("Most moves").fill("1")
    tab.press("Plan", main)
    moved = main.locator("tr", has_text="live").get_by_role("link").first
    server.http.delete(f"{INSTANCES}/{moved.inner_text()}").raise_for_status()
    until(lambda: len(claimed(server, hosts[0])) == 3, "the deletion")
    tab.press("Apply…")
    tab.press("Make 1 move")
    expect(tab.dialog.get_by_role("alert")).to_contain_text("changed")
    tab.press("Cancel")
    gone = moved.inner_text()
    tab.press("Plan", main)
    expect(moved).not_to_have_text(gone)
    shown = moved.inner_text()
    hosts[0].stalled = True
    tab.press("Apply…")
    tab.press("Make 1 move")
    expect(main.get_by_role("row", name="moving")).to_contain_text(shown)
    hosts[0].stalled = False
    expect(main.locator(".title .badge")).to_have_text("done")
    assert [each.name for each in hosts[1].domains.values()] == [shown]


def test_a_member_on_a_phone_creates_a_guest_and_powers_it_within_the_quota(tab, server, hosts):
    server.http.put("/v1/projects/lab/compute/quota", json={"vcpus": 3}).raise_for_status()
    tab.token, dialog = token_for(server, project="lab"), tab.dialog
    tab.page.set_viewport_size({"width": 320, "height": 640})

    def preview(name):
        tab.open("guests", "Guests")
        tab.press("Create…")
        dialog.get_by_label("Name").fill(name)
        dialog.get_by_label("Flavor").select_option("small")
        tab.check_access()
        tab.press("Preview")

    preview(" new-1 ")
    expect(dialog.get_by_role("row", name="vCPUs").get_by_role("cell")).to_have_text(
        ["vCPUs", "0", "2", "3"]
    )
    tab.check_access()
    tab.press("Back")
    expect(dialog.get_by_label("Name")).to_have_value(" new-1 ")
    tab.press("Preview")
    assert {method for method, _ in tab.requests} == {"GET"}
    tab.press("Create it")
    expect(dialog).to_contain_text("It is built.")
    dialog.get_by_role("link", name="new-1").click()
    for verb, state in [("Stop", "shutoff"), ("Start", "running"), ("Reboot", "running")]:
        tab.press(f"{verb}…")
        tab.press(f"{verb} it")
        expect(dialog).to_contain_text("Done.")
        now = instance_named(server, "new-1")
        assert (now["lastAction"]["name"], now["powerState"]) == (verb.lower(), state)
        tab.press("Close")
        expect(tab.main.locator(".title .badge")).to_have_text([state])
    for host in hosts:
        host.task_failure = "it hangs"
        assert host.name not in tab.page.content()
    tab.press("Stop…")
    tab.press("Stop it")
    expect(dialog).to_contain_text("It failed.")

    preview("new-2")
    expect(dialog).to_contain_text("It would exceed the quota for: vCPUs.")
    expect(dialog.get_by_role("button")).to_have_text(["Back", "Close"])


def test_a_member_sees_the_gpus_that_a_guests_flavor_gives(tab, server):
    flavor = {"name": "gpu", "vcpus": 2, "ramMb": 2048, "extraSpecs": {"resources:PGPU": "2"}}
    server.http.post("/v1/flavors", json=flavor).raise_for_status()
    id = server.http.post(INSTANCES, json={"name": "trainer", "flavor": "gpu"}).json()["id"]
    tab.token = token_for(server)
    expect(tab.open(f"guest?id={id}", "trainer")).to_contain_text("Flavor also givesPGPU 2")
    server.http.delete(f"{INSTANCES}/{id}").raise_for_status()
    server.http.delete("/v1/flavors/gpu").raise_for_status()


def test_a_drain_that_leaves_a_guest_says_which_host_it_disables(tab, server, hosts):
    launch(server, hosts, "goes", "stays")
    server.http.post("/v1/plans/exclusions", json={"guest": "stays"}).raise_for_status()
    main = tab.open(f"plans?kind=drain&host={hosts[0].name}")
    tab.press("Apply…")
    expect(tab.dialog).to_contain_text(f"This disables {hosts[0].name}.")
    tab.press("Make 1 move")
    expect(main.locator(".title .badge")).to_have_text("incomplete")
    assert server.http.get(f"/v1/hosts/{hosts[0].name}").json()["disabled"]


def fill_in(tab, name, flavor):
    tab.open("guests", "Guests")
    tab.press("Create…")
    tab.dialog.get_by_label("Name").fill(name)
    tab.dialog.get_by_label("Flavor").select_option(flavor)


def test_the_preview_counts_gpus_against_their_quota(tab, server):
    flavor = {"name": "gpu", "vcpus": 1, "ramMb": 1024, "extraSpecs": {"resources:PGPU": "2"}}
    server.http.post("/v1/flavors", json=flavor).raise_for_status()
    quota = {"resources": {"PGPU": 1}}
    server.http.put("/v1/projects/ml/compute/quota", json=quota).raise_for_status()
    tab.token = token_for(server, project="ml")
    fill_in(tab, "train", "gpu")
    tab.press("Preview")
    for words in ("PGPU 2", "It would exceed the quota for: GPUs."):
        expect(tab.dialog).to_contain_text(words)
    expect(tab.dialog.get_by_role("button")).to_have_text(["Back", "Close"])


def test_a_double_click_confirms_nothing_and_a_lost_answer_creates_one_guest(tab, server, hosts):
    def fail_over(route):
        route.fetch()
        route.fulfill(status=503, json={"code": "UNAVAILABLE", "message": "it failed over"})

    tab.token, dialog = token_for(server, project="once"), tab.dialog
    fill_in(tab, "only", "small")
    tab.press("Preview")
    dialog.get_by_role("button", name="Create it").dispatch_event("click", {"detail": 2})
    expect(dialog.get_by_role("button")).to_have_text(["Back", "Cancel", "Create it"])
    assert {method for method, _ in tab.requests} == {"GET"}
    tab.page.route("**/compute/instances", fail_over, times=1)
    tab.press("Create it")
    expect(dialog).to_contain_text("It may have been done all the same")
    expect(dialog.get_by_role("button")).to_have_text(["Cancel", "Create it"])
    tab.press("Create it")
    expect(dialog).to_contain_text("It is built.")
    assert instance_named(server, "only")


def test_a_stop_whose_progress_cannot_be_read_is_not_called_done(tab, server, hosts):
    (id,), dialog = launch(server, hosts, "hangs"), tab.dialog
    tab.open(f"guest?id={id}", "hangs")
    tab.press("Stop…")
    hosts[0].task_failure, busy = "it hangs", {"code": "UNAVAILABLE", "message": "it is busy"}
    tab.page.route(f"**/instances/{id}", lambda route: route.fulfill(status=503, json=busy))
    tab.press("Stop it")
    expect(dialog).to_contain_text("it is busy")
    assert "Done" not in dialog.inner_text()
    tab.page.unroute(f"**/instances/{id}")
    expect(dialog).to_contain_text("It failed.")


def test_a_plan_under_way_is_cancelled(tab, server, hosts):
    ids, hosts[0].stalled = launch(server, hosts, "c1"), True
    main = tab.open(f"plans?kind=drain&host={hosts[0].name}")
    for name in ("Apply…", "Make 1 move", "Cancel the plan…", "Call it off", "Close"):
        tab.press(name)
    expect(main.locator(".title .badge")).to_have_text(re.compile("stopping|cancelled"))
    assert list(hosts[0].domains) == ids
    expect(tab.open("plans").get_by_role("row").nth(1)).to_contain_text("cancelled it")


def test_an_administrator_is_told_before_creating_whether_it_fits(tab, server, hosts):
    server.http.post("/v1/flavors", json={"name": "vast", "vcpus": 99, "ramMb": 1024})
    tab.open("guests?project=ops", "Guests")
    tab.press("Create…")
    tab.dialog.get_by_label("Name").fill("<i>vm")
    tab.dialog.get_by_label("Flavor").select_option("vast")
    tab.press("Preview")
    expect(tab.dialog.get_by_role("link", name="See why")).to_be_visible()
    expect(tab.dialog.get_by_role("button")).to_have_text(["Back", "Close"])
    tab.press("Back")
    tab.dialog.get_by_label("Flavor").select_option("small")
    for name in ("front", "back"):
        server.http.post("/v1/networks", json={"name": name, "kind": "bridge", "source": "br0"})
    tab.dialog.get_by_label("Networks").fill(" front , back,")
    for name in ("Preview", "Create it"):
        tab.press(name)
    expect(tab.dialog).to_contain_text("It is built.")
    made = instance_named(server, "<i>vm")
    expect(tab.dialog.get_by_role("link")).to_have_text(["<i>vm", made["host"]])
    assert (made["project"], made["networks"]) == ("ops", ["front", "back"])


def test_the_journal_names_a_rack_as_it_comes_and_a_bare_tree_shows_its_claims(tab, server, hosts):
    main = tab.open(f"journal?host={hosts[0].name}")
    expect(main).to_contain_text("No entry matches.")
    server.http.patch(f"/v1/hosts/{hosts[0].name}", json={"rack": "r 7"}).raise_for_status()
    expect(main.get_by_role("rowheader")).to_have_text(["rack r 7"])

    uuid = server.http.post("/resource_providers", json={"name": "nova-1"}).json()["uuid"]
    inventories = {"resource_provider_generation": 0, "inventories": {"VCPU": {"total": 8}}}
    server.http.put(f"/resource_providers/{uuid}/inventories", json=inventories)
    claim = {"allocations": {uuid: {"resources": {"VCPU": 3}}}, "consumer_generation": None}
    claim |= {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
    server.http.put(f"/allocations/{uuid_of('server')}", json=claim).raise_for_status()
    tab.open("host?name=nova-1", "nova-1")
    expect(main.get_by_role("row", name=uuid_of("server"))).to_contain_text("VCPU 3")
    server.http.delete(f"/allocations/{uuid_of('server')}").raise_for_status()
    server.http.delete(f"/resource_providers/{uuid}").raise_for_status()


def test_what_a_token_may_not_do_is_not_offered_and_a_revoked_one_is_signed_out(tab, server, hosts):
    mine, other = launch(server, hosts, "mine", "other")
    statements = [
        {"effect": "allow", "actions": ["compute:Get*", "compute:List*"], "resources": ["*"]},
        {"effect": "allow", "actions": ["compute:StopInstance"], "resources": ["instance/mine"]},
    ]
    tab.token = token_for(server, {"statements": statements})
    main = tab.open("guests", "Guests")
    expect(main.get_by_role("button")).to_have_count(0)
    for id, name, offered in [(mine, "mine", ["Stop…"]), (other, "other", [])]:
        tab.open(f"guest?id={id}", name)
        expect(main.get_by_role("button")).to_have_text(offered)
        expect(main).not_to_contain_text("Console log")
    newest = server.http.get("/v1/tokens").json()["tokens"][-1]
    server.http.delete(f"/v1/tokens/{newest['id']}").raise_for_status()
    tab.shows("Sign in")
