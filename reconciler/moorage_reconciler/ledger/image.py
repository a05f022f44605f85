"""An image of a large fleet in a file, from which a restart is quick.

It is only a cache. The database tells whether it vouches for the image and which records have
changed since, and those are read from the database. Usage is summed afresh.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import structlog

from moorage_reconciler.ledger import codec, loading
from moorage_reconciler.ledger.image_file import Part, UnusableImage, read_parts, read_token
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.table import Changes, Table
from moorage_reconciler.model.unbooked import UNBOOKED
from moorage_reconciler.store.base import RecordReader

_FEW_CHANGES = 10_000
_UNKNOWN = "it is too old, or not of this database"

log = structlog.get_logger()


class ImageHistory(Protocol):
    """What has become of a database since it was as the image with some token has it."""

    def count_since(self, token: str) -> int | None:
        """About how many changes. None unless it vouches for that image."""

    def keys_since(self, token: str) -> dict[str, set[str]] | None: ...

    def bodies(self, kind: str, keys: Collection[str]) -> Iterator[str]: ...

    def totals(self) -> Mapping[str, int] | None:
        """How many records of each kind it has now, if some changes may have gone unnoted."""


def load(
    path: Path, store: RecordReader, history: ImageHistory, tables: Collection[Table[Any]]
) -> Changes:
    """What `loading.load` gives."""
    try:
        with path.open("rb") as file:
            return _load(file, store, history, tables)
    except FileNotFoundError:
        pass
    except (OSError, UnusableImage, loading.DamagedLedger) as error:
        log.info("loading without the image", path=str(path), cause=str(error))
        with contextlib.suppress(OSError):
            path.unlink()
    return loading.load(store, tables)


def _load(
    file: BinaryIO, store: RecordReader, history: ImageHistory, tables: Collection[Table[Any]]
) -> Changes:
    token = read_token(file, tables)
    if (changes := history.count_since(token)) is None:
        raise UnusableImage(_UNKNOWN)
    with ThreadPoolExecutor(1) as beside:  # The database counts while the file is read.
        counting = beside.submit(history.totals)
        known = _records_in(read_parts(file), tables)
    if changes > max(_FEW_CHANGES, sum(map(len, known.values()))):
        raise UnusableImage("too much has changed since, as after a restore")
    if (keys := history.keys_since(token)) is None:
        raise UnusableImage(_UNKNOWN)
    changed = _Changed(store, history, keys)
    for table, records in known.items():
        for key in changed.keys.get(table.name, ()):
            records.pop(key, None)
    loaded = loading.load(changed, tables, known)
    totals = counting.result()
    for table in tables:
        if totals is not None and len(loaded[table]) != totals.get(table.name, 0):
            raise UnusableImage(f"a {table.name} was added or removed, but not by a reconciler")
    return loaded


def _records_in(parts: Iterable[Part], tables: Collection[Table[Any]]) -> Changes:
    known: Changes = {table: {} for table in tables}
    for part in parts:
        for table, records in known.items():
            found = part.get(table.name, ())
            records.update(zip(map(table.key, found), found, strict=True))
    return known


class _Changed:
    """The part of the database that the image may lack."""

    def __init__(
        self, store: RecordReader, history: ImageHistory, keys: dict[str, set[str]]
    ) -> None:
        self._store, self._history, self.keys = store, history, keys
        providers = keys.get(PROVIDERS.name, set()) | keys.get(codec.STAMP, set())
        keys[PROVIDERS.name] = keys[codec.STAMP] = providers

    def load(self, table: str) -> Iterator[str]:
        if table == UNBOOKED.name:
            return self._store.load(table)
        return self._history.bodies(table, self.keys.get(table, ()))
