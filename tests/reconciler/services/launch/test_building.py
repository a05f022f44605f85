import asyncio

import pytest
from msgspec.structs import replace

from moorage_common.wire.builds import Failure, Progress
from moorage_reconciler.model.instance import BUILDS
from tests.support.launching import INSTANCES, TENANT, Site

pytestmark = pytest.mark.anyio

BROKEN = Failure("block_device_mapping", "the disk could not be made", "/srv/h1 is full", True)
BAD_IMAGE = Failure("block_device_mapping", "the image has a backing file", "base.qcow2", False)
SILENCE = 1000


@pytest.fixture
async def site():
    async with Site() as running:
        for name in ("h1", "h2"):
            await running.host(name)
        yield running


def copies(site, id):
    return [name for name, host in site.hosts.items() if id in host.domains]


async def assert_nothing_left(site):
    assert not site.claims and not site.parts.ledger.fleet.all(BUILDS)
    assert (await site.used())["instances"] == 0


async def advance(site, name, stages):
    for _ in range(stages):
        await site.hosts[name].work(site.http)


async def test_a_guest_goes_through_every_step_and_is_deleted(site):
    id = (await site.create())["id"]
    tasks = []
    for _ in range(3):
        tasks.append((await site.show(id))["taskState"])
        await advance(site, "h1", 1)
    assert tasks == ["scheduling", "networking", "spawning"]
    view = await site.show(id)
    assert (view["status"], view["powerState"], view["host"]) == ("ACTIVE", "running", "h1")
    assert [(e["event"], e["result"], e.get("host")) for e in await site.events(id)][1:] == [
        (step, "success", "h1")
        for step in (
            "scheduling",
            "networking",
            "block_device_mapping",
            "spawning",
            "instance.create.end",
        )
    ]
    assert (await site.delete(id))["taskState"] == "deleting" and id in site.claims
    await site.build()
    assert await site.show(id) is None and site.hosts["h1"].destroyed == [id]
    assert (await site.events(id))[-1]["event"] == "instance.delete.end"
    await assert_nothing_left(site)


async def test_a_build_that_fails_on_one_host_succeeds_on_the_next(site):
    site.hosts["h1"].failure = BROKEN
    id = (await site.create())["id"]
    await advance(site, "h1", 2)
    assert set((await site.show(id))["allocations"]) == {"h2", "h2-numa0"}
    await site.build()
    assert (await site.show(id))["status"] == "ACTIVE" and copies(site, id) == ["h2"]
    (failed,) = (each for each in await site.events(id) if each["result"] == "error")
    assert (failed["host"], failed["detail"]) == ("h1", BROKEN.detail)
    assert "h1" not in str(await site.events(id, TENANT))
    assert (await site.create())["host"] == "h2", "a host that has just failed comes last"
    site.clock.advance(SILENCE)
    await site.build("h2")
    await site.hosts["h1"].sync(site.http)
    assert (await site.create())["host"] == "h1"


async def test_an_alternate_is_checked_again(site):
    await site.host("h3")
    site.hosts["h1"].failure = BROKEN
    id = (await site.create())["id"]
    other = site.hosts["h2"]
    other.tree = replace(other.tree, launches=False)
    await other.sync(site.http)
    await site.build()
    assert copies(site, id) == ["h3"]


@pytest.mark.parametrize(
    ("failure", "hosts", "tries"), [(BAD_IMAGE, 5, 1), (BROKEN, 5, 3), (BROKEN, 2, 2)]
)
async def test_retries_end(site, failure, hosts, tries):
    for n in range(hosts):
        (site.hosts.get(f"h{n + 1}") or await site.host(f"h{n + 1}")).failure = failure
    id = (await site.create())["id"]
    await site.build()
    await site.until(id, lambda view: view["status"] == "ERROR")
    fault = (await site.show(id, TENANT))["fault"]
    assert fault["code"] == "BUILD_FAILED" and failure.reason in fault["message"]
    assert "detail" not in fault
    assert sum(bool(host.stages) for host in site.hosts.values()) == tries
    await assert_nothing_left(site)


@pytest.mark.parametrize("stages", range(4))
async def test_a_restart_at_any_step_ends_with_one_guest(site, stages):
    id = (await site.create())["id"]
    await advance(site, "h1", stages)
    await site.restart()
    await site.build()
    assert (await site.show(id))["status"] == "ACTIVE" and copies(site, id) == ["h1"]
    assert list(site.claims) == [id]


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("stages", range(3))
async def test_a_commit_of_unknown_outcome_loses_nothing(site, stages, side):
    id = (await site.create())["id"]
    await advance(site, "h1", stages)
    site.store.fail = side
    with pytest.raises(Exception, match="503"):
        await advance(site, "h1", 1)
    while (await site.http.get(INSTANCES)).status_code == 503:
        await asyncio.sleep(0.01)
    await site.build()
    assert (await site.show(id))["status"] == "ACTIVE" and copies(site, id) == ["h1"]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("stages", range(4))
async def test_a_delete_at_any_step_leaves_nothing(site, stages, restart):
    id = (await site.create())["id"]
    await advance(site, "h1", stages)
    await site.delete(id)
    if restart:
        await site.restart()
    assert id in site.claims, "the claim stays until the host has cleaned up"
    await site.build()
    assert await site.show(id) is None and not copies(site, id)
    await assert_nothing_left(site)


async def test_a_host_that_falls_silent_before_it_may_start_is_replaced(site):
    id = (await site.create())["id"]
    await advance(site, "h1", 1)
    site.clock.advance(SILENCE)
    await site.build("h2")
    await site.until(id, lambda view: view["host"] == "h2")
    await site.build("h2")
    assert [order.want for order in await site.hosts["h1"].orders(site.http)] == ["abandon"]
    await site.build()
    assert (await site.show(id))["status"] == "ACTIVE" and copies(site, id) == ["h2"]


@pytest.mark.parametrize("started", [True, False])
async def test_a_host_that_falls_silent_once_it_may_start_keeps_the_claim(site, started):
    id = (await site.create())["id"]
    await advance(site, "h1", 2)
    h1 = site.hosts["h1"]
    if started:
        h1.obey(*await h1.orders(site.http))
    site.clock.advance(SILENCE)
    await site.build("h2")
    view = await site.show(id)
    assert (view["status"], view["fault"]["code"], view["host"]) == ("ERROR", "HOST_LOST", "h1")
    assert id in site.claims and not site.hosts["h2"].stages
    await site.build()
    assert (await site.show(id))["status"] == ("ACTIVE" if started else "ERROR")
    assert (id in site.claims) is started and (await site.used())["instances"] == started


async def test_deleting_waits_for_a_silent_host_only_if_the_guest_may_run(site):
    running = (await site.create())["id"]
    await site.build()
    unstarted = (await site.create())["id"]
    for id in (running, unstarted):
        await site.delete(id)
    site.clock.advance(SILENCE)
    assert await site.show(unstarted) is None and list(site.claims) == [running]
    await site.build()
    await assert_nothing_left(site)


async def test_a_build_that_never_ends_is_given_up():
    async with Site(build_timeout="1m") as site:
        await site.host("h1")
        id = (await site.create())["id"]
        site.clock.advance(61)
        view = await site.until(id, lambda view: view["status"] == "ERROR")
        assert "did not finish within 60s" in view["fault"]["message"]
        await site.build()
        await assert_nothing_left(site)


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


async def test_progress_counts_only_from_the_host_that_has_the_order(site):
    id = (await site.create())["id"]
    (order,) = await site.hosts["h1"].orders(site.http)
    answer = await site.hosts["h2"].exchange(site.http, Progress(id, order.attempt, "active"))
    assert not answer.orders and (await site.show(id))["status"] == "BUILD"
    answer = await site.hosts["h2"].exchange(site.http, Progress(id, order.attempt, "ready"))
    assert [(each.want, each.may_start) for each in answer.orders] == [("abandon", False)]
    await site.build()
    assert copies(site, id) == ["h1"]


async def test_a_long_poll_ends_with_an_order_a_plug_or_a_stop(site):
    await site.add("network", name="lan", kind="bridge", source="br0", waitForPlug=True)
    h1 = site.hosts["h1"]

    async def poll():
        known = (await h1.exchange(site.http)).version
        waiting = asyncio.create_task(h1.exchange(site.http, known=known, wait=100))
        await asyncio.sleep(0.05)
        assert not waiting.done()
        return asyncio.wait_for(waiting, 50)

    waiting = await poll()
    id = (await site.create(networks=["lan"]))["id"]
    (order,) = (await waiting).orders
    assert order.guest.networks[0].plug_timeout == 300 and not order.plugged
    waiting = await poll()
    path, event = f"{INSTANCES}/{id}/events", {"event": "network-vif-plugged"}
    assert (await site.http.post(path, json=event, headers=TENANT)).status_code == 403
    assert (await site.http.post(path, json=event | {"network": "wan"})).status_code == 400
    assert (await site.http.post(path, json=event)).status_code == 204
    assert (await waiting).orders[0].plugged == ("lan",)
    waiting = await poll()
    site.parts.stopping.set()
    await waiting


async def test_200_parallel_requests_for_100_slots():
    async with Site() as site:
        for n in range(20):
            await site.host(f"h{n}", cpus=5)  # The fifth guest of each has to be split.
        answers = await asyncio.gather(*(site.ask(name=f"vm{n}") for n in range(200)))
        assert {(each.status_code, each.json()["status"]) for each in answers} == {(202, "BUILD")}
        for each in answers:
            await site.until(each.json()["id"], lambda view: "host" in view or view["fault"])
        await site.build()
        views = (await site.http.get(INSTANCES)).json()["instances"]
        assert sum(each["status"] == "ACTIVE" for each in views) == len(site.claims) == 100
        assert [each["fault"]["message"] for each in views if each["fault"]] == [
            "No valid host was found: no suitable host has 2 VCPU free."
        ] * 100
        assert [len(host.domains) for host in site.hosts.values()] == [5] * 20
        assert not (await site.heal(apply=False))["findings"]


@pytest.mark.parametrize(("stages", "ends"), [(1, "ACTIVE"), (2, "ERROR"), (3, "ERROR")])
async def test_retiring_a_host_ends_its_builds(site, stages, ends):
    id = (await site.create())["id"]
    await advance(site, "h1", stages)
    site.clock.advance(100)
    del site.hosts["h1"]
    (await site.http.post("/v1/hosts/h1/retire", json={"apply": True})).raise_for_status()
    await site.until(id, lambda view: view["status"] == "ERROR" or view.get("host") == "h2")
    await site.build()
    assert (await site.show(id))["status"] == ends
    await site.delete(id)
    await site.build()
    await site.until(id, lambda view: view is None and not site.parts.ledger.fleet.all(BUILDS))
    await assert_nothing_left(site)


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
    view = await site.until(id, lambda view: "host" in view or view["fault"])
    await site.build("h2")
    assert copies(site, id) == ["h1"]
    assert "not started again" in view["fault"]["message"] and "h1" in view["fault"]["detail"]
    assert "h1" not in str(await site.show(id, TENANT))
    await site.heal()
    assert (await site.until(id, lambda view: view["status"] == "ACTIVE"))["host"] == "h1"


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
    await site.build("h1", "h3")
    await site.until(id, lambda view: view["status"] != "BUILD")
    await site.build("h1", "h3")
    assert copies(site, id) == ["h2"]
    await assert_nothing_left(site)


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


async def test_networking_that_fails_in_the_background_is_never_called_a_success(site):
    id = (await site.create())["id"]
    host = site.hosts["h1"]
    (order,) = await host.orders(site.http)
    failure = Failure("networking", "network lan is not available", "no bridge", False)
    await host.exchange(site.http, Progress(id, order.attempt, "building", "block_device_mapping"))
    await host.exchange(site.http, Progress(id, order.attempt, "cleaned", failure=failure))
    events = await site.events(id)
    assert [each["result"] for each in events if each["event"] == "networking"] == ["error"]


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
