"""Where a database is, and opening it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Engine, make_url
from sqlalchemy.exc import ArgumentError

from moorage_common.config import read_text
from moorage_common.errors import ConfigError
from moorage_common.files import write_durably
from moorage_reconciler.store.mariadb_url import MariadbUrl
from moorage_reconciler.store.sql import Database
from moorage_reconciler.store.sqlite import SqliteStore, sqlite_engine

if TYPE_CHECKING:
    from moorage_reconciler.store.postgres_url import PostgresUrl

DATABASE_FILE = "moorage.db"
IMAGE_FILE = f"{DATABASE_FILE}.image"
NOTED_URL_FILE = "placement-database.url"

_EXPECTED = "postgresql://USER@HOST/NAME, mysql+pymysql://USER@HOST/NAME or sqlite:////PATH"
_POSTGRES = re.compile(r"postgres(ql)?(\+\w+)?://|\w+ *=", re.IGNORECASE)
_MARIADB = re.compile(r"(mysql|mariadb)(\+\w+)?://", re.IGNORECASE)


def note_url(state_dir: Path, url: str | None) -> None:
    """So that a command which does not read placement.conf starts no second ledger in SQLite."""
    if url is None:
        (state_dir / NOTED_URL_FILE).unlink(missing_ok=True)
    else:
        write_durably(state_dir / NOTED_URL_FILE, url.encode())


def _noted_url(state_dir: Path) -> str | None:
    noted, exists = state_dir / NOTED_URL_FILE, os.path.isfile
    return read_text(noted) if exists(noted) and not exists(state_dir / DATABASE_FILE) else None


@dataclass(frozen=True)
class Location:
    where: "Path | MariadbUrl | PostgresUrl"

    @classmethod
    def parse(cls, url: str | None, state_dir: Path) -> "Location":
        if url is None and (url := _noted_url(state_dir)) is None:
            return cls(state_dir / DATABASE_FILE)
        url = url.strip()
        if _MARIADB.match(url):
            return cls(MariadbUrl.parse(url))
        if _POSTGRES.match(url):
            from moorage_reconciler.store.postgres_url import PostgresUrl

            return cls(PostgresUrl.parse(url))
        try:
            parsed = make_url(url)
        except (ArgumentError, ValueError):
            # The text is not repeated: it may hold a password.
            raise ConfigError(f"the database URL cannot be read; expected {_EXPECTED}") from None
        if parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
            return cls(Path(str(parsed.database)))
        doubtful = "@" in url.partition("@")[2]  # The host may be the tail of a password.
        shown = f"{parsed.drivername}://..." if doubtful else parsed.set(query={})
        raise ConfigError(f"{shown} is not a database that Moorage uses; expected {_EXPECTED}")

    def __str__(self) -> str:
        return str(self.where)

    def open(self) -> Database:
        """For a writer. An empty database gets the schema."""
        if isinstance(self.where, Path):
            return SqliteStore(self.where)
        if isinstance(self.where, MariadbUrl):
            from moorage_reconciler.store.mariadb import MariadbStore

            return MariadbStore(self.where)
        from moorage_reconciler.store.postgres import PostgresStore

        return PostgresStore(self.where)

    def reader(self) -> Engine:
        """For reading beside an active reconciler. It creates nothing."""
        if isinstance(self.where, MariadbUrl):
            from moorage_reconciler.store.mariadb import mariadb_engine

            return mariadb_engine(self.where)
        if not isinstance(self.where, Path):
            from moorage_reconciler.store.postgres import postgres_engine

            return postgres_engine(self.where.for_reading())
        if not self.where.is_file():
            raise ConfigError(f"there is no database at {self}")
        return sqlite_engine(self.where)
