"""Counting what a host's domains use beyond the books, so that free means free on the host."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from msgspec.structs import replace

from moorage_common.exclusive import (
    Occupancy,
    core_widths,
    is_exclusive,
    names_hardware,
    offered_functions,
    threads_taken,
)
from moorage_common.wire.domain import Domain
from moorage_common.wire.tree import HostTree, WantedProvider
from moorage_reconciler.model.consumer import (
    CONSUMERS,
    CONSUMERS_BY_PROVIDER,
    HELD_ROOM,
    MIGRATION,
    Consumer,
    Rows,
    plain_uuid,
)
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.instance import INSTANCES, migration_claims
from moorage_reconciler.model.on_host import providers_of
from moorage_reconciler.model.provider import PROVIDERS, Inventory, Provider
from moorage_reconciler.model.unbooked import Unbooked
from moorage_reconciler.usage.compute import DISK_GB, HUGEPAGES_PREFIX, PCPU, is_compute
from moorage_reconciler.usage.devices import attachable_classes
from moorage_reconciler.usage.domain import UsageMeter
from moorage_reconciler.usage.packing import Pair, amounts_of, as_rows
from moorage_reconciler.usage.shut_off import counts_disks_only, while_shut_off


def recount(
    fleet: FleetView, host: Host, old: Unbooked, guests: Collection[str] | None = None
) -> Unbooked:
    """Count these guests again, whose claims have changed. Without any, count the whole host."""
    count = _Count(fleet, host, old)
    if guests is None:
        counted, blocked = count.guests([*old.domains, *count.undescribed()], {}), count.blocked()
        if not old.is_listed:
            blocked = as_rows(amounts_of(blocked) | count.as_laid_out_now(old.blocked))
    else:
        others = {uuid: rows for uuid, rows in old.guests.items() if uuid not in guests}
        counted, blocked = count.guests(guests, others), old.blocked
    if not (counted or blocked or old.guests or old.rows or count.overbooks_pages()):
        return old
    total: Counter[Pair] = Counter()
    for rows in (blocked, *counted.values()):
        total.update(amounts_of(rows))
    total += count.spilled_pages(total)
    return replace(old, guests=counted, blocked=blocked, rows=as_rows(total))


def presume_use(host: Host, old: Unbooked, claim: Consumer, *, is_inherited: bool) -> Unbooked:
    """The claim is about to change on a host that has not listed its domains, so may have its own.

    One that `is_inherited` from before a restart or a takeover stands in for the evidence that was
    lost. Of a later one only the hardware counts, or claims that come and go would fill the host.
    """
    guest, wanted = plain_uuid(claim.uuid), _wanted_by_uuid(host)
    is_guest = claim.type != HELD_ROOM and (is_inherited or claim.type != MIGRATION)
    is_here = any(row.provider in wanted for row in claim.allocations)
    if not (is_guest and is_here) or guest in old.domains or guest in old.gone:
        return old
    used = amounts_of(
        row
        for row in claim.allocations
        if (is_inherited or is_exclusive(row.resource_class))
        and _is_for_domains(row.resource_class, wanted.get(row.provider), row.provider == host.pool)
    )
    if guest in old.presumed:
        used |= amounts_of(old.presumed[guest])
    else:
        used += amounts_of(old.guests.get(guest, ()))
    return replace(old, presumed=old.presumed | {guest: as_rows(used)}) if used else old


def _is_for_domains(name: str, provider: WantedProvider | None, is_pool: bool) -> bool:
    """Unlike bandwidth or an operator's class, which a release frees whatever still runs."""
    if provider is None:
        return is_pool and name == DISK_GB
    return is_compute(name) or name == DISK_GB or name in attachable_classes(provider)


def _wanted_by_uuid(host: Host) -> dict[str, WantedProvider]:
    return {host.providers[each.key]: each for each in host.tree.providers}


class _Count:
    def __init__(self, fleet: FleetView, host: Host, old: Unbooked) -> None:
        self._fleet, self._host, self._old = fleet, host, old
        self._wanted = _wanted_by_uuid(host)
        self.pages = [
            (uuid, name)
            for uuid, each in self._wanted.items()
            for name in each.inventories
            if name.startswith(HUGEPAGES_PREFIX)
        ]

    @cached_property
    def _providers(self) -> Mapping[str, Provider]:
        return providers_of(self._host, self._fleet)

    @cached_property
    def _meter(self) -> UsageMeter:
        return UsageMeter(self._host, self._providers)

    def undescribed(self) -> list[str]:
        """The guests that may take more than their claims, though no domain says so."""
        if not self._old.is_listed:
            return sorted((self._old.guests | self._old.presumed).keys() - self._old.domains.keys())
        # Those that have a claim beside cores of several threads, and no domain yet.
        nodes = (uuid for uuid, each in self._wanted.items() if each.cores)
        claims = (
            claim for uuid in nodes for claim in self._fleet.find(CONSUMERS_BY_PROVIDER, uuid)
        )
        return [claim.uuid for claim in claims if claim.uuid not in self._old.domains]

    def guests(self, uuids: Iterable[str], others: dict[str, Rows]) -> dict[str, Rows]:
        counted, unsettled = others.copy(), []
        for uuid in uuids:
            claim = self._fleet.get(CONSUMERS, uuid)
            held = claim.allocations if claim else ()
            if (domain := self._old.domains.get(uuid)) is None:
                rest = self._rest_of_cores(uuid, held)
                if not self._old.is_listed:
                    rest = as_rows(amounts_of(rest) | self._presumed_beyond(uuid, held))
                if rest:
                    counted[uuid] = rest
            elif not self._meter.is_right(domain, held):
                parked = migration_claims(self._fleet, uuid)
                unsettled.append((domain, sum((each.allocations for each in parked), held)))
        for rows in counted.values() if unsettled else ():
            self._meter.occupy(rows)
        # Those that are bound to a node go first, so that the others go where there is room.
        for domain, held in sorted(unsettled, key=lambda each: _floats(each[0])):
            counted[domain.uuid] = rows = self._beyond(domain, held)
            self._meter.occupy(rows)
        return counted

    def _beyond(self, domain: Domain, held: Rows) -> Rows:
        rows = as_rows(amounts_of(self._meter.measure(domain, held).allocations) - amounts_of(held))
        if counts_disks_only(domain, self._host):
            rows = while_shut_off(rows)
        homes = [row.provider in self._providers for row in held if is_compute(row.resource_class)]
        if domain.state == "shutoff" and homes and not any(homes):
            # A definition that a migration left behind runs nothing, but still names hardware.
            return tuple(row for row in rows if is_exclusive(row.resource_class))
        return rows

    def _presumed_beyond(self, uuid: str, held: Rows) -> Counter[Pair]:
        if uuid in self._old.presumed:
            return self.as_laid_out_now(self._old.presumed[uuid], less=held)
        return self.as_laid_out_now(self._old.guests.get(uuid, ()))

    def as_laid_out_now(self, rows: Rows, less: Rows = ()) -> Counter[Pair]:
        """Use that was counted earlier, and that no list of domains has confirmed since."""
        used, booked = amounts_of(rows), amounts_of(less)
        beyond = used - booked
        for name in {name for _, name in beyond if is_compute(name)}:
            homes = {each for each, wanted in self._wanted.items() if name in wanted.inventories}
            if moved := [pair for pair in beyond if pair[1] == name and pair[0] not in homes]:
                # The host's layout has changed since, and nothing says on which node that is.
                amount = sum(n for pair, n in used.items() if pair[1] == name)
                amount -= sum(booked[each, name] for each in homes)
                beyond -= Counter({pair: beyond[pair] for pair in moved})
                beyond |= Counter({(each, name): amount for each in homes})
        return beyond

    def _rest_of_cores(self, uuid: str, held: Rows) -> Rows:
        """A launch will get whole cores, so it takes more threads than it has vCPUs."""
        rest = rest_of_cores(held, self._wanted)
        instance = self._fleet.get(INSTANCES, uuid) if rest else None
        return rest if instance and instance.request else ()

    def blocked(self) -> Rows:
        offers = [
            (uuid, each, name)
            for uuid, each in self._wanted.items()
            for name in ({PCPU} & each.inventories.keys()) | attachable_classes(each)
        ]
        if self._old.unreadable:  # It may hold anything.
            pairs = [*((uuid, name) for uuid, _, name in offers), *self.pages]
            return as_rows({pair: self._inventory(pair).capacity for pair in pairs})
        blocked: Counter[Pair] = Counter()
        if self.pages and any(each.uncounted_hugepages for each in self._old.domains.values()):
            blocked.update({pair: self._inventory(pair).capacity for pair in self.pages})
        if not offers:
            return as_rows(blocked)
        occupancy, charged = Occupancy(), Counter[Pair]()
        occupancy.withheld.update(self._host.withheld)
        for domain in filter(names_hardware, self._old.domains.values()):
            occupancy.add_domain(domain)
            charged.update(self._meter.exclusive_to(domain))
        for uuid, each, name in offers:
            units, free = _units(self._host.tree, each, name, occupancy)
            inventory = self._inventory((uuid, name))
            on_offer = min(units, inventory.total - inventory.reserved)
            blocked[uuid, name] = on_offer - free - charged[uuid, name]
        return as_rows(+blocked)

    def overbooks_pages(self) -> bool:
        nodes = ((self._fleet.get(PROVIDERS, uuid), name) for uuid, name in self.pages)
        return any(node and node.unclaimed(name) < 0 for node, name in nodes)

    def spilled_pages(self, unbooked: Mapping[Pair, int]) -> Counter[Pair]:
        """Hugepages that a node is short of may be taken from any of the others."""
        short = {
            pair: self._providers[pair[0]].used.get(pair[1], 0) + unbooked[pair] - capacity
            for pair in self.pages
            if (capacity := self._inventory(pair).capacity)
        }
        spilled: Counter[Pair] = Counter()
        for pair, pages in short.items():
            for other in short if pages > 0 else ():
                spilled[other] += pages if other[1] == pair[1] and short[other] < 0 else 0
        return spilled

    def _inventory(self, pair: Pair) -> Inventory:
        provider = self._providers.get(pair[0])
        return (provider and self._host.opened(provider).inventories.get(pair[1])) or Inventory(0)


def rest_of_cores(held: Rows, wanted: Mapping[str, WantedProvider]) -> Rows:
    """The threads that a guest leaves idle on its whole cores. `wanted` is by UUID."""
    rest = [
        replace(row, amount=threads_taken(row.amount, core_widths(node)) - row.amount)
        for row in held
        if row.resource_class == PCPU and (node := wanted.get(row.provider))
    ]
    return tuple(row for row in rest if row.amount)


def _floats(domain: Domain) -> bool:
    return not all(each.nodes for each in domain.memory)


def _units(
    tree: HostTree, provider: WantedProvider, name: str, occupancy: Occupancy
) -> tuple[int, int]:
    """How many there are, and how many of them are free."""
    if name == PCPU:
        return len(provider.dedicated_cpus), sum(map(len, occupancy.free_cores(tree, provider)))
    return len(offered_functions(provider, name)), len(occupancy.free_functions(provider, name))
