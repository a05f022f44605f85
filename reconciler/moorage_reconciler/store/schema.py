"""The SQL tables, as the newest migration leaves them.

Every query runs in memory, so the database holds documents: one row for each record.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
)
from sqlalchemy.types import TypeEngine, UserDefinedType


class _ExactText(UserDefinedType[str]):
    """MariaDB's collations fold case or pad with spaces, and index too few characters."""

    cache_ok = True

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes

    def get_col_spec(self, **_: Any) -> str:
        return f"VARBINARY({self.most_bytes})"


def _name(most_bytes: int) -> TypeEngine[str]:
    return Text().with_variant(_ExactText(most_bytes), "mysql")


_BODY = Text().with_variant(Text(1 << 28), "mysql")  # Plain TEXT ends at 64 KiB there.


class Tables:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.metadata = MetaData()
        self.records = self.add(
            "records",
            Column("kind", _name(64), primary_key=True),
            Column("key", _name(2000), primary_key=True),
            Column("body", _BODY, nullable=False),
            sqlite_with_rowid=False,
        )
        # The newest row for a key overrides `records`, and one without a body deletes. SQLite
        # numbers the rows. Elsewhere the table is empty.
        self.recent_changes = self.add(
            "recent_changes",
            Column("number", Integer, primary_key=True, autoincrement=False),
            Column("kind", _name(64), nullable=False),
            Column("key", _name(2000), nullable=False),
            Column("body", _BODY),
        )
        self.log_entries = self.add(
            "log_entries",
            Column("log", _name(64), primary_key=True),
            Column("number", BigInteger, primary_key=True),
            Column("body", _BODY, nullable=False),
        )
        self.log_subjects = self.add(
            "log_subjects",
            Column("log", _name(64), primary_key=True),
            Column("subject", _name(1024), primary_key=True),
            Column("number", BigInteger, primary_key=True),
            Index("log_subjects_by_number", "log", "number"),
            sqlite_with_rowid=False,
        )
        # What standbys follow. In SQLite it has only its first row.
        self.commit_log = self.add(
            "commit_log",
            Column("position", BigInteger, primary_key=True, autoincrement=False),
            Column("writer", BigInteger, nullable=False),
            Column("body", _BODY, nullable=False),
        )
        self.lease = self.add(
            "lease",
            Column("epoch", BigInteger, primary_key=True, autoincrement=False),
            Column("holder", Text, nullable=False),
            Column("beat", BigInteger, nullable=False),
        )
        self.version = self.add(
            "alembic_version", Column("version_num", String(32), primary_key=True)
        )

    def add(self, name: str, *parts: Any, **options: Any) -> Table:
        options |= _MARIADB if self.prefix else {}
        return Table(self.prefix + name, self.metadata, *parts, **options)


_MARIADB = {
    "mysql_engine": "InnoDB",
    "mysql_row_format": "DYNAMIC",  # The older formats index 767 bytes.
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}
OWN_DATABASE = Tables("")
_ONE_STATE = {
    "sqlite": "BEGIN",
    "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "mysql": "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
}


def tables_of(connection: Connection) -> Tables:
    """An engine names other tables by its execution option `tables`."""
    tables: Tables = connection.get_execution_options().get("tables", OWN_DATABASE)
    return tables


def read_one_state(connection: Connection) -> None:
    """First in a transaction: let all its statements see the same commits."""
    connection.exec_driver_sql(_ONE_STATE[connection.dialect.name])
