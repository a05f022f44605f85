"""The SQL tables, as the newest migration leaves them.

Every query runs in memory, so the database holds documents: one row for each record.
"""

from sqlalchemy import BigInteger, Column, Index, Integer, MetaData, Table, Text

metadata = MetaData()

records = Table(
    "records",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("body", Text, nullable=False),
    sqlite_with_rowid=False,
)

# The newest row for a key overrides `records`, and one without a body deletes. SQLite numbers the
# rows. On PostgreSQL the table is empty between transactions.
recent_changes = Table(
    "recent_changes",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("kind", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("body", Text),
)

log_entries = Table(
    "log_entries",
    metadata,
    Column("log", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("body", Text, nullable=False),
)

log_subjects = Table(
    "log_subjects",
    metadata,
    Column("log", Text, primary_key=True),
    Column("subject", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Index("log_subjects_by_number", "log", "number"),
    sqlite_with_rowid=False,
)

lease = Table(
    "lease",
    metadata,
    Column("epoch", BigInteger, primary_key=True, autoincrement=False),
    Column("holder", Text, nullable=False),
    Column("beat", BigInteger, nullable=False),
)
