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
from moorage_reconciler.model.consumer import CONSUMERS, CONSUMERS_BY_PROVIDER, Rows
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.instance import INSTANCES, migration_claims
from moorage_reconciler.model.on_host import providers_of
from moorage_reconciler.model.provider import Inventory, Provider
from moorage_reconciler.model.unbooked import Unbooked
from moorage_reconciler.usage.compute import HUGEPAGES_PREFIX, PCPU, is_compute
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
        counted, blocked = count.guests([*old.domains, *count.awaited()], {}), count.blocked()
    else:
        others = {uuid: rows for uuid, rows in old.guests.items() if uuid not in guests}
        counted, blocked = count.guests(guests, others), old.blocked
    if not (counted or blocked or old.guests or old.rows or count.pages):
        return old
    total: Counter[Pair] = Counter()
    for rows in (blocked, *counted.values()):
        total.update(amounts_of(rows))
    total += count.spilled_pages(total)
    return replace(old, guests=counted, blocked=blocked, rows=as_rows(total))


class _Count:
    def __init__(self, fleet: FleetView, host: Host, old: Unbooked) -> None:
        self._fleet, self._host, self._old = fleet, host, old
        self._wanted = {host.providers[each.key]: each for each in host.tree.providers}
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

    def awaited(self) -> list[str]:
        """The guests that have a claim beside cores of several threads, and no domain yet."""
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
                if rest := self._rest_of_cores(uuid, held):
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
