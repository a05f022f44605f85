"""No guest runs twice after a database is restored or a host reboots."""

import pytest
from msgspec.structs import replace

from moorage_common.errors import ApiError
from moorage_common.wire.builds import Failure
from moorage_reconciler.model.instance import INSTANCES
from tests.support.building import SILENCE, advance, assert_nothing_left, copies
from tests.support.evacuating import EvacuatingSite
from tests.support.launching import TENANT, Site
from tests.support.ledgers import uuid_of
from tests.support.moving_site import MovingSite

pytestmark = pytest.mark.anyio

BROKEN = Failure("block_device_mapping", "the disk could not be made", "/srv/h1 is full", True)


@pytest.fixture
async def site():
    async with Site() as running:
        for name in ("h1", "h2"):
            await running.host(name)
        yield running


@pytest.mark.parametrize("backup_after", ["nothing", "scheduling", "networking"])
async def test_a_restored_database_kills_no_guest_and_starts_no_second(site, backup_after):
    backups = {"nothing": dict(site.store.records)}
    id = (await site.create())["id"]
    backups["scheduling"] = dict(site.store.records)
    await advance(site, "h1", 1)
    backups["networking"] = dict(site.store.records)
    site.hosts["h1"].failure = BROKEN
    await site.build()
    site.hosts["h1"].failure = None
    await site.restart(backups[backup_after])
    await advance(site, "h1", 5)
    await site.hosts["h2"].sync(site.http)
    await site.show(id)
    await site.build()
    assert copies(site, id) == ["h2"] and not site.hosts["h2"].destroyed
    if backup_after != "nothing":
        view = await site.show(id)
        assert view["status"] == "ACTIVE" and set(view["allocations"]) == {"h2", "h2-numa0"}


async def restored_to_before_scheduling(site):
    """A guest runs on h1, and the database says that it has yet to be given a host."""
    await site.restart()
    id = (await site.ask()).json()["id"]
    backup = dict(site.store.records)
    await site.hosts["h1"].sync(site.http)
    await site.until(id, lambda view: "host" in view)
    await site.build("h1")
    await site.restart(backup)
    return id


async def test_a_guest_that_a_restored_database_finds_running_can_be_deleted(site):
    id = await restored_to_before_scheduling(site)
    await site.hosts["h1"].sync(site.http)
    await site.until(id, lambda view: view["status"] == "ACTIVE")
    await site.delete(id)
    await site.build()
    assert not copies(site, id) and await site.show(id) is None
    await assert_nothing_left(site)


async def test_a_guest_that_already_runs_is_not_scheduled_again(site):
    id = await restored_to_before_scheduling(site)
    await site.hosts["h1"].sync(site.http)
    await site.create()  # It wakes the scheduler before the tracker's next look.
    assert (await site.show(id))["status"] == "ACTIVE"
    assert id not in [order.instance for order in await site.hosts["h1"].orders(site.http)]


async def test_a_paused_copy_keeps_a_second_from_starting(site):
    id = await restored_to_before_scheduling(site)
    first = site.hosts["h1"]
    first.domains[id] = replace(first.domains[id], state="paused")
    (await site.http.patch("/v1/hosts/h1", json={"disabled": True})).raise_for_status()
    await site.hosts["h2"].sync(site.http)
    await first.sync(site.http)
    await site.until(id, lambda view: view.get("host") == "h2")
    await advance(site, "h2", 5)
    assert copies(site, id) == ["h1"]


@pytest.mark.parametrize("restarts", [1, 2])
async def test_a_restored_request_is_not_built_while_its_guest_may_run_unheard(site, restarts):
    id = await restored_to_before_scheduling(site)
    for _ in range(restarts - 1):
        await site.hosts["h2"].sync(site.http)
        await site.create()  # The scheduler has had its turn.
        await site.restart()
    site.clock.advance(SILENCE)
    await site.hosts["h2"].sync(site.http)
    view = await site.show(id)
    await site.build("h2")
    assert copies(site, id) == ["h1"]
    assert view["status"] == "BUILD" and view["note"].endswith("or is retired: h1.")
    assert "h1" not in str(await site.show(id, TENANT))
    await site.build()
    assert (await site.show(id))["host"] == "h1" and id in site.claims


async def test_a_restored_build_stays_with_its_unheard_host(site):
    id = (await site.create())["id"]
    backup = dict(site.store.records)
    await site.build()
    await site.restart(backup)
    site.clock.advance(SILENCE)
    await site.hosts["h2"].sync(site.http)
    await site.show(id)
    await site.build("h2")
    assert copies(site, id) == ["h1"]
    assert (await site.show(id))["fault"]["code"] == "HOST_LOST" and id in site.claims
    await site.build()
    assert (await site.show(id))["status"] == "ACTIVE"


@pytest.mark.parametrize("first_host", ["failed", "fell silent"])
async def test_a_restored_build_is_not_started_while_its_alternate_is_unheard(site, first_host):
    await site.host("h3")
    id = (await site.create())["id"]
    await advance(site, "h1", 1)
    backup = dict(site.store.records)
    if first_host == "failed":
        site.hosts["h1"].failure = BROKEN
        await advance(site, "h1", 1)
    else:
        site.clock.advance(SILENCE)
        await site.build("h2")
    await site.until(id, lambda view: view.get("host") == "h2")
    await site.build("h2")
    await site.restart(backup)
    await advance(site, "h3", 1)
    await advance(site, "h1", 2)
    site.clock.advance(100)
    await advance(site, "h1", 3)
    assert "h2" in (await site.show(id))["note"] and copies(site, id) == ["h2"]
    await site.build()
    assert (await site.show(id))["host"] == "h2" and copies(site, id) == ["h2"]


async def test_a_restored_build_is_not_started_while_any_host_it_could_use_is_unheard():
    async with Site(max_attempts=2) as site:
        for name in ("h1", "h2", "h3"):
            await site.host(name)
        id = (await site.create())["id"]
        await advance(site, "h1", 1)
        backup = dict(site.store.records)
        site.clock.advance(SILENCE)
        await site.build("h3")
        await site.until(id, lambda view: view.get("host") == "h3")  # Not h2, its alternate.
        await site.build("h3")
        await site.restart(backup)
        for _ in range(2):
            await advance(site, "h2", 1)
            await advance(site, "h1", 3)
            site.clock.advance(100)
            await site.show(id)
        assert copies(site, id) == ["h3"]


async def test_a_launch_never_goes_to_a_host_that_its_backups_do_not_name(site):
    for host in site.hosts.values():
        host.failure = BROKEN
    id = (await site.create())["id"]
    late = await site.host("h3")
    await site.build()
    await site.until(id, lambda view: view["status"] == "ERROR")
    assert not late.stages and (await site.create())["host"] == "h3"


@pytest.mark.parametrize("died", ["before the restart", "during the restart"])
async def test_a_dead_host_that_is_enabled_fails_no_launch_at_a_restart(site, died):
    await site.host("h3")
    id = (await site.create())["id"]
    await advance(site, "h1", 1)
    del site.hosts["h3"]
    for _ in range(3 if died == "before the restart" else 0):
        site.clock.advance(100)
        for host in site.hosts.values():
            await host.sync(site.http)
        await site.show(id)
    await site.restart()
    site.hosts["h1"].failure = BROKEN
    await site.build()
    if died == "during the restart":
        site.clock.advance(100)
        assert (await site.show(id))["status"] == "BUILD"
        (await site.http.post("/v1/hosts/h3/retire", json={"apply": True})).raise_for_status()
    await site.until(id, lambda view: view.get("host") == "h2")
    await site.build()
    assert (await site.show(id))["status"] == "ACTIVE"


async def test_a_leave_to_start_is_not_repeated_to_a_host_that_may_have_forgotten_it(site):
    id = (await site.create())["id"]
    await advance(site, "h1", 2)
    backup, h1 = dict(site.store.records), site.hosts["h1"]
    h1.failure = BROKEN
    await site.build()
    h1.failure, h1.stages = None, {}
    site.clock.advance(40 * 86400)
    await site.restart(backup)
    await site.build()
    assert copies(site, id) == ["h2"]


@pytest.mark.parametrize("disabled", [False, True])
async def test_a_host_that_was_already_dead_ends_no_build_at_a_restart(site, disabled):
    site.clock.advance(SILENCE)
    await site.hosts["h1"].sync(site.http)
    (await site.http.patch("/v1/hosts/h2", json={"disabled": disabled})).raise_for_status()
    id = (await site.create())["id"]
    await site.restart()
    await advance(site, "h1", 1)
    site.clock.advance(0 if disabled else 100)
    await site.build("h1")
    assert (await site.show(id))["status"] == "ACTIVE"


async def test_a_guest_adopted_after_the_database_was_lost_is_destroyed_by_a_delete(site):
    empty = dict(site.store.records)
    id = (await site.create())["id"]
    await site.build()
    host = site.hosts["h1"]
    host.domains[id] = replace(host.domains[id], project="web")
    await site.restart(empty)
    await site.heal()
    assert (await site.delete(id))["launcher"] == "adopted"
    await site.build()
    assert not copies(site, id) and await site.show(id) is None
    await assert_nothing_left(site)


async def test_after_a_reboot_only_guests_that_still_belong_there_may_start(site):
    (await site.http.patch("/v1/hosts/h2", json={"disabled": True})).raise_for_status()
    kept, deleted, recovered, released = ids = [(await site.create())["id"] for _ in range(4)]
    await site.build()
    h1, h2 = site.hosts.values()
    h2.start(h1.domains[recovered])
    await h2.sync(site.http)
    await site.delete(deleted)
    (await site.http.delete(f"/allocations/{released}")).raise_for_status()

    async def leave(host):
        return (await host.exchange(site.http, rebooted=(*ids, host.host_id))).may_restart

    assert (await leave(h1), await leave(h2)) == ((kept,), ())
    await site.restart()
    await h1.sync(site.http)
    assert await leave(h1) == (), "h2 has yet to say what it runs"
    await h2.sync(site.http)
    assert await leave(h1) == (kept,)


async def test_no_guest_starts_after_a_reboot_until_the_other_hosts_can_list_theirs(site):
    id = (await site.create())["id"]
    await site.build()
    h1, h2 = site.hosts.values()
    await site.restart()
    h2.incomplete = {"domains": ("libvirtd is starting",)}
    for host in (h1, h2):
        await host.sync(site.http)
    assert (await h1.exchange(site.http, rebooted=(id,))).may_restart == ()
    site.clock.advance(100)
    assert (await h1.exchange(site.http, rebooted=(id,))).may_restart == (id,)


async def test_a_guest_recovered_on_a_host_that_is_now_unheard_does_not_start_twice(site):
    id = (await site.create())["id"]
    await site.build()
    h1, h2 = site.hosts.values()
    site.clock.advance(SILENCE)
    h2.start(h1.domains[id])
    await h2.sync(site.http)
    await h2.sync(site.http)
    (await site.http.post("/v1/heal", json={"apply": True})).raise_for_status()
    await site.restart()
    site.clock.advance(100)
    h1.domains[id] = replace(h1.domains[id], state="shutoff")
    await h1.sync(site.http)
    await site.until(id, lambda view: view["host"] == "h1")
    assert (await h1.exchange(site.http, rebooted=(id,))).may_restart == ()


async def assert_waits_for(site, id, name):
    """The guest runs on that host, which is the only one that does not report."""
    others = sorted(site.hosts.keys() - {name})
    for _ in range(3):
        for other in others:
            await advance(site, other, 4)
        site.clock.advance(100)
        view = await site.show(id)
    assert copies(site, id) == [name]
    assert view["status"] == "BUILD" and view["note"].endswith(f"or is retired: {name}.")
    await site.build()
    view = await site.show(id)
    assert (view["status"], view["host"], copies(site, id)) == ("ACTIVE", name, [name])
    assert not site.parts.ledger.fleet.get(INSTANCES, id).restored


async def test_a_later_backup_does_not_build_again_what_an_earlier_one_has_started(site):
    await site.restart()
    id = (await site.ask()).json()["id"]
    monday = dict(site.store.records)
    await site.http.patch("/v1/hosts/h1", json={"disabled": True})
    await site.tracker.catch_up()
    tuesday = dict(site.store.records)
    await site.restore(monday)
    await site.build()
    await site.until(id, lambda view: view.get("host") == "h1")
    await site.build()
    await site.restore(tuesday)
    await assert_waits_for(site, id, "h1")


async def test_a_restored_launch_waits_for_a_host_that_the_backup_has_out_of_service():
    async with MovingSite() as site:
        for name in ("h1", "h2"):
            await site.host(name)
        await site.http.patch("/v1/hosts/h2", json={"disabled": True})
        await site.tracker.catch_up()
        id = (await site.create())["id"]
        backup = dict(site.store.records)
        await site.build()
        await site.http.patch("/v1/hosts/h2", json={"disabled": False})
        (await site.migrate(id, to="h2")).raise_for_status()
        await site.run(id)
        await site.restore(backup)
        await site.restart()
        site.hosts["h1"].stages.clear()  # The guest has left, so it would build it anew.
        await assert_waits_for(site, id, "h2")


async def test_a_restored_launch_goes_on_once_every_host_has_reported(site):
    id = (await site.create())["id"]
    await site.restore(site.store.records)
    await site.build()
    assert (await site.show(id))["status"] == "ACTIVE"


async def test_a_restored_proof_that_a_host_is_off_starts_no_second_copy():
    async with EvacuatingSite() as site:
        id = await site.launch()
        await site.add_others()
        await site.kill("h1")
        (await site.evacuate(fenced=True)).raise_for_status()
        backup = dict(site.store.records)
        await site.hosts["h1"].sync(site.http)  # It was only cut off.
        await site.restore(backup)
        await site.wait(SILENCE)
        await site.settle()
        assert "running" not in site.where(id).values()
        assert "from a backup" in (await site.fates())["vm"]["why"]
        (await site.evacuate(fenced=True)).raise_for_status()
        await site.settle()
        assert site.where(id) == {"h2": "running"}


async def test_a_restored_launch_does_not_wait_for_a_host_that_has_libvirt_turned_off(site):
    plain = await site.host("plain", launches=False)
    plain.incomplete = {"domains": ("guests are unknown on this host: libvirt is turned off in f",)}
    id = (await site.create())["id"]
    await site.restore(site.store.records)
    await site.build()
    assert (await site.show(id))["status"] == "ACTIVE"


@pytest.mark.parametrize("way", ["restore", "restart"])
async def test_a_restored_launch_waits_for_the_successor_of_a_replaced_host(site, way):
    id = await restored_to_before_scheduling(site)
    await getattr(site, way)(site.store.records)
    site.hosts["h1"].host_id = uuid_of("its agent lost its state")
    with pytest.raises(ApiError):
        await site.hosts["h1"].sync(site.http)
    (await site.http.post("/v1/hosts/h1/replace")).raise_for_status()
    await assert_waits_for(site, id, "h1")
