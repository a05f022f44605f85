"""All that is known about one guest, besides its instance and its attempts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from moorage_common.durations import parse_duration
from moorage_common.wire.builds import Progress
from moorage_common.wire.domain import Domain
from moorage_common.wire.migration import GuestProfile
from moorage_reconciler.instances.config import LaunchConfig
from moorage_reconciler.model.consumer import CONSUMERS, Allocation, Consumer
from moorage_reconciler.model.doubts import why_in_doubt
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT, Host
from moorage_reconciler.model.instance import ATTEMPTS_BY_INSTANCE, Instance
from moorage_reconciler.model.link import LINKS_BY_INSTANCE, OutsideLink
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.usage.compute import is_compute

_OLDEST_PROOF_SECONDS = 600.0


def profile_of(seen: HostEvidence, id: str) -> GuestProfile | None:
    return next((each for each in seen.latest.profiles if id in each.guests), None)


@dataclass(slots=True)
class Restart:
    """It may have been a restore, and then a launch may have started where no record says."""

    at: float
    launches: set[str]
    """Those that were under way, and still are."""
    unheard: set[str]
    """The hosts that they could use, and that have not listed their domains since."""
    unlisted: set[str] = field(default_factory=set)
    """Likewise, but of all hosts."""


@dataclass(slots=True)
class GuestEvidence:
    id: str
    fleet: FleetView
    reports: Evidence
    config: LaunchConfig
    restart: Restart
    sender: str = ""
    progress: Progress | None = None
    """What the host `sender` is saying of an attempt at this moment."""

    @property
    def claim(self) -> Consumer | None:
        return self.fleet.get(CONSUMERS, self.id)

    @property
    def links(self) -> list[OutsideLink]:
        return self.fleet.find(LINKS_BY_INSTANCE, self.id)

    @property
    def listing(self) -> tuple[str, ...]:
        hosts = self.reports.hosts_listing(self.id)
        attempts = self.fleet.find(ATTEMPTS_BY_INSTANCE, self.id) if hosts else ()
        dead = [each.host for each in attempts if each.evacuated]
        return tuple(each for each in hosts if each not in dead) if dead else hosts

    @property
    def running_on(self) -> list[str]:
        return [host for host in self.listing if not self.is_idle_on(host, "shutoff", "paused")]

    @property
    def just_cleaned(self) -> str | None:
        return self.sender if self.progress and self.progress.state == "cleaned" else None

    def domain_on(self, host: str | None) -> Domain | None:
        seen = self.reports.get(host or "")
        return seen.domains.get(self.id) if seen else None

    def profile_on(self, host: str | None) -> GuestProfile | None:
        return profile_of(self.reports.of(host or ""), self.id)

    def is_idle_on(self, host: str, *states: str) -> bool:
        domain = self.domain_on(host)
        return domain is None or domain.state in states

    def is_in_doubt(self) -> bool:
        return bool(why_in_doubt(self.fleet, self.reports, self.id))

    def claimed_host(self) -> str | None:
        """In the middle of a migration it has two; the one that runs or has its domain counts."""
        hosts = self.hosts_of(self.claim.allocations if self.claim else ())
        if len(hosts) == 1:
            return hosts[0]
        likeliest = (*self.running_on, *self.listing, *hosts)
        return next((each for each in likeliest if each in hosts), None)

    def hosts_of(self, rows: Iterable[Allocation]) -> list[str]:
        fleet = self.fleet
        roots = sorted({each.root for row in rows if (each := fleet.get(PROVIDERS, row.provider))})
        return [host.id for root in roots if (host := fleet.find_one(HOSTS_BY_ROOT, root))]

    def unheard_hosts(self, instance: Instance) -> Iterator[str]:
        """Those that may have started it, in a future that a restore has lost."""
        if instance.restored and instance.status == "BUILD":
            yield from self.restart.unlisted
        elif instance.restored and not self.listing:
            hosts = filter(None, map(self.host, self.restart.unlisted))
            yield from (each.id for each in hosts if not self.has_proof(each))
        elif self.id in self.restart.launches:
            ruled_out = {*instance.tried, *instance.late_hosts} - {instance.host}
            for id in self.restart.unheard:
                # Once it was active, it may have moved to a host that its launch could not use.
                # And one that has replaced another, with no tree of its own yet, only looks new.
                if id not in ruled_out or (
                    (host := self.host(id)) and (host.tree.migration or not host.tree_digest)
                ):
                    yield id

    def host(self, id: str | None) -> Host | None:
        return self.fleet.get(HOSTS, id or "")

    def takes_orders(self, id: str) -> bool:
        host = self.host(id)
        return host is not None and host.tree.launches

    def is_able(self, id: str | None, ability: str) -> bool:
        host = self.host(id)
        return host is not None and ability in host.tree.abilities

    def is_alone_on(self, host: str) -> bool:
        """Nothing speaks of another host, so that starting it there makes no second copy."""
        rows, domain = self.claim.allocations if self.claim else (), self.domain_on(host)
        # Unlike the evidence, where it holds CPUs or memory outlasts a restart.
        holders = self.hosts_of(row for row in rows if is_compute(row.resource_class))
        holders = holders or self.hosts_of(rows)  # Shut off, it may hold only its disks.
        is_migrating = domain is not None and domain.migration is not None
        # A host that it has left never starts it, though that may be long in saying so.
        left = (each.host for each in self.fleet.find(ATTEMPTS_BY_INSTANCE, self.id) if each.left)
        return holders == [host] and set(self.listing) <= {host, *left} and not is_migrating

    def awaits_lists(self, now: float) -> bool:
        """Just after a start, a host that has not listed its domains may have this one."""
        reports = self.reports
        due = reports.unlisted() if self.awaits_agents(now) else reports.yet_to_return(now)
        return any(self.host(id) and not reports.has_listed(id) for id in due)

    def awaits_agents(self, now: float) -> bool:
        """Just after a start, a host that has not reported may only be about to."""
        return now - self.restart.at < parse_duration(self.config.agent_wait)

    def is_lost(self, host: str, now: float) -> bool:
        seen = self.reports.get(host)
        is_silent = seen.is_silent(now) if seen else not self.awaits_agents(now)
        return is_silent and host != self.sender and now >= self.reports.due_back(host)

    def is_off(self, id: str, now: float) -> bool:
        """Proved to be, or retired. A new reconciler first gives it time to be heard."""
        host = self.host(id)
        return host is None or (self.has_proof(host) and self.is_lost(id, now))

    def has_proof(self, host: Host) -> bool:
        """A restart may be a restore, which can bring back a proof that has long been void."""
        if host.fenced is None or host.fenced.restored:
            return False
        return self.restart.at - host.fenced.at < _OLDEST_PROOF_SECONDS

    def has_said(self, host: str, now: float) -> bool:
        """A host that cannot say what it runs may be running anything."""
        seen = self.reports.get(host)
        return seen is not None and seen.domains_complete and not seen.is_silent(now)
