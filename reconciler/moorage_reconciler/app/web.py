"""Wiring for the web page's own routes. Its files need no ledger, so the front serves them."""

from moorage_reconciler.api.v1.overview import OverviewRoutes
from moorage_reconciler.app.parts import Parts


def add_web(parts: Parts) -> None:
    parts.routes.append(OverviewRoutes(parts.ledger, parts.evidence))
