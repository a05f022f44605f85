"""Records, logs and the lease."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "records",
        Column("kind", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("body", Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "recent_changes",
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("kind", Text, nullable=False),
        Column("key", Text, nullable=False),
        Column("body", Text),
    )
    op.create_table(
        "log_entries",
        Column("log", Text, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "log_subjects",
        Column("log", Text, primary_key=True),
        Column("subject", Text, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("log_subjects_by_number", "log_subjects", ["log", "number"])
    op.create_table(
        "lease",
        Column("epoch", BigInteger, primary_key=True, autoincrement=False),
        Column("holder", Text, nullable=False),
        Column("beat", BigInteger, nullable=False),
    )
    op.execute("INSERT INTO lease VALUES (0, '', 0)")
