"""When a claim without a domain is released, and when it must not be."""

import pytest

from moorage_reconciler.heal import findings
from moorage_reconciler.heal.config import AppliedKinds
from moorage_reconciler.ledger.plans import save_provider
from tests.support.agents import domain, host_tree
from tests.support.healing import open_lab, outline, small
from tests.support.ledgers import ManualClock, MemoryStore, provider, uuid_of

pytestmark = pytest.mark.anyio


@pytest.fixture
async def lab():
    async with open_lab() as lab:
        yield lab


async def test_an_orphan_goes_after_two_scans_of_its_own_host_whatever_the_others_do(lab):
    lab.clock.advance(3600)
    await lab.claim("vm", small("h1"))
    await lab.scan(lab.h1)
    assert ("orphaned", "keep") in outline(await lab.heal())
    await lab.scan(lab.h1)
    report = await lab.heal()
    assert outline(report) == [("orphaned", "release"), ("silent_host", "none")]
    assert (lab.held("vm"), report["standing"]) == (None, "incomplete")


async def test_a_preview_changes_nothing_and_is_what_apply_does(lab):
    await lab.claim("gone", {"h1-numa0": {"VCPU": 8}})
    lab.h1.start(*(domain(f"vm{n}", 4) for n in range(4)))
    await lab.scan(times=2)
    commits = lab.parts.ledger.commits
    preview = await lab.heal(apply=False)
    assert (lab.parts.ledger.commits, preview["standing"]) == (commits, "drift")
    applied = await lab.heal()
    assert applied["standing"] == "ok"
    assert [each["changes"] for each in applied["findings"]] == [
        each["changes"] for each in preview["findings"]
    ]
    assert (await lab.heal())["findings"] == []


async def test_a_claim_comes_before_its_workload(lab):
    await lab.claim("vm", small("h1"))
    await lab.wait(9)
    report = await lab.heal(grace=None)
    assert (outline(report), report["standing"]) == ([("orphaned", "keep")], "drift")
    await lab.wait(2)
    assert outline(await lab.heal(grace=None)) == [("orphaned", "release")]


async def test_grace_counts_from_the_disappearance(lab):
    await lab.claim("vm", small("h1"))
    lab.h1.start(domain("vm"))
    await lab.wait(20)
    lab.h1.domains.clear()
    await lab.wait(9)
    assert outline(await lab.heal(grace=None)) == [("orphaned", "keep")]
    await lab.wait(3)
    assert outline(await lab.heal(grace=None)) == [("orphaned", "release")]


async def test_scans_that_began_before_the_claim_prove_nothing(lab):
    early = [lab.h1.scan(), lab.h1.scan()]
    await lab.claim("vm", small("h1"))
    for scan in early:
        await lab.h1.deliver(lab.http, scan)
    assert outline(await lab.heal()) == [("orphaned", "keep")]


async def test_a_failed_list_is_unknown_and_not_empty(lab):
    await lab.claim("vm", small("h1"))
    lab.h1.incomplete = {"domains": ("libvirtd is restarting",)}
    await lab.scan(times=3)
    report = await lab.heal()
    assert (outline(report), report["standing"]) == ([("incomplete_host", "none")], "incomplete")
    assert "libvirtd is restarting" in report["findings"][0]["reason"]
    assert lab.held("vm")


async def test_unreadable_disks_do_not_stop_a_release(lab):
    await lab.claim("vm", small("h1"))
    lab.h1.incomplete = {"disks": ("permission denied",)}
    await lab.scan(times=2)
    await lab.heal()
    assert lab.held("vm") is None


async def test_the_last_known_list_of_another_host_keeps_a_claim(lab):
    await lab.claim("vm", small("h1"))
    await lab.scan(lab.h2.start(domain("vm")))
    lab.h2.domains, lab.h2.incomplete = {}, {"domains": ("down",)}
    await lab.scan(times=2)
    await lab.heal()
    assert lab.held("vm") == small("h1")
    lab.h2.incomplete = {}
    await lab.scan(lab.h2, lab.h1)
    assert outline(await lab.heal()) == [("orphaned", "release")]


async def test_a_guest_may_have_moved_to_a_host_whose_reports_are_lost(lab):
    await lab.claim("vm", small("h1"))
    await lab.scan(lab.h1.start(domain("vm")))
    lab.h2.domains, lab.h1.domains = lab.h1.domains, {}
    await lab.wait(60, lab.h1)
    assert "may have moved to h2" in (await lab.heal(grace=None))["findings"][0]["reason"]
    await lab.scan()
    await lab.heal(grace=None)
    assert lab.held("vm") == small("h2")


async def test_a_long_migration_may_have_ended_on_a_host_that_went_dark_at_its_start(lab):
    await lab.claim("vm", small("h1"))
    await lab.scan(lab.h1.start(domain("vm", migration="outgoing")))
    await lab.wait(60, lab.h1)
    lab.h2.domains, lab.h1.domains = lab.h1.domains, {}
    await lab.wait(60, lab.h1)
    assert "may have moved to h2" in (await lab.heal(grace=None))["findings"][0]["reason"]
    assert lab.held("vm") == small("h1")


async def test_a_host_that_has_long_been_dead_does_not_block_new_orphans(lab):
    await lab.wait(30, lab.h1)
    await lab.claim("vm", small("h1"))
    await lab.wait(11, lab.h1)
    await lab.heal(grace=None)
    assert lab.held("vm") is None


async def test_after_a_restart_an_old_claim_waits_for_every_host():
    store, clock = MemoryStore(), ManualClock()
    async with open_lab(store, clock) as lab:
        await lab.claim("vm", small("h1"))
    clock.advance(86400)
    async with open_lab(store, clock, scan=False) as lab:
        assert outline(await lab.heal()) == [("silent_host", "none")] * 2
        await lab.wait(30, lab.h1)
        kept = (await lab.heal(grace=None))["findings"][0]
        assert kept["action"] == "keep"
        for said in ("since the reconciler started", "moorage hosts retire h2", "--grace 0s"):
            assert said in kept["reason"]
        await lab.scan()
        assert outline(await lab.heal(grace=None)) == [("orphaned", "release")]


async def test_a_host_that_dies_long_after_a_guest_went_does_not_keep_its_claim(lab):
    await lab.claim("vm", small("h1"))
    await lab.wait(30)
    await lab.wait(30, lab.h1)
    assert ("orphaned", "release") in outline(await lab.heal(grace=None))


async def test_a_restart_remembers_which_guests_a_dead_host_may_have():
    store, clock = MemoryStore(), ManualClock()
    names = "moved", "migrating", "deleted later"
    async with open_lab(store, clock) as lab:
        for name in names:
            await lab.claim(name, small("h1"))
        await lab.scan(lab.h1.start(*map(domain, names), domain("migrating", migration="outgoing")))
        del lab.h1.start(domain("stays")).domains[uuid_of("moved")]
        await lab.wait(30, lab.h1)
        await lab.periodic_run()
        commits = lab.parts.ledger.commits
        await lab.periodic_run()
        assert lab.parts.ledger.commits == commits
    async with open_lab(store, clock, scan=False) as lab:
        await lab.wait(12, lab.h1.start(domain("stays")))
        await lab.periodic_run()
        assert [bool(lab.held(name)) for name in names] == [True, True, False]


@pytest.mark.parametrize(("minutes_dark", "returns"), [(5, False), (30, True)])
async def test_a_host_that_guests_could_still_reach_keeps_them_over_a_restart(
    minutes_dark, returns
):
    store, clock = MemoryStore(), ManualClock()
    async with open_lab(store, clock) as lab:
        await lab.claim("vm", small("h1"))
        await lab.wait(minutes_dark, lab.h1.start(domain("vm")))
        await lab.periodic_run()
        if returns:
            await lab.scan(lab.h2)
    async with open_lab(store, clock, scan=False) as lab:
        await lab.wait(30, lab.h1)
        assert "may have moved to h2" in (await lab.heal(grace=None))["findings"][0]["reason"]


async def test_above_the_cap_nothing_is_released_but_other_repairs_go_on(lab):
    for number in range(6):
        await lab.claim(f"gone{number}", {"h1-numa0": {"VCPU": 1}})
    lab.h2.start(domain("vm"))
    await lab.scan(times=2)
    report = await lab.heal()
    assert outline(report) == [("missing", "adopt"), *[("orphaned", "keep")] * 6]
    assert "--max-releases 6" in report["notes"][0]
    assert outline(await lab.heal(maxReleases=6)) == [("orphaned", "release")] * 6


async def test_what_a_run_cannot_hold_counts_for_the_cap_and_is_left_to_the_next(lab, monkeypatch):
    monkeypatch.setattr(findings, "MOST_FINDINGS", 4)
    for number in range(6):
        await lab.claim(f"gone{number}", {"h1-numa0": {"VCPU": 1}})
    await lab.scan(times=2)
    report = await lab.heal()
    assert outline(report) == [*[("orphaned", "keep")] * 4, ("orphaned", "none")]
    assert "--max-releases 6" in report["notes"][0]
    report = await lab.heal(maxReleases=6)
    assert sorted(outline(report)) == [("orphaned", "none"), *[("orphaned", "release")] * 4]
    assert (report["standing"], report["findings"][-1]["reason"][:6]) == ("drift", "2 more")
    assert outline(await lab.heal()) == [("orphaned", "release")] * 2


async def test_other_systems_consumers_are_listed_and_left(lab):
    root = lab.parts.ledger.fleet.trees[next(iter(lab.parts.ledger.fleet.trees))].root
    for each in (provider("theirs", VCPU=8), provider("child", root, FPGA=1)):
        await lab.parts.ledger.write(lambda draft, each=each: save_provider(draft, each))
    await lab.claim("elsewhere", {"theirs": {"VCPU": 2}})
    await lab.claim("on a child", {"child": {"FPGA": 1}}, type=None)
    await lab.claim("migration", small("h1"), type="MIGRATION")
    await lab.claim("straddling", small("h2") | {"theirs": {"VCPU": 2}})
    await lab.scan(times=2)
    report = await lab.heal()
    assert outline(report) == [*[("foreign", "none")] * 3, ("orphaned", "release")]
    assert (report["standing"], lab.held("straddling")) == ("ok", {"theirs": {"VCPU": 2}})


async def test_an_orphan_gives_up_its_shared_disk_too(lab):
    lab.h1.tree = host_tree(pool="nfs")
    await lab.scan(lab.h1.start(domain("vm", disk_gb=27)))
    await lab.heal()
    assert {"DISK_GB": 27} in lab.held("vm").values()
    lab.h1.domains.clear()
    await lab.scan(times=2)
    await lab.heal()
    assert lab.held("vm") is None


async def test_the_periodic_run_applies_but_for_the_kinds_switched_off():
    async with open_lab(grace="0s", apply=AppliedKinds(orphaned=False)) as lab:
        await lab.claim("gone", small("h1"), type=None)
        lab.h2.start(domain("vm"))
        await lab.scan(times=2)
        await lab.periodic_run()
        assert lab.held("vm") and lab.held("gone")
        assert 'moorage_heal_findings{kind="orphaned"} 1' in (await lab.http.get("/metrics")).text
        await lab.heal()
        assert lab.held("gone") is None


async def test_a_run_keeps_to_its_kinds(lab):
    await lab.claim("gone", small("h1"))
    lab.h2.start(domain("vm"))
    await lab.scan(times=2)
    assert outline(await lab.heal(kinds=["missing"])) == [("missing", "adopt")]
    assert lab.held("gone")
    assert (await lab.http.post("/v1/heal", json={"kinds": ["mising"]})).status_code == 400


async def test_a_run_keeps_to_its_host_or_consumer(lab):
    for name, host in ("a", "h1"), ("b", "h1"), ("c", "h2"):
        await lab.claim(name, small(host))
    await lab.scan(times=2)
    await lab.heal(consumer=uuid_of("a").upper())
    assert [bool(lab.held(name)) for name in "abc"] == [False, True, True]
    await lab.heal(host="h2")
    assert [bool(lab.held(name)) for name in "abc"] == [False, True, False]
    for nothing in {"host": "h3"}, {"consumer": uuid_of("a")}:
        assert (await lab.http.post("/v1/heal", json=nothing)).status_code == 404
