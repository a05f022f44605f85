"""An index's contents: for each value, the keys of the records that have it, oldest first."""

from collections.abc import Iterable
from typing import TypeVar

from moorage_reconciler.model.table import Index

R = TypeVar("R")

Posted = dict[str, tuple[str, ...] | dict[str, None]]
"""Most values have a few keys, which take a quarter of the room in a tuple."""
Edit = tuple[str, R | None, R | None]
"""A key, and its record before and after."""

_MOST_IN_A_TUPLE = 32


def post(index: Index[R], posted: Posted, records: Iterable[R]) -> None:
    """A record that is posted already may then be there twice."""
    values_of, key_of = index.values, index.table.key
    for record in records:
        for value in values_of(record):
            _add(posted, value, key_of(record))


def repost(index: Index[R], posted: Posted, edits: Iterable[Edit[R]]) -> None:
    values_of = index.values
    for key, old, new in edits:
        after = () if new is None else values_of(new)
        if old is None:
            for value in after:
                _add(posted, value, key)
        elif (before := values_of(old)) != after:
            had = set(before)
            for value in had.difference(after):
                _remove(posted, value, key)
            for value in after:
                if value not in had:
                    _add(posted, value, key)


def _remove(posted: Posted, value: str, key: str) -> None:
    keys = posted[value]
    if len(keys) == 1:
        del posted[value]
    elif isinstance(keys, dict):
        del keys[key]
    else:
        at = keys.index(key)
        posted[value] = keys[:at] + keys[at + 1 :]


def _add(posted: Posted, value: str, key: str) -> None:
    keys = posted.get(value, ())
    if isinstance(keys, dict):
        keys[key] = None
    elif not keys or keys[-1] != key:  # A record may give a value twice.
        keys += (key,)
        posted[value] = keys if len(keys) <= _MOST_IN_A_TUPLE else dict.fromkeys(keys)
