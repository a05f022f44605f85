"""Wiring for heal."""

from moorage_reconciler.api.v1.heal import HealRoutes
from moorage_reconciler.app.parts import Parts
from moorage_reconciler.jobs.heal import heal_job
from moorage_reconciler.services.heal import Healer
from moorage_reconciler.services.heal_config import HealConfig
from moorage_reconciler.services.heal_runs import Runs
from moorage_reconciler.services.holds import Holds
from moorage_reconciler.services.journal import Journal
from moorage_reconciler.services.undo import Undoer


def add_heal(parts: Parts) -> None:
    def config() -> HealConfig:
        return parts.config.heal

    ledger = parts.ledger
    runs, journal = Runs(ledger), Journal(ledger)
    healer = Healer(ledger, parts.evidence, config, runs)
    parts.routes.append(HealRoutes(healer, Undoer(ledger, runs), runs, journal, Holds(ledger)))
    parts.metrics.append(healer.metrics.gather)
    parts.jobs.append(heal_job(healer, journal, config))
