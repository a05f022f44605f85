"""Folding SQLite's recent changes a slice at a time, so that no commit takes long."""

from sqlalchemy import Connection, delete

from moorage_reconciler.store import records
from moorage_reconciler.store.schema import OWN_DATABASE

MOST_RECENT_CHANGES = 24_000
SMALLEST_SLICE = 1000
_FOLDED_FOR_EACH_NEW = 4

_RECENT = OWN_DATABASE.recent_changes


class Folding:
    """A slice holds neighbouring keys, so the more changes have gathered, the more share a page.

    They go on overriding `records` until the last slice is in place, so a fold may stop anywhere.
    It must then begin again, as it must after a transaction that may have failed.
    """

    def __init__(self, connection: Connection) -> None:
        self._new = records.count_recent(connection)
        """The changes that no fold has taken on."""
        self._left: list[int] = []
        self._last = 0
        self._owed = 0

    def note(self, appended: int) -> None:
        self._new += appended
        self._owed += _FOLDED_FOR_EACH_NEW * appended if self._left else 0

    @property
    def is_due(self) -> bool:
        return self._owed >= SMALLEST_SLICE if self._left else self._new > MOST_RECENT_CHANGES

    def go_on(self, connection: Connection) -> None:
        if not self._left:
            self._left = records.to_fold(connection)
            self._owed = _FOLDED_FOR_EACH_NEW * (self._new - MOST_RECENT_CHANGES)
            self._last, self._new = max(self._left, default=0), 0
        records.put_in_place(connection, self._left[: self._owed])
        self._left, self._owed = self._left[self._owed :], 0
        if not self._left:
            connection.execute(delete(_RECENT).where(_RECENT.c.number <= self._last))
