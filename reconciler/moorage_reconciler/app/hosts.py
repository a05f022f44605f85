"""Wiring for hosts."""

from moorage_reconciler.app.parts import Parts


def add_hosts(parts: Parts) -> None:
    pass
