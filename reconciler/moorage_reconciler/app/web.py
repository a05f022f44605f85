"""Wiring for the web page."""

from moorage_reconciler.app.parts import Parts


def add_web(parts: Parts) -> None:
    pass
