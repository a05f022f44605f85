"""Whether a guest can move to a host: live, cold or not at all, why, and what would change that."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec.structs import replace

from moorage_common.wire.builds import ADOPTED_MIGRATE, MIGRATE
from moorage_common.wire.domain import Domain
from moorage_common.wire.migration import GuestProfile, MigrationSupport
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.instances.lifecycle.power import power_state
from moorage_reconciler.instances.lifecycle.resize import not_the_flavors
from moorage_reconciler.instances.moves import adopted
from moorage_reconciler.model.catalogue import Flavor
from moorage_reconciler.model.census import Place
from moorage_reconciler.model.consumer import Allocation, Rows, totals
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.instance import ATTEMPTS_BY_INSTANCE, Instance
from moorage_reconciler.model.spread import SpreadRule
from moorage_reconciler.model.wishes import HandMoveWish, MoveWish
from moorage_reconciler.scheduling.existing import request_of
from moorage_reconciler.scheduling.filters import Circumstances, rule_for, why_stale
from moorage_reconciler.scheduling.placer import Assignment, Placer
from moorage_reconciler.scheduling.reasons import Refusal
from moorage_reconciler.scheduling.shape import shape_of, size_of
from moorage_reconciler.scheduling.words import counted, some_of
from moorage_reconciler.usage.compute import is_compute, is_memory
from moorage_reconciler.usage.shut_off import when_running

_OPT_IN = "add [migration] to its agent.toml"
_ADOPTED_OPT_IN = "set `[adopted] migrate = true` on both hosts, or move it with `virsh migrate`"
_WITH_VIRSH = "move it with `virsh migrate`"
_HOST_STATE = "its UEFI variables or TPM state can only move while it runs"
_OBSTACLES = {
    "snapshots": ("it has libvirt snapshots", "delete them"),
    "saved": ("its memory is saved to a file", "start it"),
    "transient": ("its domain is transient", "define it"),
}
_REMEDIES = {
    "disabled": "enable that host",
    "no_launches": "let that host build guests",
    "zone": "choose a host in its zone",
    "volume": "choose a host that has its volumes, or detach them",
    "stale": "bring that host's agent back",
    "group_rule": "move the group's other member first",
    "missing_trait": "choose a host that has the trait",
    "forbidden_trait": "choose a host without the trait",
}
_MOST_REASONS = 3
_SECONDS_FOR_A_SCAN = 15.0


class Verdict(NamedTuple):
    """Its words are for operators."""

    way: Literal["live", "cold", "blocked"]
    why: str = ""
    """Why it is not live."""
    remedy: str = ""
    """What would unblock it."""
    to: Host | None = None
    assignment: Assignment | None = None
    shared: bool = False
    """Its disk stays where it is."""
    by_hand: bool = False
    """It is blocked only in that Moorage may not do it."""
    command: str = ""
    """What moves an adopted guest to `to` by hand. It then fits there, as `assignment` says."""

    def __str__(self) -> str:
        text = "; ".join(filter(None, (self.why, self.remedy)))
        return f"{text}: {self.command}" if self.command else text


def _blocked(why: str, remedy: str = "") -> Verdict:
    return Verdict("blocked", why, remedy)


def _not_allowed(why: str, remedy: str) -> Verdict:
    return Verdict("blocked", why, remedy, by_hand=True)


def way_between(domain: Domain, guest: GuestProfile, source: Host, to: Host) -> Verdict:
    """The half of a verdict that does not depend on room, so that a planner can ask by itself."""
    here, there = source.tree.migration, to.tree.migration
    if domain.ours is False:
        return _way_of_adopted(domain, guest, source, to)
    if MIGRATE not in to.tree.abilities:
        return _not_allowed("that host does not let guests move", _OPT_IN)
    if here is None or there is None:
        return _not_allowed("a host has not said what it can run", "see `moorage hosts`")
    if verdict := why_not_at_all(guest, here, there):
        return verdict
    why = _why_cold(domain) or _why_not_live(guest, here, there)
    return Verdict("cold" if why else "live", why or "", to=to, shared=share_storage(source, to))


def _way_of_adopted(domain: Domain, guest: GuestProfile, source: Host, to: Host) -> Verdict:
    here, there = source.tree.migration, to.tree.migration
    if here and there and (verdict := why_not_at_all(guest, here, there)):
        return verdict
    if not (here and there and ADOPTED_MIGRATE in to.tree.abilities):
        return _not_allowed("that host does not let adopted guests move", _ADOPTED_OPT_IN)
    if why := adopted.why_not_shared(guest.files_of(domain.uuid), to):
        return _not_allowed(why, _WITH_VIRSH)
    why = _why_cold(domain) or _why_not_live(guest, here, there)
    if why and guest.has_host_state:
        return Verdict("blocked", f"{why}, and {_HOST_STATE}", by_hand=domain.state == "shutoff")
    return Verdict("cold" if why else "live", why or "", to=to, shared=True)


def share_storage(one: Host, other: Host) -> bool:
    """Both have read the same marker. A move proves it again, with the very disk."""
    markers = [each.tree.migration and each.tree.migration.storage for each in (one, other)]
    return bool(markers[0]) and markers[0] == markers[1]


class Prospect:
    """One guest's chances elsewhere, as things stand. It changes nothing."""

    def __init__(
        self,
        instance: Instance,
        evidence: GuestEvidence,
        now: float,
        *,
        copy: bool = False,
        flavor: Flavor | None = None,
    ) -> None:
        """With `copy`, its disk is copied even between hosts that seem to share it.

        With `flavor`, that is what it has to fit as.
        """
        self._flavor = flavor
        self.instance, self.source = instance, evidence.host(instance.host)
        self._evidence, self._now, self._copy = evidence, now, copy
        self._domain = evidence.domain_on(instance.host)
        self.is_adopted = instance.launcher != "moorage" or bool(
            self._domain and self._domain.ours is False
        )
        self.is_off = bool(self._domain and self._domain.state == "shutoff")
        self.is_running = bool(self._domain and self._domain.state == "running")
        held = evidence.claim.allocations if evidence.claim else ()
        self._rows = when_running(evidence.fleet, self.source, self._domain, held)
        self._profile = evidence.profile_on(instance.host)
        self._placers: dict[bool, Placer] = {}

    @property
    def is_early(self) -> bool:
        """Reports are on their way that a verdict should wait for."""
        instance, evidence, now = self.instance, self._evidence, self._now
        said_at = max(instance.built_at, instance.outcome.at if instance.outcome else 0)
        state = self._domain.state if self._domain and self._profile else None
        is_behind = state != power_state(instance, evidence, now)
        return evidence.awaits_lists(now) or (is_behind and now - said_at < _SECONDS_FOR_A_SCAN)

    @cached_property
    def obstacle(self) -> Verdict | None:
        """What keeps it where it is, whatever the destination."""
        instance, source = self.instance, self.source
        if instance.status != "ACTIVE" or instance.deleting or source is None:
            return _blocked("it is being deleted" if instance.deleting else "it is not active")
        if self.is_adopted:
            return self._why_by_hand(source) or self._why_stuck(source)
        if MIGRATE not in source.tree.abilities:
            return _not_allowed(f"{source.name} does not let guests move", _OPT_IN)
        return self._why_stuck(source)

    @property
    def _is_by_hand(self) -> bool:
        """Whatever the destination. One is still chosen, for the command and the reservation."""
        return self.is_adopted and bool(self.obstacle and self.obstacle.by_hand)

    def _why_by_hand(self, source: Host) -> Verdict | None:
        domain, profile = self._domain, self._profile
        if not (domain and domain.ours is False and ADOPTED_MIGRATE in source.tree.abilities):
            remedy = _WITH_VIRSH if domain and domain.ours else _ADOPTED_OPT_IN
            return _not_allowed("Moorage did not build it", remedy)
        if adopted.has_devices(domain):
            return _not_allowed("it is adopted, and has a device of its host", "detach that")
        if profile and self.is_off and profile.has_host_state:
            return _not_allowed(_HOST_STATE, f"start it, or {_WITH_VIRSH}")
        files = profile.files_of(domain.uuid) if profile else ()
        why = adopted.why_nowhere(self._evidence.fleet, files)
        return _not_allowed(why, _WITH_VIRSH) if why else None

    def _why_stuck(self, source: Host, *, by_hand: bool = False) -> Verdict | None:
        instance, evidence = self.instance, self._evidence
        if why_stale(source, evidence.reports, self._now):
            return _blocked(f"{source.name} is not reporting", "bring its agent back")
        if not (self._domain and (by_hand or (self._profile and source.tree.migration))):
            return _blocked(f"{source.name} has not described its domain", "see `moorage hosts`")
        wish = instance.wish
        if isinstance(wish, HandMoveWish) or (isinstance(wish, MoveWish) and wish.trip):
            return _blocked("it is moving already")
        if not evidence.is_alone_on(source.id):
            return _blocked("another host has its domain or its allocation", "see `moorage heal`")
        if self._flavor and not_the_flavors(instance, self._rows):
            return _blocked("it holds a device that its flavor did not give it", "detach that")
        obstacle = self._profile and self._profile.obstacle
        return _blocked(*_OBSTACLES[obstacle]) if obstacle else None

    def to(self, host: Host) -> Verdict:
        if self._is_by_hand:
            return self._by_hand_to(host, self.obstacle)
        if verdict := self.obstacle or self._why_not_on(host):
            return verdict
        assert self.source and self._domain and self._profile
        verdict = way_between(self._domain, self._profile, self.source, host)
        if self.is_adopted and verdict.by_hand:
            return self._by_hand_to(host, verdict)
        return verdict if verdict.way == "blocked" else self._fit(host, verdict)

    def _by_hand_to(self, host: Host, refusal: Verdict | None) -> Verdict:
        """With the command, if the guest can run there and fits."""
        source, domain, profile = self.source, self._domain, self._profile
        assert source and refusal
        if verdict := self._why_stuck(source, by_hand=True) or self._why_not_on(host):
            return verdict
        assert domain
        way = way_between(domain, profile, source, host) if profile else refusal
        if way.way == "blocked" and not way.by_hand:
            return way
        shared = not adopted.copied_disks(domain, profile, host)
        if (fit := self._fit(host, Verdict("live", shared=shared))).way == "blocked":
            return fit
        command = adopted.virsh_command(domain, profile, source, host)
        notes = "; ".join(adopted.cautions(domain, profile, host)) if command else ""
        remedy = (refusal.remedy or _WITH_VIRSH) + (f" ({notes})" if notes else "")
        return Verdict("blocked", refusal.why, remedy, host, fit.assignment, shared, True, command)

    def _fit(self, host: Host, verdict: Verdict) -> Verdict:
        assert self.source
        shared = verdict.shared and not self._copy
        keeps_disk = shared and host.pool is not None and host.pool == self.source.pool
        fit = self._placer(keeps_disk).fit(self._evidence.fleet, host, self._given)
        if isinstance(fit, Refusal):
            remedy = _REMEDIES.get(fit.reason, "make room there, or choose another host")
            return _blocked(fit.detail or fit.summary, remedy)
        why = verdict.why or self.why_memory_differs(host, fit)
        return Verdict("cold" if why else "live", why or "", "", host, fit, shared)

    def must_fetch_image(self, host: Host) -> bool:
        request, support = self.instance.request, host.tree.migration
        image = request.image if request and not self.is_adopted else None
        return bool(image and support and (image.sha256 or image.sha512) not in support.images)

    def best(self, hosts: Iterable[Host], *, cold: bool = False) -> Steps[Verdict]:
        """Give the hosts in the scheduler's order. With `cold`, being live is no merit."""
        if self.obstacle and not self._is_by_hand:
            return self.obstacle
        best: tuple[tuple[object, ...], Verdict] | None = None
        reasons, wish = Counter[Verdict](), self.instance.wish
        # The image's URL may be long dead, and then only a host that has it will do.
        has_failed = self._last_move_failed or bool(isinstance(wish, MoveWish) and wish.failures)
        for host in (each for each in hosts if each.id != self.instance.host):
            yield
            verdict = self.to(host)
            if verdict.assignment is None:
                reasons[verdict] += 1
                continue
            crowding = self._rule.crowding(Place.of(host)) if self._rule else (0, 0)
            stops = verdict.way == "cold" and not (cold or self.is_off)
            by_hand = verdict.by_hand and not self._is_by_hand
            fetches = has_failed and self.must_fetch_image(host)
            merit = by_hand, stops, fetches, *crowding, verdict.assignment.locality
            if best is None or merit < best[0]:
                best = merit, verdict
            if not any(merit):
                break
        return best[1] if best else _nowhere(reasons)

    @property
    def _last_move_failed(self) -> bool:
        last = self.instance.outcome
        return bool(last and last.action == "migrate" and last.error)

    @cached_property
    def _rule(self) -> SpreadRule | None:
        return rule_for(self._evidence.fleet, self.instance)

    @cached_property
    def _given(self) -> Circumstances:
        return Circumstances(self._evidence.reports, self._now, rule=self._rule)

    def _placer(self, keeps_disk: bool) -> Placer:
        """A disk that stays in its pool needs no more room there, unless it grows."""
        if keeps_disk not in self._placers:
            fleet = self._evidence.fleet
            request = request_of(fleet, self._rows, self._domain, self.instance.request)
            growth = 0
            if self._flavor and self.instance.request:
                request = replace(self.instance.request, flavor=self._flavor)
                growth = shape_of(request, built=True).disk_gb - size_of(totals(self._rows)).disk_gb
            if keeps_disk:
                specs = request.flavor.extra_specs | {"resources:DISK_GB": str(max(growth, 0))}
                request = replace(request, flavor=replace(request.flavor, extra_specs=specs))
            self._placers[keeps_disk] = Placer(shape_of(request, built=not self.is_adopted))
        return self._placers[keeps_disk]

    def _why_not_on(self, host: Host) -> Verdict | None:
        if host.id == self.instance.host:
            return _blocked("it is there already")
        attempts = self._evidence.fleet.find(ATTEMPTS_BY_INSTANCE, self.instance.id)
        if any(each.host == host.id for each in attempts):
            return _blocked("that host has yet to clean up after it", "wait for its agent")
        return None

    def why_memory_differs(self, host: Host, fit: Assignment) -> str | None:
        assert self.source
        if _memory(self._rows) != _memory(fit.allocations):
            return "its memory would have pages of another size"
        cells = _cells(fit.allocations, host)
        if len(cells) > 1 and cells != _cells(self._rows, self.source):
            return "it would be split over other NUMA nodes than it sees now"
        return None


def why_not_at_all(
    guest: GuestProfile, here: MigrationSupport, there: MigrationSupport
) -> Verdict | None:
    if (here.architecture, here.virt_type) != (there.architecture, there.virt_type):
        return _blocked(f"that host runs {there.architecture} guests under {there.virt_type}")
    if here.endpoint.tls != there.endpoint.tls:
        return _blocked("only one of the two hosts encrypts moves", "set migration.tls alike")
    if guest.machine in here.machines and guest.machine not in there.machines:
        return _blocked(f"that host's QEMU has no machine type {guest.machine}", "upgrade it")
    if missing := _lacking(guest.networks, here.networks, there.networks):
        return _blocked(f"that host has no {some_of(missing)}", "set that up there")
    if missing := _lacking(guest.boot_features, here.cpu_features, there.cpu_features):
        return _blocked(f"that host's CPU lacks {some_of(missing)}", "give it an older CPU model")
    return None


def _why_cold(domain: Domain) -> str | None:
    if domain.state not in ("running", "paused"):
        return "it is shut off" if domain.state == "shutoff" else f"it is {domain.state}"
    return "it has a device of its host" if adopted.has_devices(domain) else None


def _why_not_live(
    guest: GuestProfile, here: MigrationSupport, there: MigrationSupport
) -> str | None:
    if here.cpu_vendor != there.cpu_vendor:
        return f"that host's CPU is from {there.cpu_vendor or 'another vendor'}"
    if guest.has_host_cpu and here.cpu_model != there.cpu_model:
        return f"it runs on its host's very CPU, and that host has {there.cpu_model or 'another'}"
    if missing := _lacking(guest.live_features, here.cpu_features, there.cpu_features):
        return f"that host's CPU lacks {some_of(missing)}"
    if there.qemu // 1000 < here.qemu // 1000:
        return f"that host has an older QEMU, {there.qemu // 10**6}.{there.qemu // 1000 % 1000}"
    return None


def _lacking(needed: Collection[str], here: Collection[str], there: Collection[str]) -> set[str]:
    """What its own host does not list either is of a kind that hosts do not report."""
    return set() if here == there else set(needed).intersection(here).difference(there)


def _memory(rows: Iterable[Allocation]) -> Counter[str]:
    return totals(row for row in rows if is_memory(row.resource_class))


def _cells(rows: Rows, host: Host) -> list[Counter[str]]:
    compute = [row for row in rows if is_compute(row.resource_class)]
    uuids = (host.providers[each.key] for each in host.tree.providers)
    return list(filter(None, (totals(r for r in compute if r.provider == uuid) for uuid in uuids)))


def _nowhere(reasons: Counter[Verdict]) -> Verdict:
    if not reasons:
        return _blocked("there is no other host", "add one")
    commonest = reasons.most_common(_MOST_REASONS)
    told = "; ".join(f"{counted(hosts, 'host')}: {each.why}" for each, hosts in commonest)
    more = "; and more" if len(reasons) > _MOST_REASONS else ""
    return _blocked(f"no host can take it ({told}{more})", commonest[0][0].remedy)
