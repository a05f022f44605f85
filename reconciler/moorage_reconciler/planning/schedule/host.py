"""The best way for one host to take a request, or the reason that it has none.

The answer depends only on the host and its tree, so it holds until either changes.
"""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from moorage_reconciler.model.consumer import Allocation, rows_of
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import PROVIDERS, Provider, Tree
from moorage_reconciler.planning.fit.compute import DISK_GB, is_device
from moorage_reconciler.planning.schedule import filters
from moorage_reconciler.planning.schedule.demand import Amounts, Needs
from moorage_reconciler.planning.schedule.filters import Ruling, Stage
from moorage_reconciler.planning.schedule.numa import Cells, even_layouts, split_layouts
from moorage_reconciler.planning.schedule.weighers import accelerators_of
from moorage_reconciler.search.budget import Budget, TooMuchWork
from moorage_reconciler.search.candidates import Candidate
from moorage_reconciler.search.demand import Demand
from moorage_reconciler.search.rules import room, why_no_room
from moorage_reconciler.search.site import arrange, lenders_to
from moorage_reconciler.search.solve import solve

_MOST_DEVICE_CHOICES = 256
_SEARCH_STEPS = 20_000
_NEVER_LENT = frozenset(["PGPU", "VGPU", "SRIOV_NET_VF", "PCI_DEVICE"])
_NO_EXTRAS = Candidate({}, {})


class Locality(IntEnum):
    """Lower is better, and counts for more than any weigher."""

    LOCAL = 0
    FAR_DEVICES = 1
    SPLIT = 2
    NOWHERE = 3


class Offer(NamedTuple):
    locality: Locality
    allocations: tuple[Allocation, ...]
    mappings: Mapping[str, list[str]]
    """The providers that meet each group of `Needs.extras`, by suffix."""


def at_best(host: Host, tree: Tree, needs: Needs) -> Locality:
    """A quick bound that no offer of this host can beat."""
    if _why_filtered(host, tree, needs):
        return Locality.NOWHERE
    providers = tree.providers.values()
    for name in needs.extra_totals.keys() & _NEVER_LENT:
        if not any(name in each.inventories for each in providers):
            return Locality.NOWHERE
    best = Locality.NOWHERE
    for amounts in needs.compute:
        rooms = [([room(each, name) for each in providers], n) for name, n in amounts.items()]
        if all(max(free) >= amount for free, amount in rooms):
            return Locality.LOCAL
        if all(sum(free) >= amount for free, amount in rooms):
            best = Locality.LOCAL if needs.numa_nodes else Locality.SPLIT
    return best


def offer_of(fleet: FleetView, host: Host, needs: Needs) -> Offer | Ruling:
    """The room in a shared pool is not checked: it changes with every claim on any of its hosts."""
    tree = fleet.tree(host.root)
    if tree is None:
        return Ruling(Stage.ENABLED, "no host is enabled")
    try:
        return _why_filtered(host, tree, needs) or _Fitting(fleet, host, tree, needs).best()
    except TooMuchWork:
        return Ruling(Stage.LOCALITY, "its groups of resources take too long to match")


def _why_filtered(host: Host, tree: Tree, needs: Needs) -> Ruling | None:
    return (
        filters.why_closed(host, tree.root)
        or filters.why_no_launches(host, needs)
        or filters.why_other_zone(host, needs)
        or filters.why_no_volumes(host, needs)
    )


class _Fitting:
    def __init__(self, fleet: FleetView, host: Host, tree: Tree, needs: Needs) -> None:
        self._fleet, self._tree, self._needs = fleet, tree, needs
        self._wanted = {host.providers[each.key]: each for each in host.tree.providers}
        self._pool = fleet.get(PROVIDERS, host.pool) if host.pool else None
        self._lenders = lenders_to(tree, fleet) if needs.extras.groups else {}
        self._budget = Budget(_SEARCH_STEPS)
        self._base = [tree.root, self._pool] if self._pool and needs.disk_gb else [tree.root]

    def best(self) -> Offer | Ruling:
        needs = self._needs
        if ruling := self._why_no_traits() or self._why_no_disk() or self._why_no_extras():
            return ruling
        shortages = [self._shortage(amounts) for amounts in needs.compute]
        choices = [each for each, short in zip(needs.compute, shortages, strict=True) if not short]
        if not choices and (shortage := shortages[-1]):
            return shortage
        for split in (False,) if needs.numa_nodes else (False, True):
            for near in (True, False) if needs.extras.groups else (True,):
                for cells in self._layouts(choices, split):
                    if extras := self._extras(cells, near):
                        locality = Locality.LOCAL if near else Locality.FAR_DEVICES
                        return self._offer(Locality.SPLIT if split else locality, cells, extras)
        return self._why_nothing_matched(choices)

    def _why_no_traits(self) -> Ruling | None:
        if not self._needs.traits:
            return None
        everything = [*self._base, *self._tree.providers.values(), *self._lent()]
        offered = frozenset[str]().union(*(each.traits for each in everything))
        if missing := self._needs.traits.first_missing(offered):
            return filters.lacks_trait(missing)
        if not self._needs.traits.forbidden.isdisjoint(self._tree.root.traits):
            return filters.why_traits_differ(everything, self._needs)
        return None

    def _why_no_disk(self) -> Ruling | None:
        amount = self._needs.disk_gb
        if amount and not self._pool and why_no_room(self._tree.root, DISK_GB, amount):
            return filters.lacks(DISK_GB, amount)
        return None

    def _why_no_extras(self) -> Ruling | None:
        for name, amount in self._needs.extra_totals.items():
            providers = (*self._tree.providers.values(), *self._lent())
            if sum(max(0, each.free(name)) for each in providers) < amount:
                return filters.lacks(name, amount)
        return None

    def _shortage(self, amounts: Amounts) -> Ruling | None:
        for name, amount in amounts.items():
            if sum(room(node, name) for node in self._tree.providers.values()) < amount:
                return filters.lacks(name, amount)
        return None

    def _why_nothing_matched(self, choices: list[Amounts]) -> Ruling:
        count = self._needs.numa_nodes
        if not any(True for _ in self._layouts(choices, split=False)):
            if count:
                return Ruling(
                    Stage.LOCALITY, f"no suitable host has room for hw:numa_nodes={count}"
                )
            if not any(True for _ in self._layouts(choices, split=True)):
                classes = " and ".join(choices[0])
                return Ruling(Stage.LOCALITY, f"no suitable host gives {classes} in these amounts")
        wanted = ", ".join(self._needs.extra_totals) or "CPUs and memory"
        return Ruling(Stage.LOCALITY, f"no suitable host has {wanted} free with the right traits")

    def _layouts(self, choices: list[Amounts], split: bool) -> Iterator[Cells]:
        for amounts in choices:
            if not amounts:
                yield {}
            elif split:
                yield from split_layouts(self._nodes(amounts), amounts)
            else:
                yield from even_layouts(self._nodes(amounts), amounts, self._needs.numa_nodes or 1)

    def _nodes(self, amounts: Amounts) -> list[Provider]:
        """The roomiest first, but those beside a GPU last: they are kept for the GPU's guests."""
        providers = self._tree.providers
        beside_gpu = {each.parent for each in accelerators_of(self._tree)}
        nodes = [
            providers[uuid]
            for uuid, wanted in self._wanted.items()
            if uuid in providers
            and not is_device(wanted)
            and not amounts.keys().isdisjoint(wanted.inventories)
        ]

        def rank(node: Provider) -> tuple[bool, float]:
            return node.uuid in beside_gpu, -min(room(node, k) / n for k, n in amounts.items())

        return sorted(nodes, key=rank)

    def _extras(self, cells: Cells, near: bool) -> Candidate | None:
        providers = self._tree.providers
        for extras in self._searched(cells, near) if self._needs.extras.groups else (_NO_EXTRAS,):
            used = (
                providers.get(uuid) or self._lenders[uuid].providers[uuid]
                for uuid in (*cells, *extras.allocations)
            )
            if not filters.why_traits_differ((*self._base, *used), self._needs):
                return extras
        return None

    def _searched(self, cells: Cells, near: bool) -> Iterator[Candidate]:
        site = arrange(self._near(cells) if near else self._tree, self._lenders)
        demand = Demand(self._needs.extras, self._fleet)
        solutions = solve(demand, site.layout, site.providers(self._lenders), self._budget)
        for solution in islice(filter(None, solutions), _MOST_DEVICE_CHOICES):
            uuids = [site.uuids[place] for place in solution]
            yield Candidate(demand.allocations(uuids), demand.mappings(uuids))

    def _near(self, cells: Cells) -> Tree:
        """The tree without the devices of other nodes. On a flat host, none is far."""
        nodes = {self._wanted[uuid].numa_node for uuid in cells}
        if None in nodes or not nodes:
            return self._tree
        far = {
            uuid
            for uuid, wanted in self._wanted.items()
            if is_device(wanted) and wanted.numa_node not in (None, *nodes)
        }
        providers = self._tree.providers
        return Tree(self._tree.root, {k: each for k, each in providers.items() if k not in far})

    def _lent(self) -> list[Provider]:
        return [tree.providers[uuid] for uuid, tree in self._lenders.items()]

    def _offer(self, locality: Locality, cells: Cells, extras: Candidate) -> Offer:
        disk = {(self._pool or self._tree.root).uuid: {DISK_GB: self._needs.disk_gb}}
        amounts: Cells = {}
        for part in (cells, disk, extras.allocations):
            for uuid, held in part.items():
                summed = amounts.setdefault(uuid, {})
                summed.update({name: summed.get(name, 0) + n for name, n in held.items()})
        return Offer(locality, rows_of(amounts), extras.mappings)
