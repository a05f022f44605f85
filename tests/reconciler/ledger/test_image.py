"""A restart from the image gives what the database has, whatever happened to either."""

import asyncio
import contextlib
import functools
import os
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from moorage_reconciler.ledger import image, image_file, loading
from moorage_reconciler.ledger.claims import write_claims
from moorage_reconciler.ledger.image_writer import LEAST_RECORDS, SqliteImageWriter
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.model.unbooked import Unbooked
from moorage_reconciler.store import maintenance, records
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.revisions import HEAD
from moorage_reconciler.store.sqlite import SqliteStore
from moorage_reconciler.store.touched import TouchedRecords
from tests.support.ledgers import (
    InlineExecutor,
    ManualClock,
    consumer,
    provider,
    random_write,
    uuid_of,
)

pytestmark = pytest.mark.anyio

RECORDED = Path(__file__).parents[2] / "formats" / HEAD / "moorage.db"


@pytest.fixture
def store(tmp_path):
    """It has every kind of record."""
    with contextlib.closing(SqliteStore(Path(shutil.copy(RECORDED, tmp_path)))) as store:
        fold(store)
        yield store


@contextlib.asynccontextmanager
async def writing(store):
    executor = InlineExecutor()
    async with Ledger(store, ManualClock(), executor=executor).running() as ledger:
        yield ledger, SqliteImageWriter(ledger, store, executor)


def fold(store):
    with store.transaction() as connection:
        records.fold(connection)


def execute(store, statement):
    with contextlib.closing(sqlite3.connect(store.shown)) as other, other:
        other.execute(statement)


def load(store):
    return image.load(store.image_path, store, TouchedRecords(store), TABLES)


def is_used(store):
    """Whether the image served. Either way the load must be right."""
    loaded, expected = load(store), loading.load(store, TABLES)
    assert loaded == expected
    assert list(loaded[PROVIDERS]) == list(expected[PROVIDERS])
    return store.image_path.exists()


@pytest.mark.parametrize("seed", range(3))
async def test_writes_before_during_and_after_an_image_are_all_loaded(store, seed):
    rng = random.Random(seed)

    async def write(count):
        for _ in range(count):
            await ledger.write(functools.partial(random_write, rng))
            if rng.random() < 0.2:
                fold(store)

    for _ in range(3):
        async with writing(store) as (ledger, writer):
            await asyncio.gather(write(30), writer.write())
            assert is_used(store)
            await write(rng.randrange(15))
        assert is_used(store)


async def test_a_record_that_came_and_went_between_two_folds_stays_gone(store):
    async with writing(store) as (ledger, writer):
        await ledger.write(lambda draft: draft.put(PROVIDERS, provider("h", VCPU=1)))
        await ledger.write(lambda draft: write_claims(draft, [consumer("vm", {"h": {"VCPU": 1}})]))
        await writer.write()
        await ledger.write(lambda draft: draft.delete(CONSUMERS, uuid_of("vm")))
    fold(store)
    assert is_used(store)


async def test_what_has_not_changed_is_not_read_from_the_database(store, monkeypatch):
    async with writing(store) as (ledger, writer):
        await writer.write()
        await ledger.write(lambda draft: draft.put(PROVIDERS, provider("new")))
    read, decode = [], loading.decode
    monkeypatch.setattr(
        loading, "decode", lambda kind, found: (read.append(e) or e for e in decode(kind, found))
    )
    assert all(load(store).values())
    assert [each.name for each in read if not isinstance(each, Unbooked)] == ["new"]


async def test_an_edit_by_hand_is_loaded(store):
    async with writing(store) as (_, writer):
        await writer.write()
    execute(store, "DELETE FROM records WHERE kind IN ('consumer', 'provider_stamp')")
    execute(store, "UPDATE records SET body = json_set(body, '$.name', 'x') WHERE kind = 'host'")
    assert is_used(store)
    assert not load(store)[CONSUMERS]


async def test_a_file_that_has_an_image_can_be_restored_from_and_into(tmp_path):
    def restore(source, target):
        maintenance.restore(Location(target), source, replace=True, verify=lambda _: None)

    path, other = tmp_path / "live.db", tmp_path / "other.db"
    async with writing(store := SqliteStore(path)) as (ledger, writer):
        await ledger.write(lambda draft: draft.put(PROVIDERS, provider("old")))
        await writer.write()
        restore(path, other)
        before = loading.load(store, TABLES)
        await ledger.write(lambda draft: draft.put(PROVIDERS, provider("new")))
        await writer.write()
    store.close()
    restore(other, path)
    with contextlib.closing(SqliteStore(path)) as restored:
        assert is_used(restored)
        assert load(restored) == before


class _Command:
    def __reduce__(self):
        return os.getpid, ()


SPOILT = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-8],
    "zeros after a power cut": lambda data: data[: data.index(b"\n") + 1].ljust(len(data), b"\0"),
    "a bit flipped": lambda data: data[:-50] + bytes([data[-50] ^ 1]) + data[-49:],
    "another release's": lambda data: data[:40] + b"release" + data[47:],
    "another database's": lambda data: b"token" + data[5:],
    "not only records": lambda data: data[:-8] + image_file.framed({"x": [_Command()]}) + data[-8:],
}


@pytest.mark.parametrize("spoil", SPOILT.values(), ids=SPOILT)
async def test_a_spoilt_image_is_dropped_and_written_again(store, spoil):
    async with writing(store) as (_, writer):
        await writer.write()
        assert not writer.is_due(LEAST_RECORDS)
        store.image_path.write_bytes(spoil(store.image_path.read_bytes()))
        assert not is_used(store)
        assert writer.is_due(0)


async def test_an_image_is_dropped_if_changes_may_have_gone_unnoted(store):
    async with writing(store) as (_, writer):
        await writer.write()
    execute(store, "DROP TRIGGER touched_DELETE")
    execute(store, "DELETE FROM records WHERE kind = 'token'")
    assert not is_used(store)


async def test_an_earlier_image_is_not_taken_for_the_last(store):
    async with writing(store) as (ledger, writer):
        await writer.write()
        earlier = store.image_path.read_bytes()
        await ledger.write(lambda draft: draft.put(PROVIDERS, provider("new")))
        fold(store)
        await writer.write()
    store.image_path.write_bytes(earlier)
    assert not is_used(store)


async def test_only_a_large_fleet_gets_an_image_and_many_changes_renew_it(store):
    async with writing(store) as (_, writer):
        assert (writer.is_due(LEAST_RECORDS - 1), writer.is_due(LEAST_RECORDS)) == (False, True)
        await writer.write()
        assert store.image_path.stat().st_mode & 0o777 == 0o600
        with store.transaction() as connection:
            records.write_in_place(connection, {("other", str(n)): "{}" for n in range(6000)})
        assert [writer.is_due(n * LEAST_RECORDS) for n in (1, 2)] == [True, False]
