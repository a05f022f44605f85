"""Folding SQLite's recent changes in slices so thin that one fits between two commits."""

from moorage_reconciler.store.records import RecentChanges, Slice

MOST_RECENT_CHANGES = 24_000
SMALLEST_SLICE = 112
_DROPPED_FOR_ONE_PLACED = 16
_HASTE = 1.3
"""A fold is over before the next is due."""


def is_overdue(recent_changes: int) -> bool:
    """More than gather while folds run to their end. A restart makes one begin again."""
    return recent_changes > 3 * MOST_RECENT_CHANGES


class Fold:
    """A slice holds neighbouring keys, so the more changes have gathered, the more share a page.

    They go on overriding `records` until all are in place, and are then dropped oldest first. So
    a fold may stop anywhere. It must then begin again, as after a transaction that may have failed.
    """

    def __init__(self, survey: RecentChanges) -> None:
        self._to_place = survey.newest
        self._to_drop = range(survey.oldest, max(survey.newest, default=0) + 1)
        work = len(self._to_place) + len(self._to_drop) / _DROPPED_FOR_ONE_PLACED
        self._pace = _HASTE * work / MOST_RECENT_CHANGES
        self._placed, self._owed = 0, 0.0

    @property
    def is_over(self) -> bool:
        return not self._to_drop

    def slice_after(self, appended: int) -> Slice | None:
        """It keeps pace with the commits, so that the recent changes stay few."""
        self._owed += self._pace * appended
        if self._owed < SMALLEST_SLICE:
            return None
        count, self._owed = int(self._owed), 0.0
        numbers = self._to_place[self._placed : self._placed + count]
        self._placed += len(numbers)
        dropped = self._to_drop[: (count - len(numbers)) * _DROPPED_FOR_ONE_PLACED]
        self._to_drop = self._to_drop[len(dropped) :]
        return Slice(numbers, dropped.stop)
