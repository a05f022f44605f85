"""Which schema a database has, and bringing it up to date."""

from pathlib import Path

from sqlalchemy import Connection, insert, inspect, select

from moorage_common.errors import MoorageError
from moorage_reconciler.store import commit_log
from moorage_reconciler.store.schema import tables_of

HEAD = "0002"
"""Revisions count up. Naming the newest here spares most starts from importing Alembic."""


class WrongSchema(MoorageError):
    """The database is not one that this release can use."""


def revision_of(connection: Connection) -> str | None:
    version = tables_of(connection).version
    if not inspect(connection).has_table(version.name):
        return None
    found: str | None = connection.scalar(select(version))
    return found


def check_usable(connection: Connection, shown: str) -> str | None:
    """The database's revision, which is ours or older. None when it is empty."""
    found = revision_of(connection)
    wants_it_empty = found is None and not tables_of(connection).prefix
    if inspect(connection).get_table_names() if wants_it_empty else found and not found.isdecimal():
        raise WrongSchema(f"{shown} holds tables that are not Moorage's; use an empty database")
    if found is not None and int(found) > int(HEAD):
        raise WrongSchema(
            f"{shown} has schema {found}, which is newer than this release's {HEAD}; "
            "upgrade Moorage"
        )
    return found


def upgrade(connection: Connection, shown: str, to: str = HEAD) -> None:
    """Bring it to a revision, inside the connection's transaction."""
    found = check_usable(connection, shown)
    if found is None and to == HEAD:
        _create(connection)
    elif found != to:
        migrate(connection, to)
        if to == HEAD:
            commit_log.restart(connection)


def _create(connection: Connection) -> None:
    """What the migrations would give, without the 12 MB that Alembic would keep."""
    tables_of(connection).metadata.create_all(connection)
    write_first_rows(connection)


def write_first_rows(connection: Connection) -> None:
    tables = tables_of(connection)
    connection.execute(insert(tables.lease).values(epoch=0, holder="", beat=0))
    connection.execute(insert(tables.version).values(version_num=HEAD))
    commit_log.restart(connection)


def migrate(connection: Connection, to: str) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    command.upgrade(config, to)
