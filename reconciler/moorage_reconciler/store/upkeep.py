"""What an SQLite file needs besides commits, done so that they seldom wait for it."""

import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

import structlog
from sqlalchemy import Connection

from moorage_reconciler.store import folding, records
from moorage_reconciler.store.schema import read_one_state

_ROWS_BETWEEN_CHECKPOINTS = 8000
_CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"

log = structlog.get_logger()


class Upkeep:
    """Reading and copying run beside the commits. What writes runs while the next batch gathers."""

    def __init__(
        self, reading: Callable[[], AbstractContextManager[Connection]], descriptor: int
    ) -> None:
        """The `descriptor` is of the database's file."""
        self._reading, self._descriptor = reading, descriptor
        self._beside = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._between = ThreadPoolExecutor(1, thread_name_prefix="fold")
        self._under_way: Future[None] | None = None
        self._unfolded: int | None = None
        """The recent changes that no fold has taken on, once they have been counted."""
        self._survey: Future[records.RecentChanges] | None = None
        self._fold: folding.Fold | None = None
        self._uncopied = 0
        self._copying: Future[None] | None = None

    def close(self) -> None:
        self._between.shutdown()
        self._beside.shutdown()

    def give_way(self) -> bool:
        """Wait until the writer's connection is free. False if it has failed."""
        under_way, self._under_way = self._under_way, None
        try:
            if under_way:
                under_way.result()
        except Exception as error:  # SQLite's lack of memory is a MemoryError.
            self._give_up(error)
            return False
        return True

    def start_over(self) -> None:
        """The recent changes may have been folded, or a transaction may have failed."""
        self._unfolded = self._survey = self._fold = None

    def after(self, writer: sqlite3.Connection, appended: int) -> None:
        """A commit. That is durable, so nothing here may fail it."""
        try:
            due, is_copied = self._slice_after(writer, appended), self._is_copied_after(appended)
            if due or is_copied:
                self._under_way = self._between.submit(_write, writer, due, is_copied)
        except Exception as error:
            self._give_up(error)

    def _slice_after(self, writer: sqlite3.Connection, appended: int) -> records.Slice | None:
        if self._unfolded is None:
            self._unfolded = records.count_recent(writer)
        else:
            self._unfolded += appended
        if self._fold and not self._fold.is_over:
            return self._fold.slice_after(appended)
        if self._survey is None:
            if self._unfolded > folding.MOST_RECENT_CHANGES:
                self._survey, self._unfolded = self._beside.submit(self._take_survey), 0
        elif self._survey.done() or self._unfolded > folding.MOST_RECENT_CHANGES / 4:
            records.prepare_to_fold(writer)
            self._fold, self._survey = folding.Fold(self._survey.result()), None
        return None

    def _is_copied_after(self, appended: int) -> bool:
        """SQLite's own checkpoint would hold up a commit for all of its log."""
        self._uncopied += appended
        if self._copying and self._copying.done():
            copying, self._copying = self._copying, None
            copying.result()
            return True
        if self._copying is None and self._uncopied > _ROWS_BETWEEN_CHECKPOINTS:
            self._copying, self._uncopied = self._beside.submit(self._copy), 0
        return False

    def _take_survey(self) -> records.RecentChanges:
        with self._reading() as connection:
            return records.survey(connection)

    def _copy(self) -> None:
        """The second pass is short, and leaves little for the one between two commits.

        Before 3.51.3, SQLite corrupts the file if a commit begins the log again just as a
        checkpoint starts. An open read prevents either the one or the other.
        """
        for _ in range(2):
            with self._reading() as reader, self._reading() as copier:
                read_one_state(reader)
                reader.exec_driver_sql("SELECT count(*) FROM sqlite_master").all()
                copier.exec_driver_sql(_CHECKPOINT).all()
            os.fdatasync(self._descriptor)  # SQLite leaves it to a pass that no commit overtakes.

    def _give_up(self, error: Exception) -> None:
        log.warning("cannot tidy the database; it will be tried again", cause=repr(error))
        self.start_over()


def _write(writer: sqlite3.Connection, due: records.Slice | None, is_copied: bool) -> None:
    if is_copied:  # But for what came meanwhile. With that copied too, the log begins again.
        writer.execute(_CHECKPOINT).fetchall()
    if due:
        records.fold_slice(writer, due)
