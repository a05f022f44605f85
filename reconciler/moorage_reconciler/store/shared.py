"""A ledger on a database server, shared by one active reconciler and any number of standbys."""

import contextlib
import logging
from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, select

from moorage_reconciler.store import commit_log, records, revisions, sql
from moorage_reconciler.store.base import Batch, Commits, Position, SharedStore, StoreError
from moorage_reconciler.store.lease import Lease
from moorage_reconciler.store.line import Line
from moorage_reconciler.store.schema import Tables, read_one_state, tables_of

PATIENT_SECONDS = 120
"""How long a load, a migration, a backup or a restore may pause."""

# The pool logs a traceback for a connection that dies as it is returned, and then drops it.
# The next statement says in one line that the database is away.
logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)

_INTO_COMMIT_LOG = "INSERT INTO {prefix}commit_log VALUES {}"
_AMONG_KEYS = {"postgresql": ("= ANY(%s)", 20_000), "mysql": ("IN %s", 400)}
"""With how many a query takes. MariaDB's fit the smallest max_allowed_packet that is accepted."""


@dataclass(frozen=True)
class _StoredState:
    connection: Connection
    position: Position

    def load(self, table: str) -> Iterator[str]:
        return records.load(self.connection, table)

    def bodies(self, table: str, keys: Collection[str]) -> Iterator[str]:
        """The keys are one parameter, since binding each would take longer than reading it."""
        among, most = _AMONG_KEYS[self.connection.dialect.name]
        name, ordered = tables_of(self.connection).records.name, sorted(keys)
        query = f"SELECT body FROM {name} WHERE kind = %s AND {name}.key {among}"
        for start in range(0, len(ordered), most):
            found = self.connection.exec_driver_sql(query, (table, ordered[start : start + most]))
            yield from found.scalars().all()

    def totals(self) -> dict[str, int]:
        kind = tables_of(self.connection).records.c.kind
        rows = self.connection.execute(select(kind, func.count()).group_by(kind))
        return {name.decode() if isinstance(name, bytes) else name: count for name, count in rows}


class SharedDatabase(sql.Database, SharedStore):
    def __init__(self, lease: Lease, tail: Line, tables: Tables) -> None:
        self.lease = lease
        self._tail = tail
        self._reader = commit_log.Reader(tail, tables)
        self._writer = commit_log.Writer(Position(0, 0), 0)

    @abstractmethod
    def _patiently(self) -> contextlib.AbstractContextManager[Connection]:
        """A transaction that may pause for PATIENT_SECONDS."""

    @abstractmethod
    def _migrate(self) -> None: ...

    def close(self) -> None:
        self.lease.close()
        self._tail.close()
        self._engine.dispose()

    def look_at_lease(self) -> bool:
        """Whether it may be taken."""
        with sql.translated(self.shown):
            return self.lease.look()

    def try_to_lead(self) -> bool:
        if not self.look_at_lease():
            return False
        with sql.translated(self.shown):
            with self._engine.connect() as connection:
                revisions.check_usable(connection, self.shown)
            if not self.lease.take():
                return False
            # Only the leader migrates, so an older reconciler never has its schema changed.
            with self._engine.connect() as connection:
                revision = revisions.revision_of(connection)
            if revision != revisions.HEAD:
                self._migrate()
            self._find_head()
            return True

    def leads(self) -> bool:
        return self.lease.is_held()

    def is_certain(self) -> bool:
        return self.lease.is_certain()

    def confirm(self) -> None:
        with sql.translated(self.shown):
            self.lease.confirm()

    def fence(self) -> None:
        with sql.translated(self.shown):
            self.lease.fence()
            self._find_head()

    @property
    def head(self) -> Position:
        return self._writer.head

    def load(self, table: str) -> Iterator[str]:
        with sql.translated(self.shown), self._patiently() as connection:
            yield from records.load(connection, table)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[_StoredState]:
        with sql.translated(self.shown), self._patiently() as connection:
            read_one_state(connection)
            if (found := revisions.check_usable(connection, self.shown)) != revisions.HEAD:
                raise StoreError(
                    f"{self.shown} has schema {found}, which this release can neither follow nor "
                    "upgrade while an older reconciler is active"
                )
            yield _StoredState(connection, commit_log.head_of(connection))

    def commits_after(self, position: Position) -> Commits | None:
        with sql.translated(self.shown):
            return self._reader.after(position)

    def commit(self, batch: Batch) -> None:
        entry = self._writer.entry_for(batch.records, self.least_logged)
        self.attempted = entry.end
        self._commit(batch, entry)
        self._writer.head = entry.end

    def _commit(self, batch: Batch, entry: commit_log.Entry) -> None:
        with self.transaction() as connection:
            sql.write_batch(connection, batch)
            records.insert_rows(connection, _INTO_COMMIT_LOG, entry.rows)
            if entry.expired is not None:
                log = tables_of(connection).commit_log
                connection.execute(delete(log).where(log.c.position < entry.expired))

    @contextlib.contextmanager
    def transaction(self, *, long: bool = False) -> Iterator[Connection]:
        begin = self._patiently if long else self._engine.begin
        with sql.translated(self.shown), begin() as connection:
            self.lease.check(connection)
            yield connection

    def _find_head(self) -> None:
        with self._engine.connect() as connection:
            head, tail = commit_log.head_of(connection), commit_log.tail_of(connection)
        self._writer = commit_log.Writer(head, tail)
