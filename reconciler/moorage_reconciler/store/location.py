"""Where a database is, and opening it."""

from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, Engine, make_url
from sqlalchemy.exc import ArgumentError

from moorage_common.errors import ConfigError
from moorage_reconciler.store.base import Database
from moorage_reconciler.store.sqlite import SqliteStore, sqlite_engine

DATABASE_FILE = "moorage.db"

_EXPECTED = "postgresql://USER@HOST/NAME or sqlite:////PATH"


@dataclass(frozen=True)
class Location:
    where: Path | URL

    @classmethod
    def parse(cls, url: str | None, state_dir: Path) -> "Location":
        if url is None:
            return cls(state_dir / DATABASE_FILE)
        try:
            parsed = make_url(url.strip())
        except (ArgumentError, ValueError):
            # The text is not repeated: it may hold a password.
            raise ConfigError(f"the database URL cannot be read; expected {_EXPECTED}") from None
        if "@" in f"{parsed.host}{parsed.database}" and parsed.password is not None:
            raise ConfigError("the database URL has two @; write one in a password as %40")
        backend = parsed.get_backend_name()
        if backend in ("postgresql", "postgres"):
            return cls(parsed)
        if backend == "sqlite" and parsed.database and parsed.database != ":memory:":
            return cls(Path(parsed.database))
        raise ConfigError(
            f"{cls(parsed)} is not a database that Moorage uses; expected {_EXPECTED}"
        )

    def __str__(self) -> str:
        if isinstance(self.where, Path):
            return str(self.where)
        return self.where.difference_update_query(["password", "sslpassword"]).render_as_string()

    def open(self) -> Database:
        """For a writer. An empty database gets the schema."""
        if isinstance(self.where, Path):
            return SqliteStore(self.where)
        from moorage_reconciler.store.postgres import PostgresStore

        return PostgresStore(self.where, str(self))

    def reader(self) -> Engine:
        """For reading beside an active reconciler. It creates nothing."""
        if not isinstance(self.where, Path):
            from moorage_reconciler.store.postgres import postgres_engine

            return postgres_engine(self.where)
        if not self.where.is_file():
            raise ConfigError(f"there is no database at {self}")
        return sqlite_engine(self.where)
