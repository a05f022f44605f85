"""On a database server, the log of commits says whether an image holds and what it lacks."""

import asyncio
import contextlib
import functools
import random
from pathlib import Path

import pytest
from sqlalchemy import delete

from moorage_reconciler.ledger import codec, loading
from moorage_reconciler.ledger.clock import steady_clock
from moorage_reconciler.ledger.follower import Follower
from moorage_reconciler.ledger.image_writer import LEAST_RECORDS, SharedImageWriter
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.store import commit_log, logged, maintenance, records
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.revisions import HEAD
from moorage_reconciler.store.schema import tables_of
from tests.support.ledgers import provider, random_write, uuid_of
from tests.support.stores import opened

pytestmark = pytest.mark.anyio

RECORDED = Path(__file__).parents[2] / "formats" / HEAD / "moorage.db"


def restore(url, file=RECORDED):
    maintenance.restore(Location.parse(url, None), file, replace=True, verify=lambda _: None)


@pytest.fixture
def url(database_server):
    return database_server.new_database()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image"


@contextlib.asynccontextmanager
async def active(url, path):
    with opened(url) as store:
        follower = Follower(store, steady_clock(), image_path=path)
        async with follower.leading() as ledger:
            yield ledger, SharedImageWriter(follower, store, path), store


async def add(ledger, name):
    await ledger.write(lambda draft: draft.put(PROVIDERS, provider(name, VCPU=1)))


async def is_used(store, path):
    """Whether the image served a start. Either way the load must be right."""
    started = Follower(store, steady_clock(), image_path=path)
    await started.load()
    await started.fresh()
    for table, stored in loading.load(store, TABLES).items():
        assert started.fleet.records(table) == stored
    return path.exists()


async def test_writes_before_during_and_after_an_image_are_all_loaded(url, path, monkeypatch):
    monkeypatch.setattr(commit_log, "LONGEST_ROW", 1000)
    restore(url)
    rng = random.Random(0)

    async def write(count):
        for _ in range(count):
            await ledger.write(functools.partial(random_write, rng))

    async with active(url, path) as (ledger, writer, store):
        standby = Follower(store, steady_clock())
        await standby.load()
        for each in (writer, SharedImageWriter(standby, store, path), writer):
            await standby.fresh()
            await asyncio.gather(write(15), each.write())
            await write(10)
            assert await is_used(store, path)


async def test_a_later_term_reads_only_what_has_changed(url, path, monkeypatch):
    restore(url)
    async with active(url, path) as (ledger, writer, _):
        await writer.write()
    async with active(url, path) as (ledger, *_):
        await add(ledger, "new")
    read, decode = [], loading.decode
    monkeypatch.setattr(
        loading, "decode", lambda kind, found: (read.append(e) or e for e in decode(kind, found))
    )
    async with active(url, path) as (ledger, *_):
        assert all(map(ledger.fleet.count, TABLES))
    assert [e.name for e in read if isinstance(e, tuple(t.record for t in TABLES))] == ["new"]


async def test_no_image_outlasts_a_restore_or_serves_another_database(database_server, url, path):
    async def write_an_image(url, name):
        async with active(url, path) as (ledger, writer, store):
            await add(ledger, name)
            await writer.write()
            return store.head

    other, backup = database_server.new_database(), path.with_name("backup.db")
    there, here = await write_an_image(other, "a"), await write_an_image(url, "b")
    assert abs(there.offset - here.offset) < 10
    with opened(other) as store:
        assert not await is_used(store, path)
    maintenance.backup(Location.parse(other, None), backup)
    await write_an_image(url, "b")
    restore(url, backup)
    async with active(url, None) as (ledger, _, store):
        await add(ledger, "c")
        await ledger.write(lambda draft: draft.delete(PROVIDERS, uuid_of("a")))
        assert not await is_used(store, path)


@pytest.mark.parametrize("lost", ["its place", "what follows", "a gap"])
async def test_an_image_is_dropped_unless_the_log_goes_on_from_it(url, path, lost):
    async with active(url, path) as (ledger, writer, store):
        await add(ledger, "a")
        await writer.write()
        place = store.head.offset
        await add(ledger, "b")
        following = store.head.offset
        await add(ledger, "c")
        with store.transaction() as connection:
            log = tables_of(connection).commit_log
            at = log.c.position
            rows = {"its place": at <= place, "what follows": at >= place, "a gap": at == following}
            connection.execute(delete(log).where(rows[lost]))
        assert not await is_used(store, path)


@pytest.mark.parametrize("edit", ["added", "removed"])
async def test_a_record_that_no_reconciler_wrote_is_neither_lost_nor_revived(url, path, edit):
    async with active(url, path) as (ledger, writer, store):
        await add(ledger, "a")
        await writer.write()
        name, body = ("b", codec.encode(provider("b"))) if edit == "added" else ("a", None)
        with store.transaction() as connection:
            records.write_in_place(connection, {(PROVIDERS.name, uuid_of(name)): body})
        assert not await is_used(store, path)


async def test_the_log_keeps_an_image_s_place_until_it_is_renewed(url, path, monkeypatch):
    for name in ("_MARK_SECONDS", "KEPT_SECONDS"):
        monkeypatch.setattr(commit_log, name, 0)
    monkeypatch.setattr(logged, "CHARACTERS_FOR_A_CHANGE", 0.5)  # Renewed after 2,500 of them.
    async with active(url, path) as (ledger, writer, store):
        assert (writer.is_due(LEAST_RECORDS - 1), writer.is_due(LEAST_RECORDS)) == (False, True)
        renewals = 0
        for number in range(60):
            if writer.is_due(LEAST_RECORDS):
                assert not renewals or await is_used(store, path)
                renewals += 1
                await writer.write()
            await add(ledger, f"h{number}")
        assert 2 < renewals < 15
        with store.transaction() as connection:
            assert store.head.offset - commit_log.tail_of(connection) < 6000
