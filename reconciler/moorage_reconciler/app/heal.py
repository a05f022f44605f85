"""Wiring for heal."""

from moorage_reconciler.app.parts import Parts


def add_heal(parts: Parts) -> None:
    pass
