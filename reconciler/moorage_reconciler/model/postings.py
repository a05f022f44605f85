"""An index's contents: for each value, the keys of the records that have it, oldest first."""

from collections.abc import Iterable
from typing import TypeVar

from moorage_reconciler.model.table import Index

R = TypeVar("R")

Posted = dict[str, tuple[str, ...] | dict[str, None]]
"""Most values have a few keys, which take a quarter of the room in a tuple."""

_MOST_IN_A_TUPLE = 32


def post(index: Index[R], posted: Posted, records: Iterable[R]) -> None:
    """None of the records is posted yet."""
    values_of, key_of = index.values, index.table.key
    for record in records:
        for value in values_of(record):
            _add(posted, value, key_of(record))


def repost(index: Index[R], posted: Posted, key: str, old: R | None, new: R | None) -> None:
    before = () if old is None else index.values(old)
    after = () if new is None else index.values(new)
    if before == after:
        return
    had = set(before)
    for value in had.difference(after):
        keys = posted[value]
        if len(keys) == 1:
            del posted[value]
        elif isinstance(keys, dict):
            del keys[key]
        else:
            at = keys.index(key)
            posted[value] = keys[:at] + keys[at + 1 :]
    for value in after:
        if value not in had:
            _add(posted, value, key)


def _add(posted: Posted, value: str, key: str) -> None:
    keys = posted.get(value, ())
    if isinstance(keys, dict):
        keys[key] = None
    elif not keys or keys[-1] != key:  # A record may give a value twice.
        keys += (key,)
        posted[value] = keys if len(keys) <= _MOST_IN_A_TUPLE else dict.fromkeys(keys)
