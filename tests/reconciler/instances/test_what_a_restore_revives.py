"""The table in the guide to backups. The guide's own test has its rows on tokens."""

import pytest
from msgspec.structs import replace

from moorage_reconciler.usage.withholding import ONE_TIME_USE
from tests.support.agents import gpu
from tests.support.applying import ApplyingSite
from tests.support.launching import INSTANCES

pytestmark = pytest.mark.anyio

CARD = "0000:01:00.0"


@pytest.fixture
async def site():
    async with ApplyingSite() as running:
        await running.host("h1", devices=[replace(gpu(CARD), traits={ONE_TIME_USE: "pci"})])
        yield running


async def restore(site, backup):
    await site.restart(backup)
    await site.heal()
    await site.tracker.caught_up()


async def get(site, path):
    return (await site.http.get(path)).raise_for_status().json()


async def test_a_retired_host_is_back_and_unheard(site):
    id = await site.launch()
    await site.host("h2")
    backup = dict(site.store.records)
    await site.post("/v1/hosts/h1/retire", apply=True)
    del site.hosts["h1"]
    await restore(site, backup)
    assert (await get(site, "/v1/hosts/h1"))["freshness"] == "unheard" and id in site.claims


@pytest.mark.parametrize("kept_back", ["withheld", "used once"])
async def test_a_device_that_was_kept_back_is_on_offer(site, kept_back):
    await site.flavor("card", specs={"resources:PGPU": "1"})
    backup = dict(site.store.records)
    if kept_back == "withheld":
        await site.post("/v1/hosts/h1/withhold", device=CARD, reason="it failed")
    else:
        await site.delete(await site.launch(flavor="card"))
        await site.build()
    assert (await site.create(flavor="card"))["fault"]["code"] == "NO_VALID_HOST"
    await restore(site, backup)
    assert (await site.create(flavor="card"))["host"] == "h1"


async def test_a_later_guest_is_adopted_and_can_be_stopped_but_not_resized(site):
    await site.flavor("large", 4)
    backup = dict(site.store.records)
    id, host = await site.launch(), site.hosts["h1"]
    host.start(replace(host.domains[id], project="web", ours=True))
    await restore(site, backup)
    view = await site.show(id)
    assert (view["launcher"], view["project"], view["flavor"]) == ("adopted", "web", None)
    refused = await site.http.post(f"{INSTANCES}/{id}/resize", json={"flavor": "large"})
    assert refused.json()["code"] == "NOT_BUILT"
    await site.post(f"{INSTANCES}/{id}/stop")
    assert (await site.run(id))["powerState"] == "shutoff"


async def test_a_deleted_guest_is_back_until_it_is_deleted_again(site):
    id = await site.launch()
    backup = dict(site.store.records)
    await site.delete(id)
    await site.build()
    await site.restart(backup)
    assert (await site.show(id))["status"] == "ACTIVE" and id in site.claims
    await site.heal()
    assert (await site.until(id, lambda view: view["fault"]))["fault"]["code"] == "GUEST_GONE"
    await site.delete(id)
    await site.build()
    assert await site.show(id) is None and not site.hosts["h1"].domains


async def test_a_moved_or_resized_guest_is_followed_but_has_its_old_flavor(site):
    await site.flavor("large", 4)
    id = await site.launch()
    await site.host("h2")
    backup = dict(site.store.records)
    await site.post(f"{INSTANCES}/{id}/resize", flavor="large")
    await site.run(id)
    await site.begin(id, to="h2")
    await site.run(id)
    await restore(site, backup)
    view = await site.show(id)
    assert (view["host"], view["vcpus"], view["flavor"]) == ("h2", 4, "small")


async def test_a_drain_that_was_called_off_goes_on(site):
    id = await site.launch()
    await site.host("h2")
    plan = (await site.drain("h1", apply=True))["applied"]
    backup = dict(site.store.records)
    await site.enable("h1")
    await site.carry_out(plan)
    await site.run(id)
    assert site.guests() == {"h1": 1, "h2": 0}
    await restore(site, backup)
    await site.carry_out(plan)
    assert site.guests() == {"h1": 0, "h2": 1}


async def test_the_card_of_a_later_guest_is_a_candidate_until_its_host_reports(site):
    async def candidates():
        headers = {"OpenStack-API-Version": "placement 1.39"}
        found = await site.http.get("/allocation_candidates?resources=PGPU:1", headers=headers)
        return len(found.json()["allocation_requests"])

    await site.flavor("card", specs={"resources:PGPU": "1"})
    backup = dict(site.store.records)
    await site.launch(flavor="card")
    await site.restore(backup)
    assert await candidates() == 1
    await site.hosts["h1"].sync(site.http)
    assert await candidates() == 0
