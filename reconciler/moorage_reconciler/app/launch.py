"""Wiring for launching."""

from moorage_reconciler.app.parts import Parts


def add_launch(parts: Parts) -> None:
    pass
