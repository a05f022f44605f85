"""What each agent has seen lately. It is held in memory, so a restart begins with none."""

from msgspec import Struct
from msgspec.structs import replace

from moorage_common.wire.domain import Domain, DomainList
from moorage_common.wire.tree import Source

MISSED_SCANS_UNTIL_SILENT = 3
SILENCE_MARGIN_SECONDS = 15.0


class Scan(Struct, frozen=True):
    """One new scan of a host. The sync service drops repeated and overtaken ones."""

    received_at: float
    began_after: float | None
    """A time on our clock that the scan is proven to be younger than, if its ticket is good."""
    interval: float
    incomplete: dict[Source, tuple[str, ...]]
    domains: DomainList | None
    """None when it is the same as in the scan before."""


class HostEvidence(Struct, frozen=True):
    heard_at: float = 0.0
    interval: float = 0.0
    incomplete: dict[Source, tuple[str, ...]] = {}
    domains: dict[str, Domain] = {}
    unreadable: frozenset[str] = frozenset()
    complete_scans: tuple[float, ...] = ()
    """For the last two scans that listed every domain, a time that each began after."""

    @property
    def domains_complete(self) -> bool:
        return "domains" not in self.incomplete

    def complete_scans_since(self, moment: float) -> int:
        return sum(began_after > moment for began_after in self.complete_scans)

    def is_silent(self, now: float) -> bool:
        patience = MISSED_SCANS_UNTIL_SILENT * self.interval + SILENCE_MARGIN_SECONDS
        return now - self.heard_at > patience

    def after(self, scan: Scan) -> "HostEvidence":
        seen = replace(
            self, heard_at=scan.received_at, interval=scan.interval, incomplete=scan.incomplete
        )
        if scan.domains is not None:
            domains = {domain.uuid: domain for domain in scan.domains.domains}
            seen = replace(seen, domains=domains, unreadable=frozenset(scan.domains.unreadable))
        if seen.domains_complete and scan.began_after is not None:
            return replace(seen, complete_scans=(*self.complete_scans[-1:], scan.began_after))
        return seen


Evidence = dict[str, HostEvidence]
"""By host ID. A host that has not reported since the reconciler started is absent."""
