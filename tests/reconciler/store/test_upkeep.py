"""Folds and checkpoints of an SQLite file lose nothing, and come to an end."""

import contextlib
import sqlite3
import threading

import pytest
from sqlalchemy import event

from moorage_reconciler.store import folding, records, upkeep
from moorage_reconciler.store.base import Batch
from moorage_reconciler.store.sqlite import SqliteStore
from moorage_reconciler.store.touched import TouchedRecords

MOST = 60


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "MOST_RECENT_CHANGES", MOST)
    monkeypatch.setattr(folding, "SMALLEST_SLICE", 8)
    return tmp_path / "ledger.db"


def opened(path):
    return contextlib.closing(SqliteStore(path))


def add(store, step):
    store.commit(Batch({("host", f"{n}/{step}"): f"{n}/{step}" for n in range(4)}))


def recent(store):
    with store.reading() as connection:
        return records.count_recent(records.driver_of(connection))


def test_the_log_cannot_begin_again_under_a_checkpoint(path, monkeypatch):
    """Before 3.51.3, SQLite would take the new frames for copied, and the file would be corrupt."""
    monkeypatch.setattr(upkeep, "_ROWS_BETWEEN_CHECKPOINTS", 0)
    were_busy, asked = [], threading.Event()

    def try_to_overtake(_connection, _cursor, statement, *_):
        if "wal_checkpoint" in statement:
            with contextlib.closing(sqlite3.connect(path, timeout=0)) as other:
                other.execute(f"PRAGMA user_version = {len(were_busy) + 1}")
                were_busy.append(other.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
            asked.set()

    with opened(path) as store:
        event.listen(store._engine, "before_cursor_execute", try_to_overtake)
        add(store, 0)
        assert asked.wait(30)
    assert set(were_busy) == {1}


@pytest.mark.parametrize("error", [MemoryError, sqlite3.OperationalError])
def test_a_slice_that_fails_in_any_way_loses_nothing(path, monkeypatch, error):
    fold_slice = records.fold_slice

    def fail_once(*_):
        monkeypatch.setattr(records, "fold_slice", fold_slice)
        raise error

    monkeypatch.setattr(records, "fold_slice", fail_once)
    with opened(path) as store:
        for step in range(60):
            with contextlib.suppress(MemoryError):
                add(store, step)
            add(store, step)
        assert records.fold_slice is fold_slice
        assert len(list(store.load("host"))) == 240


def test_a_fold_ends_though_images_are_written_meanwhile(path):
    with opened(path) as store:
        touched = TouchedRecords(store)
        for step in range(100):
            add(store, step)
            if step % 8 == 0:
                touched.vouch_for("token", touched.watch())
        assert recent(store) < 3 * MOST
        assert len(list(store.load("host"))) == 400


@pytest.mark.parametrize("before", range(16, 34, 3))
def test_a_fold_in_a_transaction_ends_the_one_under_way(path, before):
    """The recent changes are then numbered from 1 again."""
    with opened(path) as store:
        for step in range(before + 20):
            add(store, step)
            if step == before:
                with store.transaction() as connection:
                    records.fold(connection)
        assert len(list(store.load("host"))) == 4 * (before + 20)


def test_the_recent_changes_stay_few_though_no_process_lives_through_a_fold(path):
    for life in range(15):
        with opened(path) as store:
            for step in range(6):
                add(store, f"{life}/{step}")
            assert recent(store) < 4 * MOST
    with opened(path) as store:
        assert len(list(store.load("host"))) == 360


def test_a_start_that_cannot_fold_still_opens_the_ledger(path, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("the disk is full")

    with opened(path) as store:
        store.commit(Batch({("host", str(n)): "1" for n in range(4 * MOST)}))
    monkeypatch.setattr(records, "fold_slice", fail)
    with opened(path) as store:
        add(store, 0)
        assert len(list(store.load("host"))) == 4 * MOST + 4


def test_a_few_very_large_commits_are_folded_too(path):
    with opened(path) as store:
        for step in range(12):
            store.commit(Batch({("host", f"{n}/{step}"): "1" for n in range(10 * MOST)}))
            assert recent(store) <= 5 * 10 * MOST
        assert len(list(store.load("host"))) == 120 * MOST
