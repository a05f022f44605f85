"""A ledger in one SQLite file, guarded by a file lock."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, Integer, cast, create_engine, event, select

from moorage_common.errors import MoorageError
from moorage_common.files import sync_directory
from moorage_reconciler.store import folding, records, revisions, sql
from moorage_reconciler.store.base import Batch, StoreError
from moorage_reconciler.store.schema import Tables
from moorage_reconciler.store.upkeep import Upkeep


class DatabaseInUse(MoorageError):
    """Another reconciler is active on the database."""


def sqlite_engine(path: Path) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)), connect_args={"cached_statements": 300}
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")  # In WAL mode, NORMAL can lose a commit.
        connection.execute("PRAGMA wal_autocheckpoint = 8000")
        connection.execute("PRAGMA temp_store = MEMORY")  # Or a long statement opens a file.

    return engine


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of this database. The kernel drops the lock if the process dies."""
    real = path.resolve()
    with real.with_name(f"{real.name}.lock").open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            holder = file.read().strip() or "unknown"
            raise DatabaseInUse(
                f"{path} is in use by another reconciler (process {holder})"
            ) from None
        with contextlib.suppress(OSError):  # A full disk should not hide the ledger from readers.
            os.ftruncate(file.fileno(), 0)
            os.write(file.fileno(), f"{os.getpid()}\n".encode())
        yield


class SqliteStore(sql.Database):
    def __init__(self, path: Path) -> None:
        self.shown = str(path)
        self.image_path = path.with_name(f"{path.name}.image")
        with contextlib.ExitStack() as stack, sql.translated(self.shown):
            stack.enter_context(locked(path))
            if not path.exists():
                path.touch(mode=0o600)
                sync_directory(path.parent)
            # It outlasts the connections, since closing it drops their locks on the file.
            descriptor = stack.enter_context(path.open("rb", buffering=0)).fileno()
            self._engine = sqlite_engine(path)
            stack.callback(self._engine.dispose)
            self._writer = stack.enter_context(self._engine.connect())
            with self._writer.begin():
                self._writer.exec_driver_sql("BEGIN")  # The driver would not begin one for DDL.
                revisions.upgrade(self._writer, self.shown)
            self._upkeep = stack.enter_context(contextlib.closing(Upkeep(self.reading, descriptor)))
            # A full disk should not hide the ledger from readers.
            with contextlib.suppress(StoreError), self.transaction() as connection:
                if folding.is_overdue(self._count_recent()):
                    records.fold(connection)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def load(self, table: str) -> Iterator[str]:
        with self.reading() as connection:
            yield from records.load(connection, table)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection of its own, which a stop in the meantime does not close under it."""
        with sql.translated(self.shown), self._engine.connect() as connection:
            yield connection

    def try_to_lead(self) -> bool:
        return True  # The lock was taken on opening, and is held until closing.

    def leads(self) -> bool:
        return True

    def fence(self) -> None:
        """SQLite commits inside this process, so only a fold can still be under way."""
        if not self._upkeep.give_way():
            self._writer.invalidate()

    @contextlib.contextmanager
    def transaction(self, *, long: bool = False) -> Iterator[Connection]:
        self.fence()
        with self._undoing_failure(), self._writer.begin():
            before = self._count_recent()
            yield self._writer
            if self._count_recent() != before:  # It has folded them.
                self._upkeep.start_over()

    def _count_recent(self) -> int:
        return records.count_recent(records.driver_of(self._writer))

    def commit(self, batch: Batch) -> None:
        self.fence()
        rows = [(kind, key, body) for (kind, key), body in batch.records.items()]
        with self._undoing_failure():
            # SQLAlchemy's statements and its transaction would take longer than SQLite's.
            driver = records.driver_of(self._writer)
            if batch.appended:
                entries, subjects = sql.numbered(batch.appended, partial(_last_number, driver))
                records.append(driver, entries, sql.INTO_ENTRIES)
                rows += [(records.SUBJECT_OF + name, each, str(n)) for name, each, n in subjects]
            records.append(driver, rows)
            if batch.trimmed:
                with self._writer.begin():
                    sql.trim_logs(self._writer, batch.trimmed)
            driver.commit()
        self._upkeep.after(driver, len(rows))

    @contextlib.contextmanager
    def _undoing_failure(self) -> Iterator[None]:
        with sql.translated(self.shown):
            try:
                yield
            except BaseException:
                self._upkeep.start_over()
                self._writer.invalidate()  # Its transaction may be open, with part of the batch.
                raise

    def _numbers_about(self, tables: Tables, log: str, subject: str) -> Any:
        recent = tables.recent_changes.c
        is_about = (recent.kind == records.SUBJECT_OF + log) & (recent.key == subject)
        waiting = select(cast(recent.body, Integer)).where(is_about)
        return super()._numbers_about(tables, log, subject).union_all(waiting)


def _last_number(driver: sqlite3.Connection, log: str) -> int:
    found = driver.execute("SELECT max(number) FROM log_entries WHERE log = ?", (log,)).fetchall()
    return found[0][0] or 0
