"""Wiring for hosts."""

from moorage_reconciler.api.v1.sync import SyncRoutes
from moorage_reconciler.app.parts import Parts
from moorage_reconciler.services.sync import SyncService


def add_hosts(parts: Parts) -> None:
    sync = SyncService(parts.ledger, parts.evidence, parts.witnesses)
    parts.routes.append(SyncRoutes(sync))
