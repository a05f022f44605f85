"""Whether a database is fit to keep the ledger. It is only read, so this runs beside anything."""

import os
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from sqlalchemy import Connection, Engine, select

from moorage_common.doctor.report import failed, ok, warning
from moorage_common.errors import ConfigError, MoorageError
from moorage_common.wire.doctor import DoctorCheck
from moorage_reconciler.store import revisions, sql
from moorage_reconciler.store.lease import BEAT_SECONDS
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.schema import tables_of

_LEAST_FREE_MB = 256
_BEAT_AWAITED_SECONDS = 3.0


def check_database(location: Location) -> Iterator[DoctorCheck]:
    shown, where = str(location), location.where
    fix = "start the reconciler, which creates it; or run this as root, or give --state-dir"
    try:
        engine = location.reader()
    except (MoorageError, OSError) as error:
        yield failed("database", error, fix if isinstance(where, Path) else None)
        return
    fix = "start its server, and check the URL and password"
    fix = _restoring(where) if isinstance(where, Path) else fix
    try:
        with sql.translated(shown), engine.connect() as connection:
            yield _reading(connection, shown, fix)
            yield (schema := _schema(connection, shown))
            yield from _durability(connection, location)
        if not isinstance(where, Path) and schema.status == "ok":
            with sql.translated(shown):
                yield _lease(engine)
    except MoorageError as error:
        if isinstance(where, Path) and not os.access(where, os.R_OK | os.W_OK):
            fix = "run this as root"
        yield failed("database", error, fix)
    finally:
        engine.dispose()


def _restoring(path: Path) -> str:
    """Without the file's name, the command would restore into the home of whoever runs it."""
    database = shlex.quote(f"sqlite:///{path.absolute()}")
    return (
        "stop the reconciler, and as this file's owner restore the newest backup: "
        f"`moorage db restore FILE --force --database {database}`"
    )


def _reading(connection: Connection, shown: str, fix: str) -> DoctorCheck:
    if connection.dialect.name != "sqlite":
        return ok("database", f"{shown} answers")
    if (found := connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()) != "ok":
        return failed("database", f"{shown} is damaged: {found}", fix)
    return ok("database", f"{shown} is whole")


def _schema(connection: Connection, shown: str) -> DoctorCheck:
    try:
        found = revisions.check_usable(connection, shown)
    except revisions.WrongSchema as error:
        return failed("format", error)
    if found is None:
        return warning("format", "it holds no ledger yet", "start a reconciler, which creates one")
    if found != revisions.HEAD:
        detail = f"its schema is {found}, and this release's is {revisions.HEAD}"
        return warning(
            "format", detail, "run `moorage db backup FILE`, then restart the reconciler"
        )
    return ok("format", f"its schema is {found}, as this release's is")


def _durability(connection: Connection, location: Location) -> Iterator[DoctorCheck]:
    try:
        if isinstance(location.where, Path):
            problems = list(_disk_problems(location.where.resolve()))
        elif connection.dialect.name == "postgresql":
            problems = list(_postgres_problems(connection, str(location)))
        else:
            from moorage_reconciler.store.mariadb import check_settings

            _, risk = check_settings(connection, str(location), ConfigError)
            problems = [warning("durability", risk)] if risk else []
    except ConfigError as error:
        problems = [failed("durability", error)]
    yield from problems or [ok("durability", "a commit is flushed before it is answered")]


def _disk_problems(path: Path) -> Iterator[DoctorCheck]:
    mounts = (
        each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)
    )
    kinds = {len(each.mountpoint): each.fstype for each in mounts}
    kind = kinds[max(kinds)] if kinds else ""
    move = "put the state directory on a local disk, or use a database server"
    if kind in ("tmpfs", "ramfs"):
        yield warning("durability", f"{path} is on {kind}, so a reboot loses it", move)
    if kind.startswith(("nfs", "cifs", "smb")):
        yield warning("durability", f"{path} is on {kind}, where SQLite's log is not safe", move)
    if (free := psutil.disk_usage(str(path)).free >> 20) < _LEAST_FREE_MB:
        report = warning if free else failed
        yield report("durability", f"the disk of {path} has {free} MiB free", "make room there")


def _postgres_problems(connection: Connection, shown: str) -> Iterator[DoctorCheck]:
    from moorage_reconciler.store.postgres import check_encoding

    check_encoding(connection, shown)
    if connection.exec_driver_sql("SELECT pg_is_in_recovery()").scalar():
        yield failed("durability", f"{shown} is a replica", "name the primary in the URL")
    for name in ("fsync", "full_page_writes"):
        if connection.exec_driver_sql(f"SHOW {name}").scalar() != "on":
            detail = f"{name} is off, so a power cut can lose claims that were acknowledged"
            fix = f"ALTER SYSTEM SET {name} = on; SELECT pg_reload_conf()"
            yield (failed if name == "fsync" else warning)("durability", detail, fix)


def _lease(engine: Engine) -> DoctorCheck:
    """A holder that has died leaves its name behind, so only a beat proves that it is active."""

    def look() -> tuple[str, int, int]:
        with engine.connect() as connection:
            row = tables_of(connection).lease.c
            holder, epoch, beat = connection.execute(select(row.holder, row.epoch, row.beat)).one()
        return holder, epoch, beat

    first, deadline = look(), time.monotonic() + _BEAT_AWAITED_SECONDS
    while (latest := look()) == first and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 10)
    # Format 0001 signs as MACHINE/ID, and later ones as ID MACHINE ADDRESS.
    machine = latest[0].split(" ")[1] if " " in latest[0] else latest[0].partition("/")[0]
    if machine and latest != first:
        return ok("active", f"the reconciler on {machine} is active")
    last = f"; the one on {machine} was, and has stopped renewing its lease" if machine else ""
    return failed("active", f"no reconciler is active{last}", "start one: systemctl start moorage")
