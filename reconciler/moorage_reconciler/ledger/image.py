"""An image of a large fleet beside its SQLite file, from which a restart is quick.

It is only a cache. The database names the image that it vouches for, and the records that have
changed since, and those are read from the database. Usage is summed afresh. On a server, a
standby does this job.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import structlog

from moorage_reconciler.ledger import codec, loading
from moorage_reconciler.ledger.image_file import Part, UnusableImage, read_parts, read_token
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.model.table import Changes, Table
from moorage_reconciler.model.unbooked import UNBOOKED
from moorage_reconciler.store.sqlite import SqliteStore
from moorage_reconciler.store.touched import TouchedRecords

_FEW_CHANGES = 10_000

log = structlog.get_logger()


def load(store: SqliteStore, tables: Collection[Table[Any]]) -> Changes:
    """What `loading.load` gives."""
    try:
        with store.image_path.open("rb") as file:
            token, touched = read_token(file, tables), TouchedRecords(store)
            if (changes := touched.count_since(token)) is None:
                raise UnusableImage("it is not of this database")
            known = _records_in(read_parts(file), tables)
            if changes > max(_FEW_CHANGES, sum(map(len, known.values()))):
                known.clear()
                raise UnusableImage("too much has changed since, as after a restore")
            changed = _Changed(store, touched, token)
            for table, records in known.items():
                for key in changed.keys.get(table.name, ()):
                    records.pop(key, None)
            return loading.load(changed, tables, known)
    except FileNotFoundError:
        pass
    except (OSError, UnusableImage, loading.DamagedLedger) as error:
        log.info("loading without the image", path=str(store.image_path), cause=str(error))
        with contextlib.suppress(OSError):
            store.image_path.unlink()
    return loading.load(store, tables)


def _records_in(parts: Iterable[Part], tables: Collection[Table[Any]]) -> Changes:
    known: Changes = {table: {} for table in tables}
    for part in parts:
        for table, records in known.items():
            found = part.get(table.name, ())
            records.update(zip(map(table.key, found), found, strict=True))
    return known


class _Changed:
    """The part of the database that the image may lack."""

    def __init__(self, store: SqliteStore, touched: TouchedRecords, token: str) -> None:
        self._store, self._touched = store, touched
        self.keys = keys = touched.keys_since(token)
        providers = keys.get(PROVIDERS.name, set()) | keys.get(codec.STAMP, set())
        keys[PROVIDERS.name] = keys[codec.STAMP] = providers

    def load(self, table: str) -> Iterator[str]:
        if table == UNBOOKED.name:
            return self._store.load(table)
        return self._touched.bodies(table, self.keys.get(table, ()))
