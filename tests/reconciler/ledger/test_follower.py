"""A standby's ledger, on real database servers."""

import asyncio
import contextlib
import random
import shutil
import sqlite3
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from moorage_common.wire.builds import BuildsRequest
from moorage_reconciler.hosts.sync import SyncService
from moorage_reconciler.instances.builds import BuildService
from moorage_reconciler.instances.config import LaunchConfig
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger import providers, rounds
from moorage_reconciler.ledger.claims import release, write_claims
from moorage_reconciler.ledger.clock import steady_clock
from moorage_reconciler.ledger.follower import Follower
from moorage_reconciler.model.consumer import CONSUMERS, rows_of
from moorage_reconciler.model.errors import Refused, Unavailable
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import ATTEMPTS
from moorage_reconciler.model.provider import PROVIDERS, PROVIDERS_BY_NAME, Inventory
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.store import commit_log, lease, maintenance, records, revisions
from moorage_reconciler.store.base import StoreError
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.postgres import postgres_engine
from moorage_reconciler.store.schema import tables_of
from tests.support.agents import SimAgent, domain, gpu, host_tree
from tests.support.ledgers import consumer, provider, uuid_of

pytestmark = pytest.mark.anyio

GPU = "0000:08:00.0"


class Reconciler:
    """Its store and its follower, and during a term its ledger."""

    def __init__(self, url):
        self.store = Location.parse(url, None).open()
        self.follower = Follower(self.store, steady_clock())
        self.term = contextlib.AsyncExitStack()

    async def lead(self):
        while not await asyncio.to_thread(self.store.try_to_lead):
            await asyncio.sleep(0.01)
        self.ledger = await self.term.enter_async_context(self.follower.leading())
        self.sync = SyncService(self.ledger, Evidence())
        return self

    async def read(self):
        await self.follower.load()
        await self.follower.fresh()
        return self.follower.fleet

    async def add(self, name, **totals):
        await self.ledger.write(lambda draft: draft.put(PROVIDERS, provider(name, **totals)))

    async def claim(self, name, held):
        await self.ledger.write(lambda draft: write_claims(draft, [consumer(name, held)]))

    async def close(self):
        await self.term.aclose()
        self.store.close()


@pytest.fixture
def url(database_server):
    return database_server.new_database()


@pytest.fixture
async def start(monkeypatch):
    """Whoever asks to lead takes the lease from its holder."""
    monkeypatch.setattr(lease, "TAKEOVER_SECONDS", 0)
    monkeypatch.setattr(rounds, "PATIENCE_SECONDS", 60)
    async with contextlib.AsyncExitStack() as stack:

        def start(url):
            stack.push_async_callback((started := Reconciler(url)).close)
            return started

        yield start


def books(fleet):
    trees = {root: tree.providers for root, tree in fleet.trees.items()}
    return {table.name: dict(fleet.records(table)) for table in TABLES} | {"trees": trees}


def free(fleet, name, resource_class):
    return fleet.find_one(PROVIDERS_BY_NAME, name).free(resource_class)


def with_a_gpu(name="h1", **tree):
    return SimAgent(name, host_tree(nodes=1, devices=[gpu(GPU)], **tree))


async def write_at_random(rng, active, agents):
    agent, guest, extra = rng.choice(agents), f"vm{rng.randrange(8)}", f"extra{rng.randrange(3)}"
    rows = [
        {f"{agent.name}-numa0": {"VCPU": rng.randint(1, 2), "MEMORY_MB": 512}},
        {f"{agent.name}-gpu-{GPU}": {"PGPU": 1}},
        {extra: {"VCPU": 1}, f"{agent.name}-numa0": {"PCPU": 1}},
    ]

    def on_extra(change, *arguments):
        return lambda draft: change(
            draft, providers.require_provider(draft, uuid_of(extra)), *arguments
        )

    def claim(draft):
        named = [(draft.find_one(PROVIDERS_BY_NAME, n), a) for n, a in rng.choice(rows).items()]
        held = {each.uuid: amounts for each, amounts in named if each}
        write_claims(draft, [replace(consumer(guest, {}), allocations=rows_of(held))])

    if rng.random() < 0.35:
        uses = rng.choice([{}, {"pci_devices": (GPU,)}, {"pinning": ((6,),)}, {"disk_gb": 20}])
        if agent.domains.pop(uuid_of(guest), None) is None:
            agent.start(domain(guest, 1, 512, **uses))
        agent.unreadable = (uuid_of("odd"),) if rng.random() < 0.1 else ()
        await agent.sync(active.sync)
        return
    writes = [
        *[claim] * 4,
        lambda draft: release(draft, uuid_of(guest)),
        lambda draft: providers.create_provider(draft, uuid_of(extra), extra, None),
        on_extra(providers.set_inventories, {"VCPU": Inventory(rng.randint(4, 8))}),
        on_extra(providers.rename_provider, f"{extra} 🚢\n'\\{rng.random()}"),
        on_extra(providers.move_provider, rng.choice([None, uuid_of("extra0")])),
        on_extra(providers.delete_provider),
    ]
    for write in [active.ledger.write(each) for each in rng.choices(writes, k=rng.randint(1, 5))]:
        with contextlib.suppress(Refused):
            await write


@pytest.mark.parametrize("seed", range(3))
async def test_followers_equal_the_active_one_through_writes_and_takeovers(
    start, url, monkeypatch, seed
):
    monkeypatch.setattr(commit_log, "LONGEST_ROW", [256 << 10, 2000, 300][seed])
    monkeypatch.setattr(lease, "CERTAIN_SECONDS", 0)
    rng = random.Random(seed)
    agents = [with_a_gpu(f"h{n}", dedicated=(6, 7), pool="shared") for n in range(3)]
    active, standbys = await start(url).lead(), [start(url), start(url)]
    unbooked = claims = 0
    for step in range(1, 161):
        await write_at_random(rng, active, agents)
        fleet = active.ledger.fleet
        unbooked += any(each.unbooked for each in fleet.all(PROVIDERS))
        claims += bool(fleet.all(CONSUMERS))
        for standby, chance in zip(standbys, (1, 0.1), strict=True):
            if rng.random() < chance:
                assert books(await standby.read()) == books(fleet), step
        if step % 40 == 0:
            expected = books(fleet)
            assert books(await start(url).read()) == expected
            await active.term.aclose()
            standbys.append(active)
            active = await standbys.pop(0).lead()
            assert books(active.ledger.fleet) == expected
    assert unbooked > 50 and claims > 50
    assert max(each.follower.loads for each in (active, *standbys)) == 1


async def test_reports_of_booked_domains_and_repeated_reports_write_nothing(start, url):
    active, agent = await start(url).lead(), with_a_gpu()
    await agent.start(domain("stray", 2, 512, persistent=False)).sync(active.sync)
    commits = active.ledger.commits
    agent.start(domain("stray", 2, 512, persistent=False, state="paused"))
    for _ in range(3):
        await agent.sync(active.sync)
    assert active.ledger.commits == commits
    assert free(await start(url).read(), "h1-numa0", "VCPU") == 6


async def test_what_domains_use_stays_taken_across_a_takeover_until_the_host_reports(start, url):
    first, second, agent = await start(url).lead(), start(url), with_a_gpu()
    await second.read()
    await agent.start(domain("vm", 1, pci_devices=(GPU,)), domain("other", 2)).sync(first.sync)
    await second.lead()
    assert free(second.ledger.fleet, "h1-numa0", "VCPU") == 5
    with pytest.raises(Refused, match="in use by a domain"):
        card = second.ledger.fleet.find_one(PROVIDERS_BY_NAME, f"h1-gpu-{GPU}")
        rows = rows_of({card.uuid: {"PGPU": 1}})
        thief = replace(consumer("thief", {}), allocations=rows)
        await second.ledger.write(lambda draft: write_claims(draft, [thief]))
    del agent.domains[uuid_of("other")]
    await agent.sync(second.sync)
    assert free(second.ledger.fleet, "h1-numa0", "VCPU") == 7


async def test_a_former_leader_reads_nothing_stale_and_then_follows(start, url):
    first, second = await start(url).lead(), start(url)
    await first.add("h1", VCPU=4)
    await second.lead()
    assert not first.store.is_certain()
    await second.claim("vm", {"h1": {"VCPU": 3}})
    for ledger in (first.ledger, first.follower):
        with pytest.raises(Unavailable, match="taken over"):
            await ledger.fresh()
    await first.ledger.superseded.wait()
    await first.term.aclose()
    assert free(await first.read(), "h1", "VCPU") == 1
    assert first.follower.loads == 0
    with pytest.raises(Unavailable, match="standby"):
        await first.follower.write(lambda _: None)


async def test_a_former_leader_gives_no_orders_to_an_agent_that_was_waiting(
    start, url, monkeypatch
):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 600)  # So it does not notice by itself.
    monkeypatch.setattr(lease, "TRUSTED_SECONDS", 600)
    first, stopping = await start(url).lead(), asyncio.Event()
    builds = BuildService(Tracker(first.ledger, Evidence(), LaunchConfig), stopping)
    known = (await builds.exchange(BuildsRequest(uuid_of("h1")))).version
    poll = asyncio.create_task(builds.exchange(BuildsRequest(uuid_of("h1"), known=known, wait=100)))
    await start(url).lead()
    stopping.set()
    await builds.release_polls_at_the_end()
    with pytest.raises(Unavailable, match="taken over"):
        await poll


async def test_a_terms_watchers_end_with_it(start, url):
    active, told = await start(url).lead(), []
    active.ledger.watch(lambda changes, _: told.extend(changes[PROVIDERS]))
    await active.add("h1")
    await active.term.aclose()
    await (await active.lead()).add("h2")
    assert told == [uuid_of("h1")]


async def test_a_read_does_not_share_a_query_that_began_before_it(start, url, monkeypatch):
    active, standby = await start(url).lead(), start(url)
    await standby.read()
    read, queries = standby.store.commits_after, []
    answered, go_on = threading.Event(), threading.Event()

    def slowly(position):
        queries.append(commits := read(position))
        answered.set()
        go_on.wait(60)
        return commits

    monkeypatch.setattr(standby.store, "commits_after", slowly)
    early = asyncio.create_task(standby.follower.fresh())
    await asyncio.to_thread(answered.wait, 60)
    await active.add("h1")
    late = [asyncio.create_task(standby.follower.fresh()) for _ in range(50)]
    await asyncio.sleep(0)
    late.pop().cancel()
    go_on.set()
    await asyncio.gather(early, *late)
    assert standby.follower.fleet.get(PROVIDERS, uuid_of("h1")) and len(queries) == 2


async def test_one_that_is_cut_off_says_so_and_goes_on_without_a_load(start, url, monkeypatch):
    active, standby = await start(url).lead(), start(url)
    await standby.read()
    await active.add("h1")
    read, go_on = standby.store.commits_after, threading.Event()

    def fail(_):
        raise StoreError("no route")

    monkeypatch.setattr(standby.store, "commits_after", fail)
    with pytest.raises(Unavailable, match="cannot follow the database: no route"):
        await standby.follower.fresh()
    with pytest.raises(Unavailable, match="no route"):
        standby.follower.check_available()
    monkeypatch.setattr(standby.store, "commits_after", lambda at: go_on.wait(60) and read(at))
    with monkeypatch.context() as briefly:
        briefly.setattr(rounds, "PATIENCE_SECONDS", 0.05)
        for _ in range(2):
            with pytest.raises(Unavailable, match="has not answered"):
                await standby.follower.fresh()
    assert standby.follower.is_held_up
    go_on.set()
    while standby.follower.is_held_up:
        await asyncio.sleep(0.01)
    assert (await standby.read()).get(PROVIDERS, uuid_of("h1")) and standby.follower.loads == 1


@pytest.mark.parametrize("limit", ["KEPT_CHARACTERS", "KEPT_SECONDS"])
async def test_the_log_is_trimmed_and_one_that_fell_behind_loads_again(
    start, url, monkeypatch, limit
):
    for name, value in {"LONGEST_ROW": 1000, "_MARK_SECONDS": 0, limit: 1e-9}.items():
        monkeypatch.setattr(commit_log, name, 2000 if name == "KEPT_CHARACTERS" else value)
    active, abreast, behind = await start(url).lead(), start(url), start(url)
    await behind.read()
    for number in range(60):
        await active.add(f"h{number}", VCPU=1)
        await abreast.read()
    with active.store.transaction() as connection:
        assert active.store.head.offset - commit_log.tail_of(connection) < 3500
    with pytest.raises(Unavailable, match="loading"):
        await behind.follower.fresh()
    assert books(await behind.read()) == books(active.ledger.fleet)
    assert (abreast.follower.loads, behind.follower.loads) == (1, 2)


@pytest.mark.parametrize("took_effect", [False, True])
async def test_a_commit_of_unknown_outcome_is_settled_without_a_load(
    start, url, monkeypatch, took_effect
):
    active = await start(url).lead()
    await active.add("h1", VCPU=4)
    commit = active.store._commit

    def fail(*arguments):
        monkeypatch.setattr(active.store, "_commit", commit)
        if took_effect:
            commit(*arguments)
        raise StoreError("the connection was lost")

    monkeypatch.setattr(active.store, "_commit", fail)
    monkeypatch.setattr(active.store, "snapshot", None)
    with pytest.raises(Unavailable):
        await active.claim("vm", {"h1": {"VCPU": 3}})
    while not await is_fresh(active.ledger):
        await asyncio.sleep(0.01)
    await active.claim("next", {"h1": {"VCPU": 1}})
    assert free(active.ledger.fleet, "h1", "VCPU") == (0 if took_effect else 3)
    assert books(await start(url).read()) == books(active.ledger.fleet)


async def is_fresh(ledger):
    with contextlib.suppress(Unavailable):
        await ledger.fresh()
        return True


async def test_what_is_released_after_a_takeover_is_not_offered_until_its_host_reports(start, url):
    first, second, third, agent = await start(url).lead(), start(url), start(url), with_a_gpu()
    card = f"h1-gpu-{GPU}"
    await agent.start(domain("vm", 1, 512, pci_devices=(GPU,))).sync(first.sync)
    held = {card: {"PGPU": 1}, "h1-numa0": {"VCPU": 1, "MEMORY_MB": 512}}
    uuids = {name: first.ledger.fleet.find_one(PROVIDERS_BY_NAME, name).uuid for name in held}
    claim = replace(consumer("vm", {}), allocations=rows_of({uuids[n]: held[n] for n in held}))
    await first.ledger.write(lambda draft: write_claims(draft, [claim]))
    await first.term.aclose()

    def room(fleet):
        return free(fleet, card, "PGPU"), free(fleet, "h1-numa0", "VCPU")

    await (await second.lead()).ledger.write(lambda draft: release(draft, claim.uuid))
    assert room(second.ledger.fleet) == room(await first.read()) == (0, 7)
    await second.term.aclose()
    assert room((await third.lead()).ledger.fleet) == (0, 7)
    agent.domains.clear()
    await agent.sync(third.sync)
    assert room(third.ledger.fleet) == room(await first.read()) == (1, 8)


async def test_a_restore_makes_followers_load_and_offers_no_held_device(start, url, tmp_path):
    location, backup = Location.parse(url, None), tmp_path / "backup.db"
    active, standby, agent = await start(url).lead(), start(url), with_a_gpu()
    await agent.start(domain("vm", 1, pci_devices=(GPU,))).sync(active.sync)
    maintenance.backup(location, backup)
    await active.add("later")
    await standby.read()
    await active.close()
    maintenance.restore(location, backup, replace=True, verify=id)
    with pytest.raises(Unavailable, match="loading"):
        await standby.follower.fresh()
    restored = books(await standby.read())
    assert uuid_of("later") not in restored["provider"]
    assert free(standby.follower.fleet, f"h1-gpu-{GPU}", "PGPU") == 0
    assert books((await start(url).lead()).ledger.fleet) == restored
    assert books(await standby.read()) == books(await start(url).read()) == restored


async def test_a_database_that_went_back_and_on_again_is_not_followed(start, url):
    first, standby = await start(url).lead(), start(url)
    await first.add("h1")
    await standby.read()
    with first.store.transaction() as connection:
        tables = tables_of(connection)
        connection.execute(tables.records.delete())
        connection.execute(tables.commit_log.delete().where(tables.commit_log.c.position > 0))
    second = await start(url).lead()
    await second.add("h2")
    assert second.store.head.offset == first.store.head.offset
    with pytest.raises(Unavailable, match="loading"):
        await standby.follower.fresh()
    assert list((await standby.read()).records(PROVIDERS)) == [uuid_of("h2")]


async def test_the_first_releases_database_is_upgraded_and_then_followed(start, postgres, tmp_path):
    url, released = postgres.new_database(), Path(__file__).parents[2] / "formats/0001/moorage.db"
    with contextlib.closing(sqlite3.connect(shutil.copy(released, tmp_path))) as old:
        rows = {(kind, key): body for kind, key, body in old.execute("SELECT * FROM records")}
        recent = old.execute("SELECT kind, key, body FROM recent_changes ORDER BY number")
        rows |= {(kind, key): body for kind, key, body in recent}
    engine = postgres_engine(Location.parse(url, None).where.for_writing())
    with engine.begin() as connection:
        revisions.migrate(connection, "0001")
        records.write_in_place(connection, rows)
        connection.exec_driver_sql("UPDATE lease SET epoch = 7, holder = 'old/1', beat = 9")
    engine.dispose()
    standby = start(url)
    with pytest.raises(Unavailable, match="has schema 0001"):
        await standby.read()
    active = await start(url).lead()
    await active.add("new")
    fleet = await standby.read()
    assert fleet.all(ATTEMPTS) and fleet.all(HOSTS) and books(fleet) == books(active.ledger.fleet)
