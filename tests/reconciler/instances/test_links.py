"""Outside steps: their order, and that nothing is left whichever of them is cut short."""

import asyncio
import itertools

import pytest

from moorage_common.wire.builds import AttachTask, Failure, ReceiveTask, TakeOverTask
from moorage_common.wire.instances import NewInstance
from moorage_reconciler.instances import linker
from moorage_reconciler.instances.request import look_up
from moorage_reconciler.instances.sources import Asker, StepFailed
from moorage_reconciler.model.catalogue import Need
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.host import HOSTS
from tests.support.building import advance
from tests.support.launching import INSTANCES, TENANT
from tests.support.ledgers import uuid_of
from tests.support.linked_site import SMALLER, LinkedSite
from tests.support.neutron import EGRESS
from tests.support.outside import Outside

pytestmark = pytest.mark.anyio

BOTH = {"networks": ["outside-lan"], "volumes": ["outside-data"]}
BROKEN = Failure("spawning", "it broke", "no memory", elsewhere=True)


class SiteWithBoth(LinkedSite):
    """With `kill_at`, it is killed there: before its volume's first step, after it, and so on."""

    def __init__(self, outside, kill_at=None):
        super().__init__()
        self.outside, points = outside, itertools.count()

        async def point(_step, link, _host):
            if link and link.volume and next(points) == kill_at:
                await self.die()

        outside.before = outside.after = point

    async def launched(self, **fields):
        return await super().launched(**BOTH | fields)

    async def deleted(self, id):
        await super().deleted(id)
        assert self.outside.kept == {}


def idle(view):
    return "action" not in view


def refuse(outside, step, host=None, **how):
    async def before(name, link, at):
        if (name, at) == (step, host):
            raise StepFailed("no", "the secret cause", **how)

    outside.before = before


@pytest.fixture
def outside(monkeypatch):
    monkeypatch.setattr(linker, "FIRST_RETRY_SECONDS", 0.001)
    with (outside := Outside()).installed():
        yield outside


@pytest.fixture
async def site(outside):
    async with SiteWithBoth(outside) as site:
        yield site


async def test_a_host_is_told_what_the_services_said_for_it(site, outside):
    id = (await site.ask(**BOTH)).json()["id"]
    guest = (await site.first_order("h1")).guest
    view = await site.work_until(id, lambda view: view["status"] == "ACTIVE")
    ((network,), (volume,)) = guest.networks, guest.volumes
    assert (network.source, network.mac, volume.pool) == ("br-h1", view["macs"][0], "for-h1")
    assert [each["id"] for each in view["ports"]] == [network.port]
    await site.deleted(id)
    assert [each for each in outside.steps if "volume" in each] == [
        *("reserve volume", "connect volume h1", "activate volume h1", "release volume")
    ]


async def life(site):
    """A retry, a move and a delete."""
    await site.add_others(**SMALLER)
    site.hosts["h1"].failure = BROKEN
    id = (await site.launched())["id"]
    assert site.outside.where() == [(["h2"], "h2")] * 2
    assert (await site.moved(id))["host"] == "h1"
    assert site.outside.where() == [(["h1"], "h1")] * 2
    await site.deleted(id)


STEPS_IN_A_LIFE = 9
"""For each link."""


async def test_a_retry_and_a_move_take_the_links_along(site, outside):
    await life(site)
    assert len(outside.steps) == 2 * STEPS_IN_A_LIFE
    assert [each.split()[0] for each in outside.steps if "network" in each] == [
        *("reserve", "connect", "disconnect", "connect", "activate"),
        *("connect", "activate", "disconnect", "release"),
    ]


@pytest.mark.parametrize("point", range(2 * STEPS_IN_A_LIFE))
async def test_a_kill_before_or_after_any_step_changes_nothing(outside, point):
    async with SiteWithBoth(outside, kill_at=point) as site:
        await life(site)
        assert site.kills == 1


@pytest.mark.parametrize("step", ["reserve", "connect"])
async def test_a_delete_undoes_a_step_whose_answer_never_came(site, outside, step):
    async def lose(name, *_):
        if name == step:
            raise StepFailed("no answer")

    outside.after = lose
    id = (await site.ask(**BOTH)).json()["id"]
    await site.until(id, lambda view: "no answer" in view.get("note", "") and outside.kept)
    await site.deleted(id)


async def test_a_launch_waits_for_a_service_that_is_away_but_not_for_ever(site, outside):
    refuse(outside, "reserve")
    id = (await site.ask(networks=["outside-lan"])).json()["id"]
    view = await site.until(id, lambda view: "note" in view)
    assert view["note"] == "It waits for network outside-lan: no (the secret cause)."
    assert (await site.show(id, TENANT))["note"] == "It waits for network outside-lan: no."
    await site.wait(1850)
    view = await site.work_until(id, lambda view: view["status"] == "ERROR")
    assert view["fault"]["message"] == "The build failed in networking: network outside-lan: no."
    assert site.links == []


async def test_a_refusal_fails_the_launch_and_gives_back_the_rest(site, outside):
    await site.add_others()

    async def before(name, link, _):
        if name == "connect" and link.volume:
            raise StepFailed("no", refused=True)

    outside.before = before
    view = await site.launched()
    assert "block_device_mapping: volume outside-data: no" in view["fault"]["message"]
    assert (outside.kept, site.links, site.claims) == ({}, [], {})
    assert not any(each.domains for each in site.hosts.values())


async def test_a_host_that_cannot_be_connected_is_passed_over(site, outside):
    await site.add_others(**SMALLER)
    refuse(outside, "connect", "h1", refused=True, elsewhere=True)
    view = await site.launched()
    assert (view["host"], outside.where()) == ("h2", [(["h2"], "h2")] * 2)
    assert "no" in [each["error"] and each["error"][-2:] for each in await site.events(view["id"])]
    last = (await site.moved(view["id"]))["lastAction"]
    assert (last["result"], outside.where()) == ("error", [(["h2"], "h2")] * 2)
    assert not any(isinstance(each, ReceiveTask) for each in site.hosts["h1"].tasks.values())


async def test_an_agent_gets_no_port_that_it_cannot_plug(site, outside):
    outside.abilities = ("open-vswitch",)
    view = await site.launched()
    assert "h1 lacks the ability open-vswitch" in view["fault"]["detail"]
    assert (outside.kept, site.hosts["h1"].domains) == ({}, {})


async def test_a_launch_without_a_host_keeps_nothing(site, outside):
    await site.flavor("huge", vcpus=999)
    assert (await site.launched(flavor="huge"))["fault"]["code"] == "NO_VALID_HOST"
    assert (outside.kept, site.links) == ({}, [])


async def test_an_evacuation_takes_the_links_from_the_dead_host(site, outside):
    id = (await site.launched(volumes=[]))["id"]
    await site.add_others()
    await site.kill("h1")
    (await site.evacuate(fenced=True)).raise_for_status()
    await site.work_until(id, lambda view: view["host"] == "h2")
    assert outside.where() == [(["h2"], "h2")]
    await site.deleted(id)


async def test_nothing_is_given_back_while_the_guest_may_run(site, outside):
    id = (await site.launched())["id"]
    await site.kill("h1")
    await site.delete(id)
    await site.wait(4000)
    assert outside.where() == [(["h1"], "h1")] * 2 and not any(e.step for e in site.links)
    await site.revive("h1")
    await site.deleted(id)


async def test_a_restored_step_does_not_take_the_port_from_the_running_guest(site, outside):
    await site.add_others(**SMALLER)
    backup = {}

    async def before(name, link, host):
        if (name, host) == ("connect", "h1"):
            backup.update({} if backup else site.store.records)
            raise StepFailed("no", refused=True, elsewhere=True)

    outside.before = before
    id = (await site.launched(volumes=[]))["id"]
    outside.before, outside.steps = Outside().before, []
    await site.restart(backup)
    await site.hosts["h1"].sync(site.http)
    assert not await site.worker("look_for_lost_events").step(site.links[0].key)
    await site.work_until(id, lambda view: view["status"] == "ACTIVE")
    assert "connect network h1" not in outside.steps
    assert outside.where() == [(["h2"], "h2")]


async def test_a_volume_is_attached_and_detached(site, outside):
    id = (await site.launched(networks=[], volumes=[]))["id"]

    async def ask(action):
        answer = await site.http.post(f"{INSTANCES}/{id}/{action}", json={"volume": "outside-a"})
        answer.raise_for_status()
        return await site.work_until(id, idle)

    assert (await ask("attach"))["volumes"] == ["outside-a"]
    (task,) = site.hosts["h1"].tasks.values()
    assert isinstance(task, AttachTask) and task.volume.pool == "for-h1"
    assert outside.where() == [(["h1"], "h1")]
    assert (await site.ask(volumes=["outside-a"])).json()["code"] == "VOLUME_IN_USE"
    assert ((await ask("detach"))["volumes"], outside.kept) == ([], {})
    refuse(outside, "connect", "h1", refused=True)
    view = await ask("attach")
    assert (view["lastAction"]["message"], outside.kept) == ("volume outside-a: no", {})


async def test_an_instance_with_links_stays_in_its_project(site):
    id = (await site.launched())["id"]
    answer = await site.http.put(f"/v1/instances/{id}/owner", json={"project": "other"})
    assert (answer.status_code, answer.json()["code"]) == (409, "HAS_LINKS")


async def test_an_external_launcher_gets_no_links(site):
    answer = await site.ask(**BOTH, launcher="external")
    assert [each["field"] for each in answer.json()["fields"]] == ["launcher"]


async def test_a_lost_event_is_made_up_for(site, outside):
    outside.waits_for_plug = True
    id = (await site.ask(networks=["outside-lan"])).json()["id"]
    (nic,) = (await site.first_order("h1")).guest.networks
    await advance(site, "h1", 2)
    look = site.worker("look_for_lost_events").look_for_lost_events
    for is_plugged, expected in ((False, ()), (True, ()), (True, (nic.port,))):
        outside.plugged = {nic.port} if is_plugged else set()
        await look()
        assert (await site.first_order("h1")).plugged == expected
    assert (await site.events(id))[-1]["error"] == f"no event came, but port {nic.port} is plugged"


async def test_a_port_takes_what_it_needs_and_its_service_hears_from_where(site, outside):
    await site.add_others(**SMALLER)
    outside.needs = (Need({EGRESS: 700}, ("CUSTOM_PHYSNET_A",)),)
    root = site.parts.ledger.fleet.get(HOSTS, site.hosts["h2"].host_id).providers["root"]
    switch = {"uuid": uuid_of("br1"), "name": "br1", "parent_provider_uuid": root}
    path = f"/resource_providers/{switch['uuid']}"
    await site.http.post("/resource_providers", json=switch)
    await site.http.put("/traits/CUSTOM_PHYSNET_A")
    parts = {"inventories": {EGRESS: {"total": 1000}}, "traits": ["CUSTOM_PHYSNET_A"]}
    for generation, (name, part) in enumerate(parts.items()):
        body = {name: part, "resource_provider_generation": generation}
        (await site.http.put(f"{path}/{name}", json=body)).raise_for_status()
    view = await site.launched(volumes=[])
    assert (view["host"], view["allocations"]["br1"]) == ("h2", {EGRESS: 700})
    assert [each.hosts["h2"].providers for each in outside.kept.values()] == [(switch["uuid"],)]
    assert (await site.heal())["findings"] == []
    assert (await site.launched(volumes=[]))["fault"]["code"] == "NO_VALID_HOST"


async def test_a_service_that_cannot_be_listed_is_not_taken_for_empty(site, outside):
    await site.launched()
    refuse(outside, "held")
    report = await site.heal()
    assert (report["standing"], report["findings"][0]["kind"]) == ("incomplete", "unlisted_service")


async def test_an_event_that_may_be_from_an_earlier_host_has_to_be_confirmed(site, outside):
    outside.waits_for_plug = True
    await site.add_others(**SMALLER)
    site.hosts["h1"].failure = BROKEN
    id = (await site.ask(networks=["outside-lan"])).json()["id"]
    (nic,) = (await site.first_order("h1")).guest.networks
    await site.build("h1")
    await site.first_order("h2")
    await advance(site, "h2", 2)
    links = site.worker("look_for_lost_events")
    assert await links.hear(id, nic.port, "network-vif-plugged", "completed")
    for is_plugged, expected in ((False, ()), (True, (nic.port,))):
        outside.plugged = {nic.port} if is_plugged else set()
        await links.look_for_lost_events()
        assert (await site.first_order("h2")).plugged == expected
    assert (await site.events(id))[-1]["result"] == "success"


async def test_a_restored_step_does_not_disconnect_a_host_that_has_not_been_heard(site, outside):
    id, backup = (await site.launched(volumes=[]))["id"], {}
    await site.add_others()

    async def before(name, link, host):
        if (name, host) == ("disconnect", "h1"):
            backup.update(site.store.records)

    outside.before = before
    for host in ("h2", "h1"):
        assert (await site.moved(id))["host"] == host
    await site.restart(backup)
    await site.worker("look_for_lost_events").step(site.links[0].key)
    assert outside.where() == [(["h1"], "h1")]
    await site.wait(50)
    await site.worker("look_for_lost_events").step(site.links[0].key)
    assert "h1" in outside.where()[0][0]


@pytest.mark.parametrize("step", ["connect", "activate", "disconnect"])
async def test_a_restored_step_waits_for_as_long_as_the_guests_host_is_silent(site, outside, step):
    id, backup = (await site.launched(volumes=[]))["id"], {}
    await site.host("h2")
    await site.host("h3")
    home = "h1" if step == "disconnect" else "h3"

    async def before(name, link, host):
        if name == step and not backup:
            backup.update(site.store.records)

    outside.before = before
    for host in ("h2", home):
        assert (await site.moved(id, to=host))["host"] == host
    site.dead.add(home)
    await site.restore(backup)
    await site.wait(1000)
    await site.worker("look_for_lost_events").step(site.links[0].key)
    assert outside.where() == [([home], home)]
    assert f"reports or is retired: {home}." in (await site.show(id))["note"]


@pytest.mark.parametrize("step", ["connect", "activate"])
async def test_a_restored_step_of_a_move_leaves_a_guest_that_has_moved_on(site, outside, step):
    id, backup = (await site.launched(volumes=[]))["id"], {}
    await site.host("h2")
    await site.host("h3")

    async def before(name, link, host):
        if (name, host) == (step, "h2"):
            backup.update(site.store.records)

    outside.before = before
    for host in ("h2", "h3"):
        assert (await site.moved(id, to=host))["host"] == host
    outside.before, outside.steps = Outside().before, []
    await site.restart(backup)
    for host in ("h1", "h2", "h3"):
        await site.worker("look_for_lost_events").step(site.links[0].key)
        await site.hosts[host].sync(site.http)
    await site.wait(100)
    await site.worker("look_for_lost_events").step(site.links[0].key)
    assert (outside.where(), site.links[0].failure) == ([(["h3"], "h3")], None)
    (await site.http.delete(f"{INSTANCES}/{id}/migrate")).raise_for_status()
    await site.run(id)
    await site.heal()
    await site.work_until(id, lambda view: view["host"] == "h3")
    assert outside.where() == [(["h3"], "h3")]
    assert f"{step} network h2" not in outside.steps


async def test_a_delete_waits_for_a_host_that_is_taking_the_guest_over(site, outside):
    id = (await site.launched(volumes=[]))["id"]
    await site.add_others()
    await site.kill("h1")
    (await site.evacuate(fenced=True)).raise_for_status()
    await site.worker("restart_due").restart_due()
    heir = site.hosts["h2"]
    await heir.exchange(site.http, heir.obey(await site.first_order("h2")))
    assert isinstance((await site.first_order("h2")).task, TakeOverTask)
    (await site.http.post("/v1/hosts/h1/retire", json={"apply": True})).raise_for_status()
    await site.delete(id)
    await site.tracker.caught_up()
    assert outside.kept and not any(each.is_ending for each in site.links)
    await site.deleted(id)


async def test_an_attach_does_not_wait_for_ever_for_a_service_that_is_away(site, outside):
    id = (await site.launched(networks=[], volumes=[]))["id"]
    refuse(outside, "connect", "h1")
    await site.http.post(f"{INSTANCES}/{id}/attach", json={"volume": "outside-a"})
    await site.until(id, lambda view: "outside-a: no" in (view.get("note") or ""))
    await site.wait(1850)
    assert idle(await site.show(id))
    view = await site.work_until(id, idle)
    assert (view["lastAction"]["message"], outside.kept) == ("volume outside-a: no", {})


@pytest.mark.parametrize("is_away", [False, True])
async def test_a_detach_ends_when_the_volume_is_free_or_its_service_fails(site, outside, is_away):
    id, asked, answer = (await site.launched(networks=[]))["id"], asyncio.Event(), asyncio.Event()

    async def before(*_):
        asked.set()
        await answer.wait()
        if is_away:
            raise StepFailed("no answer")

    outside.before = before
    await site.http.post(f"{INSTANCES}/{id}/detach", json={"volume": "outside-data"})
    await site.build()
    await asked.wait()
    assert not idle(await site.show(id))
    answer.set()
    view = await site.until(id, idle)
    assert (view["lastAction"]["result"], view["volumes"], bool(outside.kept)) == (
        *("warning" if is_away else "success", [], is_away),
    )


async def test_all_that_a_request_names_is_looked_up_at_once(site, outside):
    sources, meeting = outside.sources(site.parts.ledger), asyncio.Barrier(3)

    async def find(asker, ref, **_):
        await meeting.wait()
        raise Invalid(ref)

    sources.networks.find = sources.volumes.find = find
    wanted = NewInstance("vm", "small", networks=("a", "b"), volumes=("c",))
    found = await look_up(sources, Asker("web"), wanted)
    assert [(each.field, each.message) for each in found.problems] == [
        *(("networks[0]", "a"), ("networks[1]", "b"), ("volumes[0]", "c"))
    ]
