import contextlib
import functools
import itertools
import random
import sqlite3
import threading
import time

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from moorage_common.errors import MoorageError
from moorage_reconciler.store import folding, lease, maintenance, records, revisions, schema, upkeep
from moorage_reconciler.store.base import Batch, LogRow, StoreError, Superseded
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.postgres import _SCHEMA_LOCK
from moorage_reconciler.store.revisions import WrongSchema
from moorage_reconciler.store.sqlite import DatabaseInUse
from tests.support.stores import opened


@pytest.mark.parametrize("database_url", ["sqlite", "postgres"], indirect=True)
def test_the_migrations_give_the_declared_schema(database_url):
    with opened(database_url) as store, store.transaction() as connection:
        metadata = schema.OWN_DATABASE.metadata
        metadata.drop_all(connection)
        revisions.migrate(connection, "head")
        context = MigrationContext.configure(connection, opts={"version_table": "none"})
        assert compare_metadata(context, metadata) == []
        assert revisions.revision_of(connection) == revisions.HEAD


def test_records_outlive_the_process_and_text_stays_text(database_url):
    odd = "'; DROP TABLE records; -- %s ? :x é"
    many = {("host", str(n)): f'"{n}"' for n in range(1000)}
    with opened(database_url) as store:
        store.commit(Batch(many | {("trait", odd): odd}))
        store.commit(Batch(dict.fromkeys(list(many)[1:]) | {("host", "0"): '"new"'}))
    with opened(database_url) as store:
        assert list(store.load("host")) == ['"new"']
        assert list(store.load("trait")) == [odd]


def test_keys_and_subjects_that_differ_at_all_are_kept_apart(database_url):
    longest = "🚢" * 499
    keys = ["a", "A", "a ", "a  ", "á", "a\u0301", "ß", "ss", "🚢", "⚓", "🐳", "", " ", "1", "01"]
    keys += [f"{longest}🚢", f"{longest}🐳"]
    bodies = {key: f"{key}\\'\"" + "x" * 70_000 for key in keys}
    with opened(database_url) as store:
        entries = [LogRow("journal", [key], bodies[key]) for key in keys[:-1]]
        store.commit(Batch({("host", key): body for key, body in bodies.items()}, entries))
        assert sorted(store.load("host")) == sorted(bodies.values())
        for number, key in enumerate(keys[:-1], 1):
            assert store.read_log("journal", [key], None, None) == [(number, bodies[key])]
        for key in keys:
            store.commit(Batch({("host", key): None}))
            del bodies[key]
            assert sorted(store.load("host")) == sorted(bodies.values())


@pytest.mark.parametrize("seed", range(3))
def test_folding_recent_changes_alters_nothing(tmp_path, monkeypatch, seed):
    """Restarts and failures fall in the middle of folds."""
    monkeypatch.setattr(folding, "MOST_RECENT_CHANGES", 60)
    monkeypatch.setattr(folding, "SMALLEST_SLICE", 8)
    rng, kinds, truth, logged = random.Random(seed), ("host", "trait"), {}, []

    def commit(store):
        keys = [(rng.choice(kinds), str(rng.randrange(40))) for _ in range(rng.randint(1, 6))]
        changed = {key: rng.choice([None, str(rng.random())]) for key in keys}
        entry = LogRow("journal", rng.sample("abc", 2), str(len(logged) + 1))
        store.commit(Batch(changed, [entry], {"journal": 10}))
        truth.update(changed)
        logged.append(entry)

    fold_slice, luck = records.fold_slice, itertools.count()

    def fail_at_times(*arguments):
        if (turn := next(luck) % 40) != 19:
            fold_slice(*arguments)
        if turn in (19, 39):
            raise sqlite3.OperationalError("the disk is full")

    monkeypatch.setattr(records, "fold_slice", fail_at_times)
    for _restart in range(4):
        with opened(f"sqlite:///{tmp_path}/ledger.db") as store:
            for _commit in range(45):
                if rng.random() < 0.02:
                    with pytest.raises(StoreError):
                        store.commit(Batch({("host", "0"): "lost"}, [LogRow("journal", [], None)]))
                commit(store)
                for kind in kinds:
                    kept = [body for key, body in truth.items() if key[0] == kind and body]
                    assert sorted(store.load(kind)) == sorted(kept)
                about = [(int(e.body), e.body) for e in logged[:-11:-1] if "a" in e.subjects]
                assert store.read_log("journal", ["a"], None, None) == about
    with contextlib.closing(sqlite3.connect(tmp_path / "ledger.db")) as database:
        assert database.execute("SELECT count(*) FROM recent_changes").fetchone() < (150,)
        orphans = "SELECT number FROM log_subjects EXCEPT SELECT number FROM log_entries"
        assert database.execute(orphans).fetchall() == []


def test_steady_commits_keep_the_recent_changes_and_the_log_short(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "MOST_RECENT_CHANGES", 1000)
    monkeypatch.setattr(upkeep, "_ROWS_BETWEEN_CHECKPOINTS", 300)
    path, most_recent = tmp_path / "ledger.db", 0
    with opened(f"sqlite:///{path}") as store:
        for n in range(200):
            store.commit(Batch({("host", f"{k}/{n}"): "x" * 2000 for k in range(40)}))
            with store.reading() as connection:
                most_recent = max(most_recent, records.count_recent(records.driver_of(connection)))
        assert len(list(store.load("host"))) == 8000
        assert 1000 < most_recent < 2500
        assert (tmp_path / "ledger.db-wal").stat().st_size < 8000 * 4096


def test_a_fold_in_a_transaction_that_fails_is_undone(tmp_path):
    with opened(f"sqlite:///{tmp_path}/ledger.db") as store:
        store.commit(Batch({("host", "h1"): "kept"}))
        with pytest.raises(ZeroDivisionError), store.transaction() as connection:
            records.fold(connection)
            raise ZeroDivisionError
        with store.transaction() as connection:
            assert records.count_recent(records.driver_of(connection)) == 1


def test_recent_changes_are_restored_and_hide_no_later_write(tmp_path, database_url):
    with opened(f"sqlite:///{tmp_path}/source.db") as store:
        store.commit(Batch({("host", "h1"): "old", ("host", "h2"): "gone", ("host", "h3"): "kept"}))
        store.commit(Batch({("host", "h2"): None}, [LogRow("journal", ["h2"], "retired")]))
    with opened(database_url) as store:
        store.commit(Batch({("host", "h4"): "replaced"}))
    restore = functools.partial(
        maintenance.restore, Location.parse(database_url, None), tmp_path / "source.db", verify=id
    )
    with pytest.raises(MoorageError, match="holds 1 records"):
        restore(replace=False)
    assert restore(replace=True) == 2
    with opened(database_url) as store:
        store.commit(Batch({("host", "h1"): "new"}))
        assert sorted(store.load("host")) == ["kept", "new"]
        assert store.read_log("journal", ["h2"], None, None) == [(1, "retired")]


def test_closing_does_not_break_a_load_that_is_under_way(database_url):
    with opened(database_url) as store:
        store.commit(Batch({("host", str(n)): "1" for n in range(5000)}))
        loading = store.load("host")
        next(loading)
    assert len(list(loading)) == 4999


def test_a_failed_commit_leaves_nothing_and_the_next_one_works(database_url):
    with opened(database_url) as store:
        with pytest.raises(StoreError, match=r"(?i)null"):
            store.commit(Batch({("host", "lost"): "1"}, [LogRow("journal", [], None)]))
        store.commit(Batch({("host", "kept"): "2"}))
        assert list(store.load("host")) == ["2"]


def test_a_batch_of_records_that_fails_halfway_leaves_nothing(database_url):
    many = {("host", str(n)): "1" for n in range(300)}
    with opened(database_url) as store:
        store.commit(Batch({("host", "first"): "kept"}))
        with pytest.raises(StoreError, match=r"(?i)null"):
            store.commit(Batch(many | {("host", None): "1"}))
        store.commit(Batch({("host", "last"): "kept"}))
        assert list(store.load("host")) == ["kept", "kept"]


def test_a_log_is_read_by_subject_and_trimmed(database_url):
    rows = [LogRow("journal", [f"run:{n // 2}", "host:\0h1"], str(n)) for n in range(6)]
    with opened(database_url) as store:
        store.commit(Batch(appended=[*rows, LogRow("events", ["run:1"], "other")]))
        assert store.read_log("journal", ["run:1", "host:\0h1"], None, None) == [(4, "3"), (3, "2")]
        assert store.read_log("journal", [], 2, 6) == [(5, "4"), (4, "3")]
        store.commit(Batch(appended=rows[:1], trimmed={"journal": 2}))
        assert store.read_log("journal", ["host:\0h1"], None, None) == [(7, "0"), (6, "5")]
        assert store.read_log("events", [], None, None) == [(1, "other")]


def test_a_newer_schema_is_refused(database_url):
    with opened(database_url) as store, store.transaction() as connection:
        connection.execute(schema.tables_of(connection).version.update().values(version_num="9999"))
    with pytest.raises(WrongSchema, match="newer than this release"), opened(database_url):
        pass


@pytest.mark.parametrize("database_url", ["sqlite", "postgres"], indirect=True)
def test_another_programs_database_is_left_alone(database_url):
    with opened(database_url) as store, store.transaction() as connection:
        connection.exec_driver_sql("DROP TABLE alembic_version")
    with pytest.raises(WrongSchema, match="not Moorage's"), opened(database_url):
        pass


def test_sqlite_syncs_every_commit_and_has_one_writer(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"
    with opened(url) as store, store.transaction() as connection:
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2
        with pytest.raises(DatabaseInUse, match="another reconciler"), opened(url):
            pass


def test_a_reconciler_starts_while_another_creates_the_schema(postgres, monkeypatch):
    url, revision_of = postgres.new_database(), revisions.revision_of

    def overtaken(connection):
        monkeypatch.undo()
        found = revision_of(connection)
        with opened(url):
            return found

    monkeypatch.setattr(revisions, "revision_of", overtaken)
    with opened(url) as store:
        assert store.leads()


def test_a_takeover_does_not_wait_for_a_frozen_holder_of_the_schema_lock(postgres):
    url = postgres.new_database()
    with opened(url):
        pass
    with psycopg.connect(url) as frozen:
        frozen.execute(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        with opened(f"{url}?options=-clock_timeout%3D2000") as store:
            assert store.leads()


def test_a_lease_passes_at_once_when_it_is_given_up(database_server):
    url = database_server.new_database()
    with contextlib.ExitStack() as leader:
        first = leader.enter_context(opened(url))
        with opened(url) as second:
            assert first.leads() and not second.leads()
            with pytest.raises(Superseded):
                second.commit(Batch({("host", "h1"): "1"}))
            leader.close()
            assert second.try_to_lead()


def test_a_superseded_leader_commits_nothing(database_server, monkeypatch):
    url = database_server.new_database()
    with opened(url) as first, opened(url) as second:
        monkeypatch.setattr(lease, "TAKEOVER_SECONDS", -1)
        while not second.try_to_lead():
            pass
        with pytest.raises(Superseded):
            first.commit(Batch({("host", "h1"): "1"}))
        with pytest.raises(Superseded):
            first.fence()
        assert not first.leads()
        assert list(second.load("host")) == []


def test_a_reload_waits_for_a_commit_that_is_still_under_way(database_server):
    with opened(database_server.new_database()) as store:
        begun = threading.Event()

        def commit_slowly():
            with store.transaction() as connection:
                records.write_in_place(connection, {("host", "h1"): "late"})
                begun.set()
                time.sleep(0.5)

        threading.Thread(target=commit_slowly).start()
        begun.wait(30)
        store.fence()
        assert list(store.load("host")) == ["late"]


def test_a_transaction_that_never_ends_does_not_keep_the_lease(postgres):
    url = postgres.new_database()
    with opened(url) as store, contextlib.closing(psycopg.connect(url)) as stuck:
        stuck.execute("SELECT 1 FROM lease FOR KEY SHARE")
        stuck.execute("INSERT INTO records VALUES ('host', 'h1', 'never')")
        with pytest.raises(StoreError, match="lock timeout"):
            store.fence()
        store.fence()
        assert store.leads() and list(store.load("host")) == []


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII"])
def test_a_commit_in_one_statement_stores_what_a_transaction_does(postgres, encoding):
    """An entry for a log takes a batch the long way."""
    rng, letters = random.Random(1), ['"', "\\", "\\u0000", "\n", "\x1f", "%s", "é", "🚢", "null"]
    texts = ["".join(rng.choices(letters, k=rng.randint(0, 4))) for _ in range(60)]
    batches = [{("host", key): rng.choice(texts) for key in rng.sample(texts, 5)} for _ in texts]
    stored = []
    for appended in ([], [LogRow("journal", [], "{}")]):
        with opened(postgres.new_database(encoding)) as store:
            start = store.head
            for changed in batches:
                store.commit(Batch(changed, appended))
            stored.append((sorted(store.load("host")), store.commits_after(start)[0]))
    assert stored[0] == stored[1]
    assert stored[0][1] == functools.reduce(dict.__or__, batches)
