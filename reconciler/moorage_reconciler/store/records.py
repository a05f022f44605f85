"""Reading and writing records: in place, or as recent changes that are folded in later.

SQLite logs a whole page for each row that it changes in place, and claims touch rows far apart.
Appending them to `recent_changes` fills a few neighbouring pages instead. The subjects of a log's
entries lie as far apart, and wait there too.
"""

import functools
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, cast

from sqlalchemy import Connection, func, select

from moorage_reconciler.store.schema import tables_of

Changed = Mapping[tuple[str, str], str | None]

SUBJECT_OF = "subject of "
"""With a log's name, a kind of recent change. Its key is a subject, its body an entry's number."""

_ROWS_PER_STATEMENT = 128
_INTO_RECORDS = (
    "INSERT INTO records (kind, key, body) {} "
    "ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body"
)
_UPSERT = _INTO_RECORDS.format("VALUES {}")
_REPLACE = "REPLACE INTO {prefix}records VALUES {}"
_APPEND = "INSERT INTO recent_changes (kind, key, body) VALUES {}"
_DELETE = "DELETE FROM {prefix}records WHERE kind = ? AND {prefix}records.key IN ({})"
_IS_SUBJECT = f"kind GLOB '{SUBJECT_OF}*'"
_LOG = f"substr(kind, {len(SUBJECT_OF) + 1})"
_SURVEY = f"""
    SELECT json_group_array(newest), (SELECT min(number) FROM recent_changes) FROM (
        SELECT max(number) AS newest FROM recent_changes
        GROUP BY kind, key, CASE WHEN {_IS_SUBJECT} THEN number END ORDER BY kind, key)"""
_CHOSEN = "json_each(new.numbers) CROSS JOIN recent_changes AS recent ON recent.number = value"
_PLACE = _INTO_RECORDS.format(
    f"SELECT kind, recent.key, body FROM {_CHOSEN} WHERE body NOT NULL AND NOT {_IS_SUBJECT}"
)
# A slice is one statement, since the driver would wait for the GIL after each of several.
_FOLDER = (
    "CREATE TEMP VIEW IF NOT EXISTS fold (numbers, below) AS SELECT NULL, NULL",
    f"""CREATE TEMP TRIGGER IF NOT EXISTS fold_slice INSTEAD OF INSERT ON fold BEGIN
        DELETE FROM records WHERE (kind, key) IN (
            SELECT kind, recent.key FROM {_CHOSEN} WHERE body IS NULL);
        {_PLACE};
        INSERT OR IGNORE INTO log_subjects (log, subject, number)
            SELECT log, recent.key, entry.number FROM {_CHOSEN} CROSS JOIN log_entries AS entry
            WHERE {_IS_SUBJECT} AND log = {_LOG} AND entry.number = CAST(recent.body AS INTEGER);
        DELETE FROM recent_changes WHERE number < new.below;
    END""",
)
# Before a statement that begins with INSERT, the driver would begin a transaction.
_FOLD = "WITH slice AS (VALUES (?, ?)) INSERT INTO fold SELECT * FROM slice"


class RecentChanges(NamedTuple):
    """By their numbers."""

    newest: list[int]
    """Those that no later one overrides, in the order of their keys."""
    oldest: int


class Slice(NamedTuple):
    """Put these recent changes in place, and then drop those below a number."""

    numbers: Sequence[int]
    below: int


def load(connection: Connection, kind: str) -> Iterator[str]:
    """In one statement, so that it sees one state."""
    records, recent = tables_of(connection).records, tables_of(connection).recent_changes.c
    newest = select(func.max(recent.number)).where(recent.kind == kind).group_by(recent.key)
    changed = select(recent.body).where(recent.number.in_(newest), recent.body.is_not(None))
    unchanged = select(records.c.body).where(
        records.c.kind == kind, records.c.key.not_in(select(recent.key).where(recent.kind == kind))
    )
    query = unchanged.union_all(changed)
    if connection.dialect.name == "sqlite":
        # Its own cursor streams, and takes half the time.
        cursor: Any = connection.execute(query).cursor
        return map(itemgetter(0), cursor)
    bodies = connection.scalars(query, execution_options={"yield_per": 2000})
    return chain.from_iterable(bodies.partitions())


def write_in_place(connection: Connection, changed: Changed) -> None:
    """Only while there are no recent changes, which would hide these."""
    upserts = [(*key, body) for key, body in changed.items() if body is not None]
    insert_rows(connection, _REPLACE if connection.dialect.name == "mysql" else _UPSERT, upserts)
    deleted = [key for key, body in changed.items() if body is None]
    for kind in {kind for kind, _ in deleted}:
        _execute_on_rows(connection, _DELETE, [(key,) for its, key in deleted if its == kind], kind)


def append(
    driver: sqlite3.Connection, rows: Sequence[tuple[Any, Any, Any]], statement: str = _APPEND
) -> None:
    """On sqlite3's own connection. Recent changes are each a kind, a key and a body."""
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        some = rows[start : start + _ROWS_PER_STATEMENT]
        driver.execute(_for_driver(statement, "", "qmark", len(some), 3), tuple(chain(*some)))


def driver_of(connection: Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def count_recent(driver: sqlite3.Connection) -> int:
    return int(driver.execute("SELECT count(*) FROM recent_changes").fetchall()[0][0])


def fold(connection: Connection) -> None:
    """Put the recent changes in place. What `load` gives stays the same."""
    if connection.dialect.name == "sqlite" and (newest := survey(connection).newest):
        # A write, for which the driver begins the transaction if the caller's has not begun.
        connection.exec_driver_sql("DELETE FROM recent_changes WHERE 0")
        prepare_to_fold(driver := driver_of(connection))
        fold_slice(driver, Slice(newest, max(newest) + 1))


def prepare_to_fold(driver: sqlite3.Connection) -> None:
    """It lasts as long as the connection."""
    for statement in _FOLDER:
        driver.execute(statement)


def survey(connection: Connection) -> RecentChanges:
    newest, oldest = connection.exec_driver_sql(_SURVEY).one()
    return RecentChanges(json.loads(newest), oldest or 1)


def fold_slice(driver: sqlite3.Connection, due: Slice) -> None:
    """Outside a transaction, it commits. The subjects of trimmed entries are left out."""
    driver.execute(_FOLD, (json.dumps(due.numbers), due.below))


def insert_rows(connection: Connection, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
    """`statement` has `{prefix}` before a table's name, and `{}` where the rows go."""
    if rows and connection.dialect.name == "mysql":
        # PyMySQL joins the rows into statements of 1 MB, which stay below max_allowed_packet.
        sql = _for_driver(statement, tables_of(connection).prefix, "format", 1, len(rows[0]))
        connection.exec_driver_sql(sql, list(rows))
    else:
        _execute_on_rows(connection, statement, rows)


def scalar(connection: Connection, query: str, value: str) -> Any:
    """`query` has `{prefix}` before a table's name, and `{}` where the value goes."""
    sql = _for_driver(query, tables_of(connection).prefix, connection.dialect.paramstyle, 1, 1)
    return connection.exec_driver_sql(sql, (value,)).scalar()


def _execute_on_rows(
    connection: Connection, statement: str, rows: Sequence[Sequence[object]], *leading: object
) -> None:
    """`statement` has a `?` for each leading value, and then `{}` where the rows go.

    It takes many rows at once. The driver retakes the GIL for each statement, and while the event
    loop is busy that wait costs far more than a row.
    """
    prefix, paramstyle = tables_of(connection).prefix, connection.dialect.paramstyle
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        some = rows[start : start + _ROWS_PER_STATEMENT]
        sql = _for_driver(statement, prefix, paramstyle, len(some), len(some[0]))
        connection.exec_driver_sql(sql, tuple(chain(leading, *some)))


@functools.cache
def _for_driver(statement: str, prefix: str, paramstyle: str, rows: int, columns: int) -> str:
    row = f"({','.join('?' * columns)})"
    sql = statement.format(",".join([row] * rows), prefix=prefix)
    return sql if paramstyle == "qmark" else sql.replace("?", "%s")
