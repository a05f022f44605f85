"""`hosts evacuate`, with the whole reconciler and simulated hosts."""

import pytest
from msgspec.structs import replace

from moorage_common.errors import ApiError
from moorage_common.wire import builds
from moorage_common.wire.first_boot import TPM
from moorage_reconciler.hosts import sync
from moorage_reconciler.model.instance import ATTEMPTS
from tests.support.agents import domain
from tests.support.evacuating import SILENCE, EvacuatingSite, fence_script
from tests.support.launching import INSTANCES, TENANT

pytestmark = pytest.mark.anyio


@pytest.fixture
async def site():
    async with EvacuatingSite(hosts=3) as site:
        yield site


@pytest.fixture
async def guest(site):
    id = await site.launch(name="web")
    await site.add_others()
    return id


async def journal(site):
    entries = (await site.http.get("/v1/journal")).json()["entries"]
    return [each["action"] for each in reversed(entries)]


async def act(site, id, action, **body):
    (await site.http.post(f"{INSTANCES}/{id}/{action}", json=body)).raise_for_status()


async def assert_exact(site, id, host, state="running"):
    view = await site.show(id)
    assert (view["host"], site.where(id), "action" in view) == (host, {host: state}, False)
    assert site.claims[id].totals() == {"VCPU": 2, "MEMORY_MB": 2048, "DISK_GB": 10}
    assert not site.parked and any(name.startswith(host) for name in view["allocations"])
    assert (await site.used())["vcpus"] == 2 * len(site.claims)


async def test_a_guest_is_restarted_and_its_host_cleans_up_when_it_is_back(site, guest):
    await site.kill("h1")
    commits = site.parts.ledger.commits
    preview = (await site.fates())["web"]
    assert (preview["fate"], preview["runs"]) == ("restartable", True)
    assert site.parts.ledger.commits == commits
    answer = await site.evacuate(fenced=True)
    assert (answer.status_code, answer.json()["guests"][0]["fate"]) == (202, "restarting")
    assert len(site.parked) == 1 and (await site.used())["vcpus"] == 2
    seen = await site.show(guest, TENANT)
    assert seen["action"]["name"] == "evacuate" and "host" not in seen
    await site.settle()
    await assert_exact(site, guest, preview["to"])
    assert (await site.fates())["web"]["fate"] == "moved"
    assert "h1" not in str(await site.events(guest, TENANT))
    metrics = (await site.http.get("/metrics")).text
    assert 'moorage_evacuations_total{result="moved"} 1' in metrics

    await site.revive("h1")
    assert (await site.hosts["h1"].exchange(site.http, rebooted=(guest,))).may_restart == ()
    await site.settle()
    await assert_exact(site, guest, preview["to"])
    assert await journal(site) == ["fence", "evacuate", "unfence"]
    assert (await site.heal(apply=False))["findings"] == []


async def test_silence_is_no_proof_and_a_host_that_reports_is_never_fenced(site, guest, tmp_path):
    assert (await site.evacuate(fenced=True)).json()["code"] == "HOST_REPORTS"
    await site.kill("h1")
    assert (await site.evacuate()).json()["code"] == "NOT_FENCED"
    agent = str(fence_script(tmp_path, off=f"touch {tmp_path}/ran", status="exit 0"))
    site.configure(fence={"H1": {"agent": agent}, "h2": {"agent": agent}, "h9": {"agent": agent}})
    assert (await site.evacuate("h2")).json()["code"] == "HOST_REPORTS"
    assert not (tmp_path / "ran").exists()
    assert (await site.evacuate()).json()["code"] == "FENCE_FAILED"
    await site.settle()
    view = await site.evacuation()
    assert (view["fenced"], site.where(guest)) == (None, {})
    assert view["notes"] == ["evacuation.fence.h9 names no host"]
    fence_script(tmp_path)
    assert (await site.evacuate()).json()["fenced"]["agent"] == "fence_test"
    assert (await site.http.get("/v1/hosts/h1/evacuation", headers=TENANT)).status_code == 403


async def turn_away(site, monkeypatch, name):
    """As one of a crowd, for longer than it takes to count as silent."""
    with monkeypatch.context() as crowded, pytest.raises(ApiError, match="too many hosts"):
        crowded.setattr(sync, "MOST_QUEUED", 0)
        crowded.setattr(sync, "_MOST_UPLOADED", 0)
        crowded.setattr(sync, "_SHORTEST_WAIT_SECONDS", SILENCE)
        await site.hosts[name].sync(site.http)


async def test_a_host_that_was_told_to_wait_is_not_silent_meanwhile(site, guest, monkeypatch):
    site.dead.add("h1")
    await site.restart()
    await turn_away(site, monkeypatch, "h1")
    await site.wait(SILENCE)
    assert "told to report later" in (await site.evacuate(fenced=True)).json()["message"]
    await site.wait(2 * SILENCE)
    (await site.evacuate(fenced=True)).raise_for_status()


async def test_a_fenced_host_that_is_back_and_told_to_wait_is_not_off(site, guest, monkeypatch):
    await site.kill("h1")
    to = (await site.evacuate(fenced=True)).json()["guests"][0]["to"]
    await site.restart()
    await turn_away(site, monkeypatch, "h1")
    for seconds, state in ((100, "shutoff"), (2 * SILENCE, "running")):
        await site.wait(seconds)
        for _ in range(3):
            await site.hosts[to].work(site.http)
        assert site.where(guest) == {to: state}


async def test_a_restart_after_a_reboot_waits_for_a_host_that_was_told_to(site, guest, monkeypatch):
    async def may_restart():
        return (await site.hosts["h1"].exchange(site.http, rebooted=(guest,))).may_restart

    site.dead.add("h2")
    await site.restart()
    await turn_away(site, monkeypatch, "h2")
    await site.wait(100)
    assert await may_restart() == ()
    await site.hosts["h2"].sync(site.http)
    assert await may_restart() == (guest,)


async def test_the_preview_names_what_cannot_be_restarted_and_counts_room_once(site):
    h1 = site.hosts["h1"]
    h1.tree = replace(h1.tree, abilities=(*h1.tree.abilities, TPM))
    h1.start(domain("theirs"))
    await h1.sync(site.http)
    image = {"url": "https://images.example/os", "format": "raw", "sha256": "0" * 64}
    await site.add("image", name="sealed", tpm=True, **image)
    await site.launch(name="tpm", image="sealed")
    for name in ("a", "b"):
        await site.launch(name=name)
    await site.host("local")
    await site.kill("h1")
    assert "shares the storage" in (await site.fates())["a"]["why"]
    await site.host("h2", storage="nfs", pool="nfs", nodes=1, memory_mb=3000)
    for fate in ("restartable", "moved"):
        fates = await site.fates()
        assert sorted(fates[name]["fate"] for name in "ab") == ["blocked", fate]
        assert "TPM" in fates["tpm"]["why"] and "did not build" in fates["theirs"]["why"]
        await site.evacuate(fenced=True)
        await site.settle()
    await site.host("h3", storage="nfs", pool="nfs")
    await site.settle()
    assert sorted([(await site.fates())[name]["to"] for name in "ab"]) == ["h2", "h3"]


async def test_guests_that_were_off_stay_off_even_after_a_restart_of_the_reconciler(site):
    ids = stopped, halted, running = [await site.launch(name=e) for e in ("a", "b", "c")]
    await act(site, stopped, "stop")
    await site.build()
    site.hosts["h1"].start(replace(site.hosts["h1"].domains[halted], state="shutoff"))
    await site.build()
    await site.add_others()
    site.dead.add("h1")
    await site.restart()
    assert "has just started" in (await site.evacuate(fenced=True)).json()["message"]
    await site.kill()
    (await site.evacuate(fenced=True)).raise_for_status()
    await site.settle()
    assert [[*site.where(each).values()] for each in ids] == [["shutoff"], ["shutoff"], ["running"]]
    await act(site, stopped, "start")
    await site.delete(running)
    await site.settle()
    assert [*site.where(stopped).values()] == ["running"] and await site.show(running) is None
    await site.revive("h1")
    await site.settle()
    assert not site.hosts["h1"].domains and len(site.parts.ledger.fleet.all(ATTEMPTS)) == 2


@pytest.mark.parametrize("heard_by", ["report", "poll"])
async def test_the_proof_is_void_once_the_host_is_heard(site, guest, heard_by):
    await site.kill("h1")
    await site.evacuate(fenced=True)
    await (site.hosts["h1"].sync if heard_by == "report" else site.hosts["h1"].orders)(site.http)
    await site.restart()
    await site.kill()
    await site.settle()
    assert (await site.evacuation())["fenced"] is None and site.where(guest) == {}
    assert (await site.show(guest))["lastAction"]["message"] == "its own host is back"
    site.dead.clear()
    await assert_exact(site, guest, "h1")


async def test_the_proof_outlasts_a_restart_after_which_the_host_may_first_be_heard(site, guest):
    await site.kill("h1")
    to = (await site.evacuate(fenced=True)).json()["guests"][0]["to"]
    await site.restart()
    for _ in range(3):
        await site.hosts[to].work(site.http)
    assert site.where(guest) == {to: "shutoff"}
    await site.wait(100)
    await site.settle()
    await assert_exact(site, guest, to)


async def test_a_host_that_is_back_too_late_gets_no_leave_and_no_order_yet(site, guest):
    await act(site, guest, "reboot")
    await site.kill("h1")
    to = (await site.evacuate(fenced=True)).json()["guests"][0]["to"]
    await site.hosts[to].work(site.http)
    forced = await site.http.post(f"{INSTANCES}/{guest}/stop", json={"force": True})
    assert forced.status_code == 409 and "is being evacuated" in forced.text
    await site.revive("h1")
    answer = await site.hosts["h1"].exchange(site.http, rebooted=(guest,))
    assert (answer.orders, answer.may_restart) == ((), ())
    await site.settle()
    await assert_exact(site, guest, to)


@pytest.mark.parametrize("task", [builds.StandByTask, builds.TakeOverTask])
async def test_the_next_host_is_tried_and_asking_again_tries_anew(site, guest, task):
    site.hosts["h2"].fails = site.hosts["h3"].fails = {task}
    await site.kill("h1")
    await site.evacuate(fenced=True)
    await site.settle()
    fate = (await site.fates())["web"]
    assert fate["fate"] == "failed" and "h2 broke" in fate["why"] and "h3 broke" in fate["why"]
    assert not site.parked and (await site.show(guest))["host"] == "h1"
    site.hosts["h3"].fails = set()
    (await site.evacuate()).raise_for_status()
    await site.settle()
    await assert_exact(site, guest, "h3")


async def test_a_destination_that_dies_while_it_takes_over_has_to_be_fenced_too(site, guest):
    await site.kill("h1")
    to = (await site.evacuate(fenced=True)).json()["guests"][0]["to"]
    await site.hosts[to].work(site.http)
    await site.kill(to)
    await site.settle()
    assert site.where(guest) == {} and "not reporting" in (await site.show(guest))["note"]
    await site.evacuate(to, fenced=True)
    await site.show(guest)
    await site.settle()
    await assert_exact(site, guest, ({"h2", "h3"} - {to}).pop())


@pytest.mark.parametrize(
    ("action", "state", "result"),
    [("resize", "running", "error"), ("stop", "shutoff", "success")],
)
async def test_an_action_that_was_under_way_ends(site, guest, action, state, result):
    await site.flavor("large", vcpus=4, ram=4096)
    await act(site, guest, action, **({"flavor": "large"} if action == "resize" else {}))
    await site.kill("h1")
    to = (await site.evacuate(fenced=True)).json()["guests"][0]["to"]
    await site.settle()
    await assert_exact(site, guest, to, state)
    assert site.hosts[to].domains[guest].vcpus == 2
    ends = {each["event"]: each["result"] for each in await site.events(guest)}
    assert ends[f"instance.{action}.end"] == result


@pytest.mark.parametrize("first", [True, False])
async def test_a_guest_that_is_being_deleted_is_not_restarted(site, guest, first):
    await site.kill("h1")
    if not first:
        await site.evacuate(fenced=True)
    await site.delete(guest)
    await site.evacuate(fenced=True)
    await site.settle()
    assert (await site.fates())["web"]["fate"] == "skipped" and site.where(guest) == {}
    await site.revive("h1")
    await site.settle()
    assert await site.show(guest) is None and not site.claims


async def test_a_guest_whose_source_died_while_sending_is_restarted(site, guest):
    site.hosts["h1"].stalled = True
    await site.begin(guest, to="h2")
    await site.run(guest, until=lambda view: view["move"].get("percent"))
    await site.kill("h1")
    await site.evacuate(fenced=True)
    await site.run(
        guest, "h2", "h3", until=lambda view: view.get("move", {}).get("stage") == "cleaning"
    )
    await site.settle()
    await site.wait(50)
    await site.settle()
    await assert_exact(site, guest, (await site.fates())["web"]["to"])


async def test_a_restored_database_lets_the_old_host_start_nothing(site, guest):
    backup = dict(site.store.records)
    await site.kill("h1")
    await site.evacuate(fenced=True)
    await site.settle()
    await site.restart(backup)
    await site.kill()
    assert "another host has its domain" in (await site.fates())["web"]["why"]
    await site.revive("h1")
    assert (await site.hosts["h1"].exchange(site.http, rebooted=(guest,))).may_restart == ()


class TestAutomatic:
    @pytest.fixture
    def runs(self, site, guest, tmp_path):
        (runs := tmp_path / "runs").touch()
        agent = {"agent": str(fence_script(tmp_path, off=f"echo off >> {runs}"))}
        site.configure(automatic=True, fence=dict.fromkeys(site.hosts, agent))
        return lambda: len(runs.read_text().split())

    async def test_a_lone_silent_host_is_fenced_once_after_the_wait(self, site, guest, runs):
        await site.kill("h1", seconds=300)
        assert runs() == 0
        await site.wait(700)
        await site.settle()
        assert (runs(), [*site.where(guest).values()]) == (1, ["running"])
        assert (await site.evacuation())["fenced"]["who"] == "reconciler"

    async def test_it_is_off_by_default(self, site, runs):
        site.configure(fence={"h1": {"agent": site.config.evacuation.fence["h1"].agent}})
        await site.kill("h1", seconds=1000)
        assert runs() == 0

    async def test_it_stops_for_many_and_waits_anew_when_they_return(self, site, runs):
        await site.kill("h1", "h2", seconds=1000)
        assert runs() == 0 and "2 hosts are silent" in (await site.evacuation())["notes"][0]
        assert "moorage_evacuation_paused 1" in (await site.http.get("/metrics")).text
        await site.revive("h2")
        await site.wait(100)
        assert runs() == 0
        await site.wait(50)
        assert runs() == 1

    async def test_it_waits_anew_when_the_reconciler_starts(self, site, runs):
        await site.kill("h1", seconds=300)
        await site.restart()
        await site.wait(300)
        assert runs() == 0
        await site.wait(50)
        assert runs() == 1

    async def test_a_second_death_within_the_hour_is_left_to_an_operator(self, site, guest, runs):
        await site.kill("h1", seconds=400)
        await site.settle()
        await site.kill(*site.where(guest), seconds=1000)
        assert runs() == 1

    async def test_a_host_is_spared_if_that_would_restart_nothing(self, site, runs):
        await site.kill("h2", seconds=400)
        assert runs() == 0 and "none of its guests" in (await site.evacuation("h2"))["notes"][0]

    async def test_a_disabled_host_is_spared(self, site, runs):
        await site.http.patch("/v1/hosts/h1", json={"disabled": True})
        await site.kill("h1", seconds=1000)
        assert runs() == 0
