"""How many guests of a flavor the scheduler would put on one host.

Asking the scheduler guest after guest is too slow for a fleet. It splits a guest over NUMA nodes
and gives it far devices before it refuses, so on most hosts the order of its choices does not
matter, and the count is a division. Only the other hosts are filled by asking it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.planning import filters
from moorage_reconciler.planning.capacity_moves import hold
from moorage_reconciler.planning.demand import Amounts, Needs
from moorage_reconciler.planning.filters import Ruling
from moorage_reconciler.planning.fit_compute import DISK_GB
from moorage_reconciler.planning.schedule_host import offer_of
from moorage_reconciler.search.capacity import Filler
from moorage_reconciler.search.explain_probe import Probe
from moorage_reconciler.search.site import Layout

_STEPS_FOR_A_GUEST = 10


class Stock(NamedTuple):
    host: Host
    layout: Layout
    providers: list[Provider]
    holders: dict[str, list[Provider]]
    """For each class that is asked for, the providers that the scheduler would take it from."""
    base: list[Provider]
    """The root, and the pool if the disk comes from one. Every guest uses them."""

    def free(self, name: str) -> int:
        return sum([max(0, each.free(name)) for each in self.holders.get(name, ())])


class Gauge:
    def __init__(self, probe: Probe, needs: Needs) -> None:
        self.needs = needs
        own = {name: amount for choice in needs.compute for name, amount in choice.items()}
        self.each = Counter(own) + Counter({DISK_GB: needs.disk_gb}) + needs.extra_totals
        """What a guest takes. Of the classes for memory, it takes only one."""
        self._probe = probe
        self._current = probe.fleet.records(PROVIDERS)
        self._compute = own.keys()
        self._traits = needs.traits.forbidden.union(*needs.traits.required)
        self._extras = Filler(needs.extras, probe.fleet) if needs.extras.groups else None
        self._order_matters = _order_matters(needs, [*own, *([DISK_GB] * bool(needs.disk_gb))])
        self._placed: dict[object, int] = {}

    def stock(self, host: Host) -> Stock:
        site, extras = self._probe.columns.site_of(host.root), self.needs.extra_totals
        providers = [self._current[uuid] for uuid in site.uuids]
        discovered = set(host.providers.values())
        holders: dict[str, list[Provider]] = {}
        for provider in providers:
            for name in provider.inventories:
                if name in extras or (name in self._compute and provider.uuid in discovered):
                    holders.setdefault(name, []).append(provider)
        base = providers[:1]
        if self.needs.disk_gb:
            if host.pool and host.pool in self._current:
                base.append(self._current[host.pool])
            if DISK_GB in base[-1].inventories:
                holders.setdefault(DISK_GB, base[-1:])
        return Stock(host, site.layout, providers, holders, base)

    def choices(self, stock: Stock) -> list[Amounts]:
        """The page sizes that the host has."""
        return [each for each in self.needs.compute if each.keys() <= stock.holders.keys()]

    def compute_slots(self, stock: Stock) -> int | None:
        """As far as CPUs and memory go. None if that is not a matter of division."""
        choices, count = self.choices(stock), self.needs.numa_nodes
        if len(choices) != 1 or not choices[0]:
            return None if choices else 0
        amounts = choices[0]
        if count is None:
            if all(_divisible(stock.holders[name], name, n) for name, n in amounts.items()):
                return min([stock.free(name) // n for name, n in amounts.items()])
            if len({each.uuid for name in amounts for each in stock.holders[name]}) > 1:
                return None
        share = {name: n // (count or 1) for name, n in amounts.items()}
        nodes = stock.holders[next(iter(share))]
        slots = [n for node in nodes if (n := slots_on(node, share))]
        if (count or 1) == 1:
            return sum(slots)
        return 0 if len(slots) < (count or 1) else min(slots) if len(slots) == count else None

    def extra_slots(self, stock: Stock) -> Steps[int]:
        assert self._extras is not None
        room = yield from self._extras.fill(stock.layout, stock.providers)
        return room.fits if room else 0

    def by_division(self, stock: Stock) -> Steps[int | None]:
        """The count but for disk, or None if only the scheduler can tell."""
        if self._order_matters or self._has_special_parts(stock):
            return None
        if filters.why_traits_differ(stock.base, self.needs):
            return 0
        slots = self.compute_slots(stock)
        if slots and self._extras:
            return min(slots, (yield from self.extra_slots(stock)))
        return slots

    def by_asking(self, stock: Stock, most: int) -> Steps[int]:
        """It fills the host, in the probe's copy of the fleet."""
        key = None if self._borrows_extras(stock) else (self._state(stock), most)
        if key not in self._placed or key is None:
            fleet, placed = self._probe.fleet, 0
            while placed < most:
                self._probe.budget.charge(_STEPS_FOR_A_GUEST)
                if isinstance(offer := offer_of(fleet, stock.host, self.needs), Ruling):
                    break
                hold(fleet, (), offer.allocations)
                placed += 1
                yield
            self._placed[key] = placed
        return self._placed[key]

    def _has_special_parts(self, stock: Stock) -> bool:
        if self._traits and any(
            not self._traits.isdisjoint(each.traits) and each is not stock.base[-1]
            for each in stock.providers[1:]
        ):
            return True
        return self._borrows_extras(stock)

    def _borrows_extras(self, stock: Stock) -> bool:
        extras = self.needs.extra_totals.keys()
        return any(
            extras & stock.providers[place].inventories.keys() for place in stock.layout.sharing
        )

    def _state(self, stock: Stock) -> tuple[object, ...]:
        """All that the scheduler reads of a host, once its disk is known to suffice."""
        nodes = tuple((each.key, each.numa_node) for each in stock.host.tree.providers)
        amounts = tuple(
            (name, each.inventories[name], each.used.get(name, 0))
            for each in stock.providers[: stock.layout.own]
            for name in each.inventories
            if name in self._compute or name in self.needs.extra_totals
        )
        parts = [(each.traits, tuple(each.inventories)) for each in (*stock.providers, *stock.base)]
        return stock.layout, nodes, amounts, tuple(parts)


def slots_on(provider: Provider, amounts: Amounts) -> int:
    slots = []
    for name, amount in amounts.items():
        inventory = provider.inventories.get(name)
        if inventory is None or not inventory.allows(amount):
            return 0
        slots.append(provider.free(name) // amount)
    return max(0, min(slots))


def _divisible(holders: Sequence[Provider], name: str, amount: int) -> bool:
    """Whether each of them gives any share of the amount that it has free."""
    for each in holders:
        units = each.inventories[name]
        if units.min_unit > 1 or units.step_size > 1:
            return False
        if units.max_unit < amount and units.max_unit < each.free(name):
            return False
    return True


def _order_matters(needs: Needs, own: list[str]) -> bool:
    """Whether the scheduler's preference for near devices could change how many fit."""
    groups = needs.extras.groups
    if not needs.extra_totals.keys().isdisjoint(own):
        return True
    if needs.extras.isolate and sum(bool(group.suffix) for group in groups) > 1:
        rivals = Counter(name for group in groups if group.suffix for name in group.resources)
        if max(rivals.values()) > 1:
            return True
    return any(
        one.resources.keys() & other.resources.keys()
        and (one.resources, one.traits) != (other.resources, other.traits)
        for one in groups
        for other in groups
    )
