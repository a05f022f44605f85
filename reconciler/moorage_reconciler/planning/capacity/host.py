"""How many guests of a flavor the scheduler would put on one host.

Asking the scheduler guest after guest is too slow for a fleet. It splits a guest over NUMA nodes
and gives it far devices before it refuses, so on most hosts the order of its choices does not
matter, and the count is a division. The usual cases where it matters are in `capacity_turns`. Only
the other hosts are filled by asking it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.planning.capacity.moves import hold
from moorage_reconciler.planning.capacity.turns import Node, Portion, Turns, bounds
from moorage_reconciler.planning.fit.compute import DISK_GB
from moorage_reconciler.planning.schedule.demand import Amounts, Needs
from moorage_reconciler.planning.schedule.filters import Ruling, Stage, why_traits_differ
from moorage_reconciler.planning.schedule.host import offer_of
from moorage_reconciler.planning.schedule.numa import holds
from moorage_reconciler.search.capacity import Filler
from moorage_reconciler.search.explain.probe import Probe
from moorage_reconciler.search.query import Query
from moorage_reconciler.search.rules import room, why_wrong_traits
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
        total = 0
        for each in self.holders.get(name, ()):
            if (free := each.inventories[name].capacity - each.used.get(name, 0)) > 0:
                total += free
        return total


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
        mine = {*own, *([DISK_GB] if needs.disk_gb else ())}
        self._entangled = not mine.isdisjoint(needs.extra_totals)
        self._kinds = Counter(
            (tuple(each.resources.items()), each.traits, needs.extras.isolate and bool(each.suffix))
            for each in needs.extras.groups
        )
        self._width = _width(needs.extras)
        self._portions = [Portion(each, needs.numa_nodes or 1) for each in needs.compute]
        self._spread: tuple[Stock, int] | None = None
        """The last host that was counted node by node, and what its nodes hold at best."""
        self._suitable: dict[tuple[frozenset[str], frozenset[str]], bool] = {}
        self.always = [name for name in own if all(name in each for each in needs.compute)]
        """The classes of CPUs and memory that it takes whatever the page size."""
        self._placed: dict[object, int] = {}

    def stock(self, host: Host) -> Stock:
        site, extras = self._probe.columns.site_of(host.root), self.needs.extra_totals
        providers = [self._current[uuid] for uuid in site.uuids]
        discovered, compute = set(host.providers.values()), self._compute
        holders: dict[str, list[Provider]] = {}
        for provider in providers:
            for name in provider.inventories:
                if name in extras or (name in compute and provider.uuid in discovered):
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
        if not (choices and choices[0]):
            return None if choices else 0
        asked = choices[0] if len(choices) == 1 else {k: n for c in choices for k, n in c.items()}
        if count is None and all(_divisible(stock.holders[k], k, n) for k, n in asked.items()):
            slots = {name: stock.free(name) // amount for name, amount in asked.items()}
            limits = [slots.pop(name) for name in self.always]
            return min([*limits, sum(slots.values())] if slots else limits)
        if count is None and len(choices) == 1 and _too_wide(stock, asked):
            return 0
        if len(choices) > 1 or (count is None and len(nodes_of(stock, asked)) > 1):
            return None
        roomy, count = [each.slots for each in self._roomy(stock, asked)[1]], count or 1
        if count == 1:
            return sum(roomy)
        return 0 if len(roomy) < count else min(roomy) if len(roomy) == count else None

    def holds_more_than(self, stock: Stock, guests: int) -> bool:
        """Whether CPUs and memory alone might."""
        if self._spread and self._spread[0] is stock:
            return self._spread[1] > guests
        return self.compute_slots(stock) != guests

    def _roomy(self, stock: Stock, amounts: Amounts) -> tuple[int, list[Node]]:
        """The unit of their levels, and the nodes with room for a guest's share."""
        portion = self._portions[self.needs.compute.index(amounts)]
        nodes = stock.holders[next(iter(amounts))]
        return portion.unit, portion.roomy(nodes)

    def by_counting(self, stock: Stock, most: int) -> Steps[int | None]:
        """The count, up to `most`, or None if only the scheduler can tell."""
        if (bearers := self._trait_bearers(stock)) is None:
            return None
        if self._width != 1 and why_traits_differ(bearers, self.needs):
            return 0
        if self._extras and not self._width:
            if (slots := self.compute_slots(stock)) is None or self._devices_are_contested(stock):
                return None
            return slots and min(most, slots, (yield from self._extra_slots(self._extras, stock)))
        devices = self._devices(stock, bearers) if self._width else {}
        surely = most
        if self._width:
            surely, at_best = bounds(devices.values(), self._width)
            most = min(most, at_best)
        choices = self.choices(stock)
        spread = self.needs.numa_nodes and len(choices) == 1 and choices[0]
        if most and not spread:
            if (slots := self.compute_slots(stock)) is None:
                return None
            if (most := min(most, slots)) <= surely:
                return most
            if len(choices) != 1 or not choices[0]:
                return None
        return most and self._by_turns(stock, choices[0], devices, surely, most)

    def _by_turns(
        self, stock: Stock, amounts: Amounts, devices: dict[str, int], surely: int, most: int
    ) -> int | None:
        """`surely` is how many the devices serve in any order."""
        count, width = self.needs.numa_nodes, self._width
        unit, nodes = self._roomy(stock, amounts)
        if count:
            at_worst, at_best = bounds([each.slots for each in nodes], count)
            self._spread = stock, at_best
            if (most := min(most, at_best)) <= min(surely, at_worst):
                return most
        turns = Turns(stock.providers, nodes, count or 1, width)
        in_best_order = bool(count) and turns.takes_the_roomiest()
        if in_best_order and not width:
            return most
        turns.locate(stock.host, devices)
        if in_best_order and turns.always_finds_a_device_near():
            return most
        placed = turns.play(unit, most)
        if count or placed == most:
            return placed
        # The rest are split over nodes, so only their devices can refuse them.
        at_worst, at_best = bounds(turns.device_slots, width)
        left = min(most - placed, at_best)
        return placed + left if left <= at_worst else None

    def takes_one(self, stock: Stock) -> Steps[bool]:
        """For a host that lacks no trait, and no class in total."""
        bearers = self._trait_bearers(stock)
        if bearers is not None and any(
            self.surely_holds(stock, amounts) for amounts in self.choices(stock)
        ):
            if self._width != 1 and why_traits_differ(bearers, self.needs):
                return False
            if self._width:
                return len(self._devices(stock, bearers)) >= self._width
            return not self._extras or bool((yield from self._extra_slots(self._extras, stock)))
        if self.compute_slots(stock) == 0:
            return False
        answer = offer_of(self._probe.fleet, stock.host, self.needs)
        return not (isinstance(answer, Ruling) and answer.stage >= Stage.TRAITS)

    def surely_holds(self, stock: Stock, amounts: Amounts) -> bool:
        if count := self.needs.numa_nodes:
            share = {name: amount // count for name, amount in amounts.items()}
            return sum(holds(node, share) for node in nodes_of(stock, amounts)) >= count
        return all(
            sum([room(each, name) for each in stock.holders[name]]) >= amount
            and _divisible(stock.holders[name], name, 1)
            for name, amount in amounts.items()
        )

    @staticmethod
    def _extra_slots(extras: Filler, stock: Stock) -> Steps[int]:
        filled = yield from extras.fill(stock.layout, stock.providers)
        return filled.fits if filled else 0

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

    def _devices_are_contested(self, stock: Stock) -> bool:
        """Whether the scheduler's preference for near devices could change how many fit."""
        if self._kinds.total() < 2:
            return False
        taken: set[str] = set()
        for (resources, traits, isolated), count in self._kinds.items():
            holders = (each for name, _ in resources for each in stock.holders.get(name, ()))
            suitable = {each.uuid for each in holders if not why_wrong_traits(each, traits)}
            if not taken.isdisjoint(suitable) or (isolated and 1 < count < len(suitable)):
                return True
            taken |= suitable
        return False

    def _trait_bearers(self, stock: Stock) -> list[Provider] | None:
        """Providers with the traits that every guest gets here, apart from its one device's.

        None if that depends on the scheduler's choices, or the host is special in another way.
        """
        if self._entangled or self._borrows_extras(stock):
            return None
        traits, holders = self._traits, stock.holders
        if not traits or all(traits.isdisjoint(each.traits) for each in stock.providers[1:]):
            return stock.base
        nodes = [each for name in self._compute for each in holders.get(name, ())]
        if len({traits & each.traits for each in nodes}) > 1:
            return None
        devices = (each for name in self.needs.extra_totals for each in holders.get(name, ()))
        if self._width != 1 and any(not traits.isdisjoint(each.traits) for each in devices):
            return None
        return stock.base + nodes[:1]

    def _devices(self, stock: Stock, bearers: list[Provider]) -> dict[str, int]:
        """How many guests each device can serve, in the order that the search takes them."""
        group, found = self.needs.extras.groups[0], {}
        borne = traits = self._traits
        if traits:
            borne = frozenset[str]().union(*[traits & each.traits for each in bearers])
        for each in stock.holders.get(next(iter(group.resources)), ()):
            if (suits := self._suitable.get(key := (borne, each.traits))) is None:
                suits = self._suitable[key] = not (
                    why_wrong_traits(each, group.traits)
                    or why_traits_differ((*bearers, each), self.needs)
                )
            if suits and (slots := slots_on(each, group.resources)):
                found[each.uuid] = slots
        return found

    def _borrows_extras(self, stock: Stock) -> bool:
        extras, places = self.needs.extra_totals.keys(), stock.layout.sharing
        return bool(places and extras) and any(
            extras & stock.providers[place].inventories.keys() for place in places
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


def _width(extras: Query) -> int:
    """How many like devices, all different, a guest takes. 0 if that is not all that it takes."""
    if not extras.groups:
        return 0
    first, *others = extras.groups
    if not first.suffix:
        return int(not others and len(first.resources) == 1)
    alike = all((e.resources, e.traits) == (first.resources, first.traits) for e in others)
    return len(extras.groups) if alike and (extras.isolate or not others) else 0


def _too_wide(stock: Stock, amounts: Amounts) -> bool:
    return any(sum([room(each, k) for each in stock.holders[k]]) < n for k, n in amounts.items())


def slots_on(provider: Provider, amounts: Amounts) -> int:
    fewest = 0
    for name, amount in amounts.items():
        inventory = provider.inventories.get(name)
        if inventory is None or not inventory.allows(amount):
            return 0
        if (slots := (inventory.capacity - provider.used.get(name, 0)) // amount) <= 0:
            return 0
        if not fewest or slots < fewest:
            fewest = slots
    return fewest


def _divisible(holders: Sequence[Provider], name: str, amount: int) -> bool:
    """Whether each of them gives any share of the amount that it has free."""
    for each in holders:
        units = each.inventories[name]
        if units.min_unit > 1 or units.step_size > 1:
            return False
        if units.max_unit < amount and units.max_unit < each.free(name):
            return False
    return True


def nodes_of(stock: Stock, amounts: Amounts) -> list[Provider]:
    return list({each.uuid: each for name in amounts for each in stock.holders[name]}.values())
