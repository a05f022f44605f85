"""What healing keeps between runs."""

from typing import Any

from moorage_reconciler.model.table import Record, Table


class Hold(Record, frozen=True):
    """An undo restored this consumer, so no run repairs it until an operator lifts the hold."""

    consumer: str
    run: str
    """The heal run that was undone."""
    who: str
    at: float


HOLDS = Table("hold", Hold, key=lambda hold: hold.consumer)

HEAL_TABLES: tuple[Table[Any], ...] = (HOLDS,)
