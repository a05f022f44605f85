"""Which silent hosts the reconciler fences of its own accord."""

from dataclasses import dataclass, field

from moorage_common.durations import format_duration, parse_duration
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.model.evidence import patience_with
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.healing import LAST_LISTS
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.steps import those_of
from moorage_reconciler.scheduling.words import some_of

FENCED_COUNTS_SECONDS = 3600.0
"""Or a guest that kills its host would be restarted on one after the other."""
RETRY_SECONDS = 300.0


def silent_since(host: Host, evidence: GuestEvidence) -> float:
    """When it will count as silent, if it does not yet."""
    return max(_report_due(host, evidence), evidence.reports.due_back(host.id))


def _report_due(host: Host, evidence: GuestEvidence) -> float:
    if seen := evidence.reports.get(host.id):
        return seen.heard_at + seen.patience
    last = evidence.fleet.get(LAST_LISTS, host.root)
    patience = patience_with(last.interval) if last and last.interval else 0.0
    return evidence.restart.at + max(patience, parse_duration(evidence.config.agent_wait))


@dataclass
class SilenceWatch:
    paused: str | None = None
    """Why nothing is fenced at present."""
    calm_since: float = 0.0
    """Hosts come back one by one after an outage, and the last must not pass for a lone death."""
    retry_at: dict[str, float] = field(default_factory=dict)

    def due(
        self, evidence: GuestEvidence, after: float, most: int, now: float
    ) -> Steps[list[Host]]:
        """A disabled host is in an operator's hands, so it neither counts nor is fenced."""

        def counts(host: Host) -> bool:
            is_long_off = host.fenced and now - host.fenced.at > FENCED_COUNTS_SECONDS
            return not (host.disabled or is_long_off) and silent_since(host, evidence) < now

        silent = yield from those_of(list(evidence.fleet.all(HOSTS)), counts)
        self.paused = None
        if len(silent) > most:
            names = some_of([each.name for each in silent])
            self.paused = f"{len(silent)} hosts are silent, and most_silent is {most}: {names}"
            self.calm_since = now
            return []
        return [
            host
            for host in silent
            if now - max(silent_since(host, evidence), self.calm_since) > after
            if not host.fenced and now >= self.retry_at.get(host.id, 0.0)
        ]


def why_not_silent(host: Host, evidence: GuestEvidence, now: float) -> str | None:
    if (left := silent_since(host, evidence) - now) < 0:
        return None
    rest = f"counts as silent only in {format_duration(max(round(left), 1))}"
    if now < evidence.reports.due_back(host.id):
        return f"{host.name} was told to report later, as too many did at once, so it {rest}"
    if seen := evidence.reports.get(host.id):
        ago = format_duration(round(now - seen.heard_at))
        return f"{host.name} still reports: it was heard {ago} ago, and {rest}"
    return f"the reconciler has just started, so {host.name} {rest}"
