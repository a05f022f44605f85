"""What a heal run knows, and the part of it that concerns one guest."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from moorage_common.wire.domain import Domain
from moorage_common.wire.heal import Standing
from moorage_reconciler.heal.findings import Finding
from moorage_reconciler.model.consumer import CONSUMERS, Allocation, Consumer
from moorage_reconciler.model.evidence import Departure, Evidence, HostEvidence
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.on_host import providers_of
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.usage.domain import DomainUsage, measure_domain

KINDS = (
    *("orphaned", "missing", "wrong_host", "wrong_size", "wrong_numa_node", "wrong_device"),
    *("leftover", "defined_twice", "shared_device", "vanished_device", "over_capacity"),
    *("silent_host", "incomplete_host", "migrating", "foreign", "unexplained", "uncounted"),
    *("stray_port", "stray_attachment"),
)


class HealPolicy(Struct, frozen=True):
    grace: float
    max_releases: int | None
    """None is the default cap, which depends on the size of the fleet."""
    consumer_types: Collection[str | None]
    report_only: Collection[str]
    """The kinds of finding that are not to be repaired."""
    kinds: Collection[str]
    """The kinds of finding to look for."""
    agreed: bool
    """An operator vouches for the hosts' lists, those in doubt too."""
    only_host: str | None
    """A host ID."""
    only_guest: str | None

    @property
    def covers_fleet(self) -> bool:
        return not (self.only_host or self.only_guest)


class ClaimHistory(Struct, frozen=True):
    """What this reconciler has watched happen to claims since it started."""

    started_at: float
    released_at: dict[str, float] = {}
    repaired_at: dict[str, float] = {}
    """When heal itself last wrote each. Such a claim is never ahead of its domain."""
    stopped_at: dict[str, float] = {}
    """When each domain was last seen to go from running to shut off."""


class DarkHost(NamedTuple):
    """A host whose complete list of domains is overdue."""

    until: float
    """The last moment at which a guest may have set out for it."""
    since: float
    name: str
    id: str
    may_hold: frozenset[str] | None


class HealContext(Struct, frozen=True):
    fleet: FleetView
    evidence: Evidence
    memory: ClaimHistory
    policy: HealPolicy
    now: float
    host_ids: Mapping[str, str] = {}
    """By root provider."""
    dark_hosts: Sequence[DarkHost] = ()
    """The last that a guest could reach first."""
    oldest_list: tuple[float, str] | None = None
    """Of the hosts that are not dark: a time that its last list began after, and its name."""

    def provider(self, uuid: str) -> Provider | None:
        return self.fleet.get(PROVIDERS, uuid)

    def guest_name(self, uuid: str, domain: Domain | None) -> str | None:
        known = domain or self.fleet.get(INSTANCES, uuid)
        return known.name if known else None


class GuestOnHost(Struct):
    """A host where a guest is defined, or holds something, or both."""

    host: Host
    seen: HostEvidence | None
    is_silent: bool
    is_defined: bool
    domain: Domain | None
    """As last known."""
    rows: list[Allocation]

    @property
    def is_current(self) -> bool:
        """Whether the domain is described by the latest scan of a host that still reports."""
        if self.domain is None or self.seen is None:
            return False
        return not self.is_silent and self.domain.uuid not in self.seen.remembered

    @property
    def is_active(self) -> bool:
        return self.domain is not None and self.domain.state != "shutoff"


class Guest(Struct):
    context: HealContext
    uuid: str
    claim: Consumer | None
    sites: list[GuestOnHost]
    listed_by: tuple[str, ...]
    departures: Mapping[str, Departure]

    @property
    def holdings(self) -> list[GuestOnHost]:
        return [site for site in self.sites if site.rows]

    @property
    def held(self) -> tuple[Allocation, ...]:
        return self.claim.allocations if self.claim else ()

    @property
    def claimed_at(self) -> float:
        return self.claim.changed_at if self.claim else 0.0

    def usage(self, domain: Domain, host: Host, held: Sequence[Allocation]) -> DomainUsage:
        return measure_domain(domain, host, providers_of(host, self.context.fleet), held)

    def finding(self, kind: str, reason: str, standing: Standing = "drift") -> Finding:
        hosts = {site.host.id: site.host.name for site in self.sites}
        domain = next((site.domain for site in self.sites if site.domain), None)
        name = self.context.guest_name(self.uuid, domain)
        facts = None if standing == "ok" else self._facts()
        return Finding(
            kind, reason, self.uuid, standing=standing, hosts=hosts, guest=name, facts=facts
        )

    def _facts(self) -> object:
        """Its claim and its definitions. A rename or a reboot makes no other finding of one."""
        domains = {site.host.id: site.domain for site in self.sites if site.domain}
        plain = [
            (id, replace(e, name="", state="shutoff", ours=None))
            for id, e in sorted(domains.items())
        ]
        return sorted(self.held), plain, sum(site.is_active for site in self.sites) > 1


def gather(uuid: str, context: HealContext) -> Guest:
    claim = context.fleet.get(CONSUMERS, uuid)
    listed_by = context.evidence.hosts_listing(uuid)
    rows: dict[str, list[Allocation]] = {}
    for row in claim.allocations if claim else ():
        provider = context.provider(row.provider)
        if provider and (host_id := context.host_ids.get(provider.root)):
            rows.setdefault(host_id, []).append(row)
    sites = []
    for host_id in dict.fromkeys([*rows, *listed_by]):
        if host := context.fleet.get(HOSTS, host_id):
            seen = context.evidence.get(host_id)
            silent = seen is None or seen.is_stale(context.now)
            domain = seen.domains.get(uuid) if seen else None
            held = rows.get(host_id, [])
            sites.append(GuestOnHost(host, seen, silent, host_id in listed_by, domain, held))
    sites.sort(key=lambda site: site.host.name)
    return Guest(context, uuid, claim, sites, listed_by, context.evidence.departures(uuid))


def names(sites: Collection[GuestOnHost]) -> str:
    return " and ".join(site.host.name for site in sites)
