"""Looking after a database: its schema, backups and restores.

A backup is a SQLite database, whatever it was made from.
"""

import contextlib
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sqlalchemy import (
    URL,
    Connection,
    LargeBinary,
    MetaData,
    RowMapping,
    Table,
    cast,
    create_engine,
    delete,
    func,
    insert,
    select,
)

from moorage_common.errors import MoorageError
from moorage_common.files import sync_directory
from moorage_reconciler.store import commit_log, records, revisions, sql, touched
from moorage_reconciler.store.base import Store
from moorage_reconciler.store.lease import BEAT_SECONDS, TAKEOVER_SECONDS
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.schema import read_one_state, tables_of
from moorage_reconciler.store.sqlite import DatabaseInUse, SqliteStore, locked

_NOT_DATA = ("alembic_version", "commit_log", "lease", *touched.TABLES)


def version(location: Location) -> str | None:
    with _snapshot(location) as connection:
        return revisions.revision_of(connection)


def sync(location: Location) -> None:
    with contextlib.suppress(MoorageError):
        if version(location) == revisions.HEAD:
            return
    with _leading(location):
        pass


def backup(location: Location, file: Path) -> int:
    """Copy one consistent state while the reconciler runs on. Returns the number of records."""
    if file.exists():
        raise MoorageError(f"{file} exists already; give the backup a new name")
    if not file.parent.is_dir():
        raise MoorageError(f"there is no directory {file.parent} to put the backup in")
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".backup-") as scratch:
        partial = Path(scratch, file.name)
        partial.touch(mode=0o600)
        engine = create_engine(URL.create("sqlite", database=str(partial)))
        with _snapshot(location) as source, engine.begin() as target:
            revision = revisions.check_usable(source, str(location))
            if revision is None:
                raise MoorageError(f"{location} holds no ledger")
            revisions.upgrade(target, str(file), to=revision)
            count = _copy(source, target, _data_tables(target))
        engine.dispose()
        partial.rename(file)
    sync_directory(file.parent)
    return count


def restore(
    location: Location, file: Path, *, replace: bool, verify: Callable[[Store], object]
) -> int:
    """Put a backup in place, all of it or none. `verify` gets a copy, to refuse or to amend."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "backup.db")  # It is migrated, which must not change the user's file.
        try:
            _copy_file(file, copy)
            if version(Location(copy)) is None:
                raise MoorageError("it holds no ledger")
            with contextlib.closing(SqliteStore(copy)) as migrated:
                verify(migrated)
                with migrated.transaction() as connection:
                    records.fold(connection)  # Only SQLite keeps recent changes.
        except MoorageError as error:
            cause = str(error).replace(f"{copy}: ", "").replace(str(copy), "it")
            raise MoorageError(f"{file} cannot be restored: {cause}") from error
        if isinstance(location.where, Path) and location.where.is_file():
            _make_way(location.where, replace=replace)
        with (
            _snapshot(Location(copy)) as source,
            _leading(location) as database,
            database.transaction(long=True) as target,
        ):
            records.fold(target)
            if (held := _count(target, ignoring="token")) and not replace:
                raise MoorageError(
                    f"{location} holds {held} records; add --force to replace them with the backup"
                )
            tables = _data_tables(source)
            if (largest := _largest_body(source, tables)) > database.largest_record:
                raise MoorageError(
                    f"{file} has a record of {largest} bytes, and {location} takes "
                    f"{database.largest_record}; raise its max_allowed_packet"
                )
            commit_log.restart(target)
            return _copy(source, target, tables)


def _copy_file(file: Path, copy: Path) -> None:
    """A ledger's newest commits are beside it."""
    if not Path(f"{file.resolve()}-shm").exists():
        # Nothing has it open. SQLite would have to make that file, maybe where it cannot write.
        shutil.copyfile(file, copy)
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{file.resolve()}-wal", f"{copy}-wal")
        return
    # Its reconciler may be moving them into it.
    read_only = f"{file.resolve().as_uri()}?mode=ro"
    try:
        with (
            contextlib.closing(sqlite3.connect(read_only, uri=True)) as source,
            contextlib.closing(sqlite3.connect(copy)) as target,
        ):
            source.backup(target)
    except sqlite3.Error as error:
        raise MoorageError(str(error)) from error


def _make_way(path: Path, *, replace: bool) -> None:
    """A damaged SQLite file cannot be written to. It is kept under another name."""
    with locked(path):
        if not _is_damaged(path):
            return
        aside = f"{path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
        if not replace:
            raise MoorageError(f"{path} is damaged; add --force to move it aside and restore")
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{aside}{suffix}")


def _is_damaged(path: Path) -> bool:
    try:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            return bool(connection.execute("PRAGMA quick_check").fetchone() != ("ok",))
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


@contextlib.contextmanager
def _snapshot(location: Location) -> Iterator[Connection]:
    engine = location.reader()
    try:
        with sql.translated(str(location)), engine.connect() as connection:
            read_one_state(connection)
            yield connection
    finally:
        engine.dispose()


@contextlib.contextmanager
def _leading(location: Location) -> Iterator[sql.Database]:
    if isinstance(location.where, Path):
        location.where.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.closing(location.open()) as database:
        deadline = time.monotonic() + TAKEOVER_SECONDS + 2 * BEAT_SECONDS
        while not database.try_to_lead():
            if time.monotonic() > deadline:
                raise DatabaseInUse(f"a reconciler is active on {location}; stop them all first")
            time.sleep(BEAT_SECONDS / 4)
        yield database


def _data_tables(backup: Connection) -> list[Table]:
    """Reflected, so that a database can be backed up before it is migrated."""
    found = MetaData()
    found.reflect(backup)
    return [table for table in found.sorted_tables if table.name not in _NOT_DATA]


def _largest_body(backup: Connection, tables: list[Table]) -> int:
    sizes = (func.length(cast(each.c.body, LargeBinary)) for each in tables if "body" in each.c)
    return max(backup.scalar(select(func.max(size))) or 0 for size in sizes)


def _copy(source: Connection, target: Connection, tables: list[Table]) -> int:
    for table in tables:
        old, new = (
            table.to_metadata(MetaData(), name=tables_of(side).prefix + table.name)
            for side in (source, target)
        )
        target.execute(delete(new))
        rows = source.execute(select(old), execution_options={"yield_per": 2000})
        for chunk in rows.mappings().partitions():
            target.execute(insert(new), [_as_text(row) for row in chunk])
    records.fold(target)
    return _count(target)


def _as_text(row: RowMapping) -> dict[str, object]:
    """MariaDB gives its keys back as bytes."""
    return {name: each.decode() if isinstance(each, bytes) else each for name, each in row.items()}


def _count(connection: Connection, ignoring: str = "") -> int:
    kind = tables_of(connection).records.c.kind
    counted = select(func.count()).where(kind != ignoring)
    return connection.scalar(counted) or 0
