"""Wiring for explain and capacity."""

from moorage_reconciler.app.parts import Parts


def add_explain(parts: Parts) -> None:
    pass
