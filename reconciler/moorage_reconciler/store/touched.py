"""Which records of an SQLite file have changed since an image was made of them.

Triggers note them, so it does not matter who wrote: a reconciler, a restore or a person. They
are made with the first image, and are no part of the stored format.
"""

import json
from collections.abc import Collection, Iterator

from sqlalchemy import Connection

from moorage_reconciler.store.sqlite import SqliteStore

TABLES = ("image", "touched")

_CREATE = (
    "CREATE TABLE image (token TEXT NOT NULL, since INTEGER NOT NULL)",
    "CREATE TABLE touched (number INTEGER PRIMARY KEY, kind TEXT NOT NULL, key TEXT NOT NULL)",
)
_OLD, _NEW = "SELECT old.kind, old.key", "SELECT new.kind, new.key"
_TRIGGERS = {
    "touched_INSERT": ("INSERT ON records", _NEW),
    "touched_UPDATE": ("UPDATE ON records", f"{_NEW} UNION {_OLD}"),
    "touched_DELETE": ("DELETE ON records", _OLD),
    # A record that comes and goes between two folds is never in `records`, but may be in an image.
    "touched_unfolded": ("DELETE ON recent_changes WHEN old.body IS NULL", _OLD),
}
_PARTS = f"SELECT count(*) FROM sqlite_master WHERE name IN {(*TABLES, *_TRIGGERS)}"
_KEYS = "SELECT kind, key FROM touched WHERE number > ? UNION SELECT kind, key FROM recent_changes"
_BODIES = """
    SELECT body FROM json_each(?2) AS wanted
        CROSS JOIN records ON kind = ?1 AND records.key = wanted.value
        WHERE wanted.value NOT IN (SELECT key FROM recent_changes WHERE kind = ?1)
    UNION ALL SELECT body FROM recent_changes WHERE body NOT NULL AND number IN (
        SELECT max(number) FROM recent_changes WHERE kind = ?1 GROUP BY key)"""


class TouchedRecords:
    """`watch` and `vouch_for` write, so they must not run beside a commit."""

    def __init__(self, store: SqliteStore) -> None:
        self._store = store

    def are_watched(self) -> bool:
        with self._store.reading() as connection:
            return _are_watched(connection)

    def watch(self) -> int:
        """Note changes from now on. Gives the number of the last one that is noted so far."""
        with self._store.transaction() as connection:
            if not _are_watched(connection):
                _begin_to_watch(connection)
            return _last(connection)

    def vouch_for(self, token: str, since: int) -> None:
        """The image with this token has every change up to that number."""
        with self._store.transaction() as connection:
            connection.exec_driver_sql("DELETE FROM image")
            connection.exec_driver_sql("INSERT INTO image VALUES (?, ?)", (token, since))
            # The last row stays, so that its number is not given again.
            connection.exec_driver_sql("DELETE FROM touched WHERE number < ?", (since,))

    def count_since(self, token: str) -> int | None:
        """None unless the database vouches for that image."""
        with self._store.reading() as connection:
            since = _since(connection, token)
            return None if since is None else _last(connection) - since

    def keys_since(self, token: str) -> dict[str, set[str]]:
        """By kind. Only for an image that the database vouches for."""
        keys: dict[str, set[str]] = {}
        with self._store.reading() as connection:
            for kind, key in connection.exec_driver_sql(_KEYS, (_since(connection, token),)):
                keys.setdefault(kind, set()).add(key)
        return keys

    def bodies(self, kind: str, keys: Collection[str]) -> Iterator[str]:
        """Of those that exist. `keys` has all that `keys_since` gave for this kind."""
        with self._store.reading() as connection:
            yield from connection.exec_driver_sql(
                _BODIES, (kind, json.dumps(sorted(keys)))
            ).scalars()

    def totals(self) -> None:
        """No change goes unnoted here, so there is nothing to check."""


def _are_watched(connection: Connection) -> bool:
    return bool(connection.exec_driver_sql(_PARTS).scalar() == len(TABLES) + len(_TRIGGERS))


def _begin_to_watch(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN")  # The driver would not begin one for DDL.
    for name, statement in zip(TABLES, _CREATE, strict=True):
        connection.exec_driver_sql(f"DROP TABLE IF EXISTS {name}")
        connection.exec_driver_sql(statement)
    for name, (event, rows) in _TRIGGERS.items():
        connection.exec_driver_sql(f"DROP TRIGGER IF EXISTS {name}")
        connection.exec_driver_sql(
            f"CREATE TRIGGER {name} AFTER {event} BEGIN INSERT INTO touched (kind, key) {rows}; END"
        )


def _since(connection: Connection, token: str) -> int | None:
    if not _are_watched(connection):
        return None
    return connection.exec_driver_sql("SELECT since FROM image WHERE token = ?", (token,)).scalar()


def _last(connection: Connection) -> int:
    return connection.exec_driver_sql("SELECT max(number) FROM touched").scalar() or 0
