"""Statements on many rows at once, in the driver's own SQL.

The driver retakes the GIL for each statement, and while the event loop is busy that wait costs far
more than a row.
"""

import functools
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

_ROWS_PER_STATEMENT = 128


def insert_triples(connection: Connection, statement: str, values: Sequence[object]) -> None:
    """`statement` has `{}` where the rows go, and `values` has three for each."""
    for chunk in _chunks(values, 3 * _ROWS_PER_STATEMENT):
        connection.exec_driver_sql(
            _with_rows(statement, _marker(connection), len(chunk) // 3), chunk
        )


def delete_records(connection: Connection, kind: str, keys: Sequence[str]) -> None:
    for chunk in _chunks(keys, _ROWS_PER_STATEMENT):
        connection.exec_driver_sql(_delete(_marker(connection), len(chunk)), (kind, *chunk))


def _chunks(values: Sequence[object], size: int) -> Iterator[tuple[object, ...]]:
    return (tuple(values[start : start + size]) for start in range(0, len(values), size))


def _marker(connection: Connection) -> str:
    return "?" if connection.dialect.paramstyle == "qmark" else "%s"


@functools.cache
def _with_rows(statement: str, marker: str, rows: int) -> str:
    return statement.format(",".join([f"({marker},{marker},{marker})"] * rows))


@functools.cache
def _delete(marker: str, rows: int) -> str:
    return f"DELETE FROM records WHERE kind = {marker} AND key IN ({','.join([marker] * rows)})"
