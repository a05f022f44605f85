"""The journal, undo and holds."""

import pytest

from tests.support.agents import domain, host_tree
from tests.support.healing import open_lab, outline, small
from tests.support.ledgers import uuid_of

pytestmark = pytest.mark.anyio


@pytest.fixture
async def lab():
    async with open_lab(grace="0s") as lab:
        yield lab


async def healed(lab):
    """A run that releases, adopts and resizes."""
    await lab.claim("gone", small("h1"))
    await lab.claim("small", small("h2", VCPU=1))
    lab.h2.start(domain("small"), domain("new"))
    await lab.scan(times=2)
    return (await lab.heal())["run"]


async def test_the_journal_has_who_why_before_and_after(lab):
    run = await healed(lab)
    assert [each["action"] for each in await lab.history(run=run)] == ["adopt", "resize", "release"]
    (entry,) = await lab.history(host="h1")
    assert [entry] == await lab.history(consumer=uuid_of("gone"))
    assert (entry["who"], "no host lists" in entry["why"]) == ("admin", True)
    assert entry["plan"]["consumers"] == [
        {"uuid": uuid_of("gone"), "before": small("h1"), "after": None, "name": None}
    ]


async def test_undo_restores_and_holds_until_an_operator_lets_go(lab):
    run = await healed(lab)
    before = [small("h1"), small("h2", VCPU=1), None]
    await lab.undo(run, apply=False)
    assert lab.held("gone") is None
    assert (await lab.undo(run))["standing"] == "ok"
    await lab.scan(times=2)
    await lab.periodic_run()
    assert {action for _, action in outline(await lab.heal())} == {"keep"}
    assert [lab.held(name) for name in ("gone", "small", "new")] == before
    assert (await lab.undo(run))["standing"] == "ok"
    await lab.post("/v1/holds/lift", consumers=[uuid_of("gone")])
    await lab.periodic_run()
    assert [lab.held(name) for name in ("gone", "small", "new")] == [None, *before[1:]]
    assert len((await lab.post("/v1/holds/lift", run=run))["holds"]) == 2
    assert (await lab.heal())["standing"] == "ok"


async def test_undo_evicts_no_one_and_overwrites_no_one(lab):
    run = await healed(lab)
    await lab.claim("newcomer", small("h1", VCPU=7))
    await lab.claim("small", small("h2", VCPU=3))
    report = await lab.undo(run)
    reasons = {each["consumer"]: each["reason"] for each in report["findings"]}
    assert "h1-numa0 has only 1 VCPU free" in reasons[uuid_of("gone")]
    assert "changed since" in reasons[uuid_of("small")]
    assert (report["standing"], lab.held("gone"), lab.held("new")) == ("drift", None, None)
    holds = (await lab.http.get("/v1/holds")).json()["holds"]
    assert [each["consumer"] for each in holds] == [uuid_of("new")]


async def test_guests_that_traded_full_hosts_are_restored_together(lab):
    await lab.claim("a", small("h1", VCPU=8))
    await lab.claim("b", small("h2", VCPU=8))
    pinned = {"vcpus": 8, "nodes": [0], "pinning": tuple((cpu,) for cpu in range(8))}
    await lab.scan(lab.h1.start(domain("b", **pinned)), lab.h2.start(domain("a", **pinned)))
    run = (await lab.heal())["run"]
    assert lab.held("a") == small("h2", VCPU=8)
    assert (await lab.undo(run))["standing"] == "ok"
    assert lab.held("a") == small("h1", VCPU=8)


async def test_undo_says_when_a_provider_has_gone_and_refuses_other_runs(lab):
    run = await healed(lab)
    lab.h1.tree = host_tree("flat")
    await lab.scan()
    assert any("no longer exists" in f["reason"] for f in (await lab.undo(run))["findings"])
    reshape = (await lab.history(host="h1"))[0]["run"]
    for other, status in (reshape, 400), ("nonsense", 404):
        response = await lab.http.post(f"/v1/heal/runs/{other}/undo", json={"apply": True})
        assert response.status_code == status


async def test_retention_drops_the_oldest_and_undo_owns_up_to_it():
    async with open_lab(journal_entries=2) as lab:
        run = await healed(lab)
        assert len(await lab.history()) == 3
        await lab.periodic_run()
        assert len(await lab.history()) == 2
        commits = lab.parts.ledger.commits
        await lab.periodic_run()
        assert lab.parts.ledger.commits == commits
        assert (await lab.undo(run))["standing"] == "incomplete"


async def test_undo_restores_a_claim_on_a_disabled_host(lab):
    await lab.claim("vm", small("h1"))
    await lab.scan(times=2)
    preview = await lab.heal(apply=False, host="h1")
    assert "The same command with --apply" in preview["notes"][0]
    run = (await lab.heal())["run"]
    await lab.http.patch("/v1/hosts/h1", json={"disabled": True})
    assert ((await lab.undo(run))["standing"], lab.held("vm")) == ("ok", small("h1"))


async def test_heal_names_a_hold_while_another_rule_keeps_the_claim_too(lab):
    await lab.claim("vm", small("h1"))
    await lab.scan(times=2)
    await lab.undo((await lab.heal())["run"])
    (finding,) = (await lab.heal())["findings"]
    assert "scanned twice" in finding["reason"] and "on hold" in finding["reason"]
