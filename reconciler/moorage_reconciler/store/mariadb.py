"""A ledger in MariaDB or MySQL, alone or in a Galera cluster, beside any other program's tables.

Galera's locks stay on the node that took them, and transactions on two nodes clash only if both
write the same row. So every commit writes the row of `fence`, as a takeover does, and the cluster
lets at most one of them through. Beats write only `lease`, so they never clash with a commit.
"""

import configparser
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pymysql
import structlog
from pymysql.constants import CLIENT, ER
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Engine,
    Integer,
    create_engine,
    insert,
    inspect,
    select,
    update,
)
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.schema import CreateIndex, CreateTable

from moorage_common.errors import ConfigError
from moorage_reconciler.store import revisions, sql
from moorage_reconciler.store.base import StoreError
from moorage_reconciler.store.lease import TRUSTED_SECONDS, Lease
from moorage_reconciler.store.line import Line
from moorage_reconciler.store.mariadb_url import MariadbUrl
from moorage_reconciler.store.schema import Tables
from moorage_reconciler.store.shared import PATIENT_SECONDS, SharedDatabase

TABLES = Tables("moorage_")
_FENCE = TABLES.add(
    "fence",
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("epoch", BigInteger, nullable=False),
    Column("commits", BigInteger, nullable=False),
)
_SMALLEST_PACKET = 4 << 20
_TRIES = 5
_LOST_A_RACE = (ER.LOCK_DEADLOCK, ER.CHECKREAD)  # Either has rolled the transaction back.
_SETTINGS = (
    "SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog, @@max_allowed_packet"
)
_READ_ONLY = "SELECT @@read_only"
_OFFERED = "SHOW VARIABLES WHERE Variable_name IN ('idle_transaction_timeout', 'wsrep_on')"

log = structlog.get_logger()


def mariadb_engine(url: MariadbUrl, patience: int = PATIENT_SECONDS) -> Engine:
    """Either side gives up on a transaction in which the other has been silent for long."""
    waits = {"connect_timeout": 5, "read_timeout": 2 * patience, "write_timeout": 2 * patience}
    fixed = {"charset": "utf8mb4", "client_flag": CLIENT.FOUND_ROWS}
    arguments = {"program_name": "moorage", **waits, **url.arguments, **fixed}

    def connect(record: ConnectionPoolEntry) -> Any:
        try:
            connection = pymysql.connect(**arguments)
        except (OSError, ValueError, RuntimeError, configparser.Error) as error:
            # A bad certificate or option file. The parser would quote a line, password and all.
            cause = "cannot be parsed" if isinstance(error, configparser.Error) else error
            raise pymysql.OperationalError(0, f"a file or login in the URL: {cause}") from None
        with connection.cursor() as cursor:
            cursor.execute(_OFFERED)
            offered = dict(cursor.fetchall())
            cursor.execute(_session(patience, offered))
        record.info["galera"] = offered.get("wsrep_on") == "ON"
        return connection

    return create_engine(
        "mysql+pymysql://",
        creator=connect,
        isolation_level="REPEATABLE READ",
        # Servers and proxies close idle connections, and a failed commit costs a reload.
        pool_pre_ping=True,
        pool_use_lifo=True,
        execution_options={"tables": TABLES},
    )


def _session(patience: int, offered: dict[str, str]) -> str:
    # MySQL cannot tell an idle transaction from an idle connection, so there both are ended.
    idle = "idle_transaction_timeout" if "idle_transaction_timeout" in offered else "wait_timeout"
    waits = (idle, "net_read_timeout", "net_write_timeout", "innodb_lock_wait_timeout")
    settings: dict[str, object] = dict.fromkeys(waits, patience)
    # A server's own defaults could cut a value or a load short, without an error.
    settings["sql_mode"] = "'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'"
    settings["sql_select_limit"] = 2**64 - 1
    settings["sql_safe_updates"] = 0
    if offered.get("wsrep_on") == "ON":
        settings["wsrep_sync_wait"] = 15  # A node first applies all that the cluster has committed.
    return "SET SESSION " + ", ".join(f"{name} = {value}" for name, value in settings.items())


def check_settings(
    connection: Connection, shown: str, refusal: type[Exception]
) -> tuple[int, str | None]:
    """Gives the largest record that the server takes, and a risk that only Galera may run."""
    flush, binlog, sync_binlog, packet = connection.exec_driver_sql(_SETTINGS).one()
    if packet < _SMALLEST_PACKET:
        raise refusal(f"{shown} has max_allowed_packet={packet}; set it to 16M or more")
    loss, risk = "so a power cut can lose claims that were acknowledged; set it to 1", None
    if flush not in (1, 3):
        raise refusal(f"{shown} has innodb_flush_log_at_trx_commit={flush}, {loss}")
    # With a binary log, 1 leaves the last flush of a commit to that log. 3 does not.
    if binlog and flush == 1 and sync_binlog != 1:
        risk = f"{shown} has a binary log and sync_binlog={sync_binlog}, {loss}"
        if not connection.info["galera"]:
            raise refusal(risk)
    return packet // 2 - 8192, risk  # Escaping can double a record, and it has a key.


@contextlib.contextmanager
def _unless(*codes: int) -> Iterator[None]:
    """Suppress these errors of the server."""
    try:
        yield
    except DBAPIError as error:
        if error.orig is None or error.orig.args[0] not in codes:
            raise


class _LineToPrimary(Line):
    """A primary that is demoted keeps its connections, and then answers as a replica that lags."""

    def _fetch(self, connection: Connection, query: str, values: Sequence[object]) -> Sequence[Any]:
        if connection.info["galera"]:  # Any node waits until it has every commit.
            return super()._fetch(connection, query, values)
        rows = super()._fetch(connection, query.replace("SELECT", f"{_READ_ONLY},", 1), values)
        if (rows or super()._fetch(connection, _READ_ONLY, ()))[0][0] not in (0, "OFF"):
            raise SQLAlchemyError("the server is read_only, as a replica is; name the primary")
        return [row[1:] for row in rows]


class _FencedLease(Lease):
    def _take(self, condition: ColumnElement[bool]) -> int | None:
        for _ in range(_TRIES - 1):
            with _unless(*_LOST_A_RACE):  # With a beat or another taker, on another node.
                return self._take_once(condition)
        return self._take_once(condition)

    def _take_once(self, condition: ColumnElement[bool]) -> int | None:
        with self._engine.begin() as connection:
            if not connection.execute(self._taking(condition)).rowcount:
                return None
            epoch: int = connection.execute(select(self._row.c.epoch)).scalar_one()
            connection.execute(update(_FENCE).values(epoch=epoch))
        return epoch

    def _hold(self, connection: Connection, epoch: int | None) -> bool:
        counting = f"UPDATE {_FENCE.name} SET commits = commits + 1 WHERE id = 0 AND epoch = %s"
        return bool(connection.exec_driver_sql(counting, (epoch,)).rowcount)

    def _lock(self, connection: Connection, id: str) -> None:
        if not connection.info["galera"]:  # No other node would see it.
            connection.exec_driver_sql("SELECT GET_LOCK(%s, 0)", (f"moorage-{id}",))

    def _is_locked(self, line: Line, id: str) -> bool:
        return line.ask("SELECT IS_USED_LOCK(%s)", f"moorage-{id}")[0][0] is not None


class MariadbStore(SharedDatabase):
    def __init__(self, url: MariadbUrl) -> None:
        self.shown = str(url)
        self._engine = mariadb_engine(url, int(TRUSTED_SECONDS))
        self._patient = mariadb_engine(url)
        self._warned = False
        if url.unused:
            log.warning(
                "the database URL has parameters that only Placement uses", names=url.unused
            )
        with sql.translated(self.shown):
            with self._engine.connect() as connection:
                self._check_settings(connection, ConfigError)
                revision = revisions.check_usable(connection, self.shown)
                if revision is None and inspect(connection).has_table("resource_providers"):
                    log.warning("the ledger begins empty; `moorage import` copies Placement's")
            if revision is None:
                self._create()
        lease = _FencedLease(self._engine, TABLES.lease, _LineToPrimary(self._engine))
        super().__init__(lease, _LineToPrimary(self._engine), TABLES)

    def close(self) -> None:
        super().close()
        self._patient.dispose()

    def fence(self) -> None:
        with sql.translated(self.shown), self._engine.connect() as connection:
            self._check_settings(connection, StoreError)
        super().fence()

    @contextlib.contextmanager
    def transaction(self, *, long: bool = False) -> Iterator[Connection]:
        with super().transaction(long=long) as connection:
            # They are the whole server's, and can change under a session.
            self._check_settings(connection, StoreError)
            yield connection

    def _patiently(self) -> contextlib.AbstractContextManager[Connection]:
        self._patient.dispose()  # A kept connection would wait long for a server that has gone.
        return self._patient.begin()

    def _migrate(self) -> None:
        with self.transaction(long=True) as connection:
            revisions.upgrade(connection, self.shown)

    def _create(self) -> None:
        """DDL commits by itself, so a ledger begins with its first rows. Of two, one gets there."""
        for _ in range(_TRIES):
            with _unless(ER.DUP_ENTRY, *_LOST_A_RACE), self._patient.begin() as connection:
                for table in TABLES.metadata.sorted_tables:
                    connection.execute(CreateTable(table, if_not_exists=True))
                    for index in table.indexes:
                        with _unless(ER.DUP_KEYNAME):  # MySQL has no IF NOT EXISTS for an index.
                            connection.execute(CreateIndex(index))
                connection.execute(insert(_FENCE).values(id=0, epoch=0, commits=0))
                revisions.write_first_rows(connection)
            with self._patient.connect() as connection:
                if revisions.check_usable(connection, self.shown):
                    return
        raise revisions.WrongSchema(
            f"{self.shown} has Moorage's tables, but {TABLES.version.name} is empty; drop the "
            f"tables named {TABLES.prefix}*, and restore a backup"
        )

    def _check_settings(self, connection: Connection, refusal: type[Exception]) -> None:
        self.largest_record, risk = check_settings(connection, self.shown, refusal)
        if risk and not self._warned:
            self._warned = True
            log.warning("a claim is safe only while a Galera node keeps its power", cause=risk)
