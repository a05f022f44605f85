"""What healing keeps between runs."""

from typing import Any

from moorage_reconciler.model.table import Table

HEAL_TABLES: tuple[Table[Any], ...] = ()
