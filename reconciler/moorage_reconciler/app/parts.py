"""What the features of a reconciler share, and what each adds to it."""

from dataclasses import dataclass, field

from moorage_reconciler.app.config import ServerConfig
from moorage_reconciler.jobs.periodic import Job
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.evidence import Evidence


@dataclass
class Parts:
    config: ServerConfig
    """Replaced on a reload, so hand a service a function that reads it."""
    ledger: Ledger
    evidence: Evidence = field(default_factory=dict)
    routes: list[object] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
