import asyncio
import contextlib
import random
import threading

import pytest
from msgspec.structs import replace

from moorage_reconciler.ledger.claims import OverCapacity, release, write_claims
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.ledger.loading import DamagedLedger, load
from moorage_reconciler.ledger.plans import apply_plan, save_provider
from moorage_reconciler.model.consumer import CONSUMERS, CONSUMERS_BY_PROVIDER
from moorage_reconciler.model.errors import Conflict, Invalid, Stale, Unavailable
from moorage_reconciler.model.plan import ConsumerEdit, Plan, ProviderEdit
from moorage_reconciler.model.provider import PROVIDERS, Inventory
from moorage_reconciler.model.tables import TABLES
from tests.support.ledgers import (
    ManualClock,
    MemoryStore,
    consumer,
    memory_ledger,
    provider,
    uuid_of,
)

pytestmark = pytest.mark.anyio

HOST = provider("h1", VCPU=Inventory(6, reserved=1, allocation_ratio=2.0))
NODE = provider("h1-numa0", HOST, VCPU=4)


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
async def ledger(store):
    async with memory_ledger(store) as ledger:
        await ledger.write(lambda draft: save_provider(draft, HOST))
        yield ledger


def claim(ledger, name, vcpus, on="h1"):
    wanted = consumer(name, {on: {"VCPU": vcpus}})
    return ledger.write(lambda draft: write_claims(draft, [wanted]))


def used(ledger, of=HOST):
    return ledger.fleet.get(PROVIDERS, of.uuid).used


async def test_racing_claims_share_one_commit_and_stop_at_capacity(ledger):
    commits = ledger.commits
    racing = [claim(ledger, f"vm{n}", 1) for n in range(25)]
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    assert outcomes.count(None) == (6 - 1) * 2
    assert all(isinstance(each, OverCapacity) for each in outcomes if each)
    assert ledger.commits == commits + 1
    assert len(ledger.fleet.all(CONSUMERS)) == used(ledger)["VCPU"] == 10


async def test_writes_that_keep_arriving_share_a_commit(ledger, monkeypatch):
    monkeypatch.setattr("moorage_reconciler.ledger.gathering.LONGEST_SECONDS", 60)
    commits, arriving = ledger.commits, []
    for n in range(10):
        arriving.append(claim(ledger, f"vm{n}", 1))
        await asyncio.sleep(0)
    await asyncio.gather(*arriving)
    assert ledger.commits == commits + 1


async def test_a_write_is_neither_visible_nor_answered_until_it_is_durable():
    entered, durable = threading.Event(), threading.Event()

    class SlowStore(MemoryStore):
        def commit(self, batch):
            entered.set()
            durable.wait(30)
            super().commit(batch)

    async with Ledger(SlowStore(), ManualClock()).running() as ledger:
        write = ledger.write(lambda draft: save_provider(draft, HOST))
        await asyncio.to_thread(entered.wait, 30)
        assert not write.done() and not ledger.fleet.trees
        durable.set()
        await write
        assert ledger.fleet.trees[HOST.uuid].root.name == "h1"


@pytest.mark.parametrize(("failure", "vcpus"), [("before", {}), ("after", {"VCPU": 10})])
async def test_memory_follows_the_database_after_a_commit_of_unknown_outcome(
    ledger, store, failure, vcpus
):
    store.fail = failure
    racing = claim(ledger, "first", 10), claim(ledger, "second", 10)
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    assert [type(each) for each in outcomes] == [Unavailable, Unavailable]
    for _ in range(100):
        with contextlib.suppress(Unavailable):
            assert used(ledger) == vcpus
            return
        await asyncio.sleep(0.01)
    pytest.fail("the ledger did not recover")


async def test_a_write_that_changes_nothing_commits_nothing(ledger):
    commits = ledger.commits
    await ledger.write(lambda draft: save_provider(draft, HOST))
    assert ledger.commits == commits
    assert ledger.fleet.get(PROVIDERS, HOST.uuid).generation == 1


@pytest.mark.parametrize(
    ("breakage", "complaint"),
    [
        (lambda d: d.put(PROVIDERS, replace(NODE, inventories={})), "no inventory"),
        (lambda d: d.delete(PROVIDERS, NODE.uuid), "still has allocations"),
        (lambda d: d.delete(PROVIDERS, HOST.uuid), "without its parent"),
        (lambda d: d.put(PROVIDERS, replace(NODE, name="h1")), "already named"),
        (lambda d: d.put(PROVIDERS, replace(HOST, parent=NODE.uuid)), "do not lead to a root"),
        (lambda d: d.put(PROVIDERS, replace(NODE, root=NODE.uuid)), "not under its root"),
        (lambda d: d.put(CONSUMERS, consumer("x", {"h1": {"PGPU": 1}})), "no inventory"),
        (lambda d: d.put(PROVIDERS, replace(NODE, name="\ud800")), "cannot be stored"),
        (lambda d: d.put(PROVIDERS, replace(NODE, updated_at=float("nan"))), "cannot be stored"),
    ],
)
async def test_a_write_that_would_unbalance_the_books_spoils_only_itself(
    ledger, store, breakage, complaint
):
    before = ledger.write(lambda draft: save_provider(draft, NODE))
    held = claim(ledger, "vm", 2, on="h1-numa0")
    broken, after = ledger.write(breakage), claim(ledger, "other", 1, on="h1-numa0")
    with pytest.raises((Conflict, Invalid), match=complaint):
        await broken
    await asyncio.gather(before, held, after)
    assert used(ledger, NODE) == {"VCPU": 3}
    async with memory_ledger(store) as reopened:
        for table in (PROVIDERS, CONSUMERS):
            assert reopened.fleet.records(table) == ledger.fleet.records(table)


async def test_an_overfull_provider_lets_guests_leave_but_not_grow(ledger):
    await claim(ledger, "vm", 10)
    shrunk = replace(HOST, inventories={"VCPU": Inventory(4)})
    await ledger.write(lambda draft: save_provider(draft, shrunk))
    await claim(ledger, "vm", 8)
    with pytest.raises(OverCapacity, match="h1 would have 9 VCPU in use, of 4"):
        await claim(ledger, "vm", 9)


async def test_a_plan_moves_inventory_and_allocations_together_and_inverts(ledger):
    await claim(ledger, "vm", 2)
    (held,) = ledger.fleet.find(CONSUMERS_BY_PROVIDER, HOST.uuid)
    root = ledger.fleet.get(PROVIDERS, HOST.uuid)
    plan = Plan(
        (
            ProviderEdit(HOST.uuid, root, replace(root, inventories={})),
            ProviderEdit(NODE.uuid, None, NODE),
        ),
        (ConsumerEdit(held.uuid, held, consumer("vm", {"h1-numa0": {"VCPU": 2}})),),
    )
    applied = await ledger.write(lambda draft: apply_plan(draft, plan, observed=False))
    assert (used(ledger), used(ledger, NODE)) == ({}, {"VCPU": 2})
    assert ledger.fleet.find(CONSUMERS_BY_PROVIDER, HOST.uuid) == []

    back = Plan(
        tuple(ProviderEdit(each.uuid, each.after, each.before) for each in applied.providers),
        tuple(ConsumerEdit(each.uuid, each.after, each.before) for each in applied.consumers),
    )
    await ledger.write(lambda draft: apply_plan(draft, back, observed=False))
    assert used(ledger) == {"VCPU": 2}
    assert list(ledger.fleet.trees[HOST.uuid].providers) == [HOST.uuid]


async def test_a_plan_is_stale_when_a_new_claim_has_the_old_generation(ledger):
    await claim(ledger, "vm", 2)
    (seen,) = ledger.fleet.all(CONSUMERS)
    await claim(ledger, "vm", 0)
    await claim(ledger, "vm", 2)
    assert ledger.fleet.get(CONSUMERS, seen.uuid).generation == seen.generation
    plan = Plan(consumers=(ConsumerEdit(seen.uuid, seen, None),))
    with pytest.raises(Stale):
        await ledger.write(lambda draft: apply_plan(draft, plan, observed=False))


@pytest.mark.parametrize("seed", range(5))
async def test_generations_are_stored_through_claims_edits_and_deletions(ledger, store, seed):
    def edit(draft):
        save_provider(draft, replace(NODE, traits=frozenset([f"CUSTOM_{rng.randrange(3)}"])))

    writes = [
        edit,
        lambda draft: draft.delete(PROVIDERS, NODE.uuid),
        lambda draft: write_claims(draft, [consumer("vm", {"h1-numa0": {"VCPU": 1}})]),
        lambda draft: release(draft, uuid_of("vm")),
    ]
    rng = random.Random(seed)
    for _ in range(60):
        ledger.clock.now += 1
        batch = [ledger.write(each) for each in rng.choices(writes, k=rng.randint(1, 3))]
        outcomes = await asyncio.gather(*batch, return_exceptions=True)
        assert all(each is None or isinstance(each, Conflict) for each in outcomes)
        assert load(store, TABLES)[PROVIDERS] == ledger.fleet.records(PROVIDERS)


async def test_a_snapshot_ignores_later_writes(ledger):
    snapshot = ledger.fleet.snapshot()
    await claim(ledger, "vm", 2)
    assert snapshot.trees[HOST.uuid].root.used == {}
    assert ledger.fleet.trees[HOST.uuid].root.used == {"VCPU": 2}


async def test_a_damaged_record_stops_the_load(store):
    store.records["consumer", "x"] = '{"uuid": 5}'
    with pytest.raises(DamagedLedger, match="a stored consumer cannot be read"):
        async with memory_ledger(store):
            pass
