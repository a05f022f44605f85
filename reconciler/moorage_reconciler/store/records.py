"""Reading and writing records: in place, or as recent changes that are folded in later.

SQLite logs a whole page for each row that it changes in place, and claims touch rows far apart.
Appending them to `recent_changes` fills a few neighbouring pages instead.
"""

from collections.abc import Iterator, Mapping

from sqlalchemy import Connection, delete, func, select, text

from moorage_reconciler.store.schema import recent_changes, records
from moorage_reconciler.store.statements import delete_records, insert_triples

Changed = Mapping[tuple[str, str], str | None]

_INTO_RECORDS = (
    "INSERT INTO records (kind, key, body) {} "
    "ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body"
)
_UPSERT = _INTO_RECORDS.format("VALUES {}")
_APPEND = "INSERT INTO recent_changes (kind, key, body) VALUES {}"
_NEWEST = (
    "recent_changes WHERE number IN (SELECT max(number) FROM recent_changes GROUP BY kind, key)"
)
_FOLD = (
    f"DELETE FROM records WHERE (kind, key) IN (SELECT kind, key FROM {_NEWEST} AND body IS NULL)",
    _INTO_RECORDS.format(
        f"SELECT kind, key, body FROM {_NEWEST} AND body IS NOT NULL ORDER BY kind, key"
    ),
)


def load(connection: Connection, kind: str) -> Iterator[str]:
    """In one statement, so that it sees one state."""
    recent = recent_changes.c
    newest = select(func.max(recent.number)).where(recent.kind == kind).group_by(recent.key)
    changed = select(recent.body).where(recent.number.in_(newest), recent.body.is_not(None))
    unchanged = select(records.c.body).where(
        records.c.kind == kind, records.c.key.not_in(select(recent.key).where(recent.kind == kind))
    )
    bodies = connection.scalars(unchanged.union_all(changed), execution_options={"yield_per": 2000})
    for many in bodies.partitions():
        yield from many


def write_in_place(connection: Connection, changed: Changed) -> None:
    """Only while there are no recent changes, which would hide these."""
    upserts: list[object] = []
    deletions: dict[str, list[str]] = {}
    for (kind, key), body in changed.items():
        if body is None:
            deletions.setdefault(kind, []).append(key)
        else:
            upserts += (kind, key, body)
    insert_triples(connection, _UPSERT, upserts)
    for kind, keys in deletions.items():
        delete_records(connection, kind, keys)


def append(connection: Connection, changed: Changed) -> None:
    values: list[object] = []
    for (kind, key), body in changed.items():
        values += (kind, key, body)
    insert_triples(connection, _APPEND, values)


def count_recent(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(recent_changes)) or 0


def fold(connection: Connection) -> None:
    """Put the recent changes in place. What `load` gives stays the same."""
    for statement in _FOLD:
        connection.execute(text(statement))
    connection.execute(delete(recent_changes))
