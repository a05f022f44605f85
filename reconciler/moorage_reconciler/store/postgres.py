"""A ledger in PostgreSQL."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, create_engine, event, exists, select

from moorage_common.errors import ConfigError
from moorage_reconciler.store import commit_log, revisions, schema, sql
from moorage_reconciler.store.base import Batch
from moorage_reconciler.store.lease import TRUSTED_SECONDS, Lease
from moorage_reconciler.store.line import Line
from moorage_reconciler.store.postgres_url import PostgresUrl
from moorage_reconciler.store.shared import PATIENT_SECONDS, SharedDatabase

_SCHEMA_LOCK = 0x6D6F6F72
# A peer that is gone must show as an error in seconds. The URL may override any of these.
_CONNECTION_DEFAULTS = {
    "application_name": "moorage",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "keepalives_count": "5",
    "tcp_user_timeout": "10000",
}
# A machine that dies in the middle of a statement leaves a transaction that no timeout ends.
_END_STUCK_TRANSACTIONS = f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE relation = 'lease'::regclass AND mode IN ('RowShareLock', 'RowExclusiveLock')
    AND datname = current_database() AND usename = current_user
    AND xact_start < now() - interval '{TRUSTED_SECONDS:g} seconds'
"""
_HOLD = "SELECT 1 FROM lease WHERE epoch = %s FOR KEY SHARE"  # Beats leave the key be.
# The log's line lists the records, so they are sent only once.
_COMMIT_AT_ONCE = f"""
    WITH held AS ({_HOLD}),
    logged AS (INSERT INTO commit_log SELECT %s, %s, %s FROM held RETURNING body),
    put AS (
        INSERT INTO records (kind, key, body)
        SELECT item ->> 0, item ->> 1, item ->> 2
        FROM logged, json_array_elements(logged.body::json) AS item
        ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body)
    SELECT 1 FROM held
"""


def postgres_engine(parameters: Mapping[str, str]) -> Engine:
    engine = create_engine(
        "postgresql+psycopg://", connect_args={**_CONNECTION_DEFAULTS, **parameters}
    )

    @event.listens_for(engine, "connect")
    def insist_on_durability(connection: Any, _record: object) -> None:
        connection.execute(
            "SELECT set_config('synchronous_commit', 'on', false) "
            "WHERE current_setting('synchronous_commit') = 'off'"
        )
        connection.commit()

    return engine


def _end_frozen_transactions(connection: Any, _record: object) -> None:
    """A reconciler that is frozen inside a transaction would keep the lease's row locked."""
    connection.execute(f"SET idle_in_transaction_session_timeout = '{TRUSTED_SECONDS:g}s'")
    connection.commit()


def check_encoding(connection: Connection, shown: str) -> None:
    """SQL_ASCII converts nothing, so it keeps our UTF-8 as it is. The rest lack characters."""
    encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ConfigError(
            f"{shown} has the encoding {encoding}, which cannot hold every name; make a database "
            "with `createdb --encoding UTF8 --locale C --template template0 NAME`, and move a "
            "ledger there with `moorage db backup` and `moorage db restore`"
        )


class _LockedLease(Lease):
    def _take(self, condition: ColumnElement[bool]) -> int | None:
        with self._engine.begin() as connection:
            if connection.scalar(select(exists().where(condition))):
                connection.exec_driver_sql(_END_STUCK_TRANSACTIONS)
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{TRUSTED_SECONDS:g}s'")
            taking = self._taking(condition).returning(self._row.c.epoch)
            epoch: int | None = connection.scalar(taking)
        return epoch

    def _hold(self, connection: Connection, epoch: int | None) -> bool:
        return connection.exec_driver_sql(_HOLD, (epoch,)).first() is not None

    def _lock(self, connection: Connection, id: str) -> None:
        # Shared, so that it does not wait for an earlier session of ours that the server still has.
        connection.exec_driver_sql("SELECT pg_advisory_lock_shared(%s)", (_lock_key(id),))

    def _is_locked(self, line: Line, id: str) -> bool:
        return not line.ask("SELECT pg_try_advisory_xact_lock(%s)", _lock_key(id))[0][0]


def _lock_key(id: str) -> int:
    return int(id[:15], 16)


def _by_index_only(connection: Connection) -> None:
    """A plan that was made while the log was short would go on reading all of it."""
    connection.exec_driver_sql("SET enable_seqscan = off")


class PostgresStore(SharedDatabase):
    def __init__(self, url: PostgresUrl) -> None:
        self.shown = shown = str(url)
        self._engine = postgres_engine(url.for_writing())
        event.listen(self._engine, "connect", _end_frozen_transactions)
        with sql.translated(shown):
            with self._engine.connect() as connection:
                check_encoding(connection, shown)
                is_new = revisions.revision_of(connection) is None
            if is_new:  # Another may be creating it right now.
                self._migrate()
            with self._engine.connect() as connection:
                revisions.check_usable(connection, shown)
        tables, tail = schema.OWN_DATABASE, Line(self._engine, _by_index_only)
        super().__init__(_LockedLease(self._engine, tables.lease, Line(self._engine)), tail, tables)

    def _commit(self, batch: Batch, entry: commit_log.Entry) -> None:
        """A batch of claims takes one round trip instead of five."""
        only_puts = not (batch.appended or batch.trimmed or None in batch.records.values())
        if not (only_puts and len(entry.rows) == 1 and entry.expired is None):
            super()._commit(batch, entry)
            return

        def commit(epoch: int | None) -> bool:
            found = connection.exec_driver_sql(_COMMIT_AT_ONCE, (epoch, *entry.rows[0]))
            return found.first() is not None

        with sql.translated(self.shown), self._engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            self.lease.check_by(commit)

    @contextlib.contextmanager
    def _patiently(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            connection.exec_driver_sql(
                f"SET LOCAL idle_in_transaction_session_timeout = '{PATIENT_SECONDS}s'"
            )
            yield connection

    def _migrate(self) -> None:
        with self._patiently() as connection:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
            revisions.upgrade(connection, self.shown)
