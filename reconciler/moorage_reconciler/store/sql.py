"""What every engine's store does alike, and what each must add."""

import contextlib
import sqlite3
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Engine, delete, select
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from moorage_reconciler.store import records
from moorage_reconciler.store.base import Batch, LogRow, Store, StoreError
from moorage_reconciler.store.schema import Tables, tables_of

INTO_ENTRIES = "INSERT INTO {prefix}log_entries (log, number, body) VALUES {}"
_INTO_SUBJECTS = "INSERT INTO {prefix}log_subjects (log, subject, number) VALUES {}"
_NUMBER = "SELECT {}(number) FROM {{prefix}}log_entries WHERE log = {{}}"
MOST_TRIMMED = 500
"""Entries that one commit drops from a log. Every claim waits for that commit."""


@contextlib.contextmanager
def translated(shown: str) -> Iterator[None]:
    """Raise StoreError with the driver's own words, and without the statement's data."""
    try:
        yield
    except (SQLAlchemyError, sqlite3.Error) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise StoreError(f"{shown}: {' '.join(str(cause).split())}") from error


class Database(Store, ABC):
    """A store that several reconcilers may have open."""

    shown: str
    """Its name in messages, without a password."""
    largest_record = sys.maxsize
    _engine: Engine

    @abstractmethod
    def try_to_lead(self) -> bool:
        """Become the active reconciler if no other is. A standby calls this again and again."""

    @abstractmethod
    def transaction(self, *, long: bool = False) -> contextlib.AbstractContextManager[Connection]:
        """For the leader to write in. A server soon ends one that pauses, unless it is `long`."""

    @abstractmethod
    def close(self) -> None: ...

    def commit(self, batch: Batch) -> None:
        with self.transaction() as connection:
            write_batch(connection, batch)

    def read_log(
        self, log: str, subjects: Sequence[str], limit: int | None, before: int | None
    ) -> list[tuple[int, str]]:
        with translated(self.shown), self._engine.connect() as connection:
            tables = tables_of(connection)
            entries = tables.log_entries.c
            query = select(entries.number, entries.body).where(entries.log == log)
            for subject in map(_storable, subjects):
                query = query.where(entries.number.in_(self._numbers_about(tables, log, subject)))
            if before is not None:
                query = query.where(entries.number < before)
            rows = connection.execute(query.order_by(entries.number.desc()).limit(limit))
            return [(number, body) for number, body in rows]

    def _numbers_about(self, tables: Tables, log: str, subject: str) -> Any:
        """A query for the numbers of the entries that have this subject."""
        subjects = tables.log_subjects.c
        return select(subjects.number).where(subjects.log == log, subjects.subject == subject)


def write_batch(connection: Connection, batch: Batch) -> None:
    """In place."""
    records.write_in_place(connection, batch.records)
    entries, subjects = numbered(batch.appended, lambda log: _number(connection, log, "max"))
    records.insert_rows(connection, INTO_ENTRIES, entries)
    records.insert_rows(connection, _INTO_SUBJECTS, subjects)
    trim_logs(connection, batch.trimmed)


def numbered(
    rows: Sequence[LogRow], last_of: Callable[[str], int]
) -> tuple[list[tuple[str, int, str]], list[tuple[str, str, int]]]:
    """The rows of `log_entries`, and those of `log_subjects`."""
    last = {log: last_of(log) for log in {row.log for row in rows}}
    entries, subjects = [], []
    for log, about, body in rows:
        last[log] = number = last[log] + 1
        entries.append((log, number, body))
        for subject in set(map(_storable, about)):
            subjects.append((log, subject, number))
    return entries, subjects


def trim_logs(connection: Connection, trimmed: Mapping[str, int]) -> None:
    for log, keep in trimmed.items():
        first = _number(connection, log, "min")
        end = min(_number(connection, log, "max") - keep + 1, first + MOST_TRIMMED)
        for table in (tables_of(connection).log_subjects, tables_of(connection).log_entries):
            dropped = table.c.number.between(first, end - 1)
            connection.execute(delete(table).where(table.c.log == log, dropped))


def _storable(subject: str) -> str:
    return subject.encode(errors="replace").replace(b"\0", b"?")[:1024].decode(errors="ignore")


def _number(connection: Connection, log: str, extreme: str) -> int:
    return int(records.scalar(connection, _NUMBER.format(extreme), log) or 0)
