"""Does it fit? `Placer.fit` is the one answer, for the scheduler, explain, capacity and moves."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from moorage_reconciler.model.consumer import Allocation
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import PROVIDERS, Provider, Tree
from moorage_reconciler.scheduling import filters
from moorage_reconciler.scheduling.cells import CellReader, reading_of
from moorage_reconciler.scheduling.extras import STEPS_FOR_A_HOST, Matcher
from moorage_reconciler.scheduling.filters import Circumstances
from moorage_reconciler.scheduling.fitting import CellChoice, Fitting, Locality
from moorage_reconciler.scheduling.reasons import RANK, Refusal, Stage
from moorage_reconciler.scheduling.shape import Shape
from moorage_reconciler.scheduling.stock import Stock, why_no_disk
from moorage_reconciler.search.budget import Budget, TooMuchWork
from moorage_reconciler.search.site import lent_to
from moorage_reconciler.usage.compute import DISK_GB

_MOST_REMEMBERED = 10_000
_MOST_LAYOUTS = 256
_TOO_HARD = "its groups of resources take too long to match"


class Assignment(NamedTuple):
    """Where on a host a guest goes."""

    locality: Locality
    allocations: tuple[Allocation, ...]
    mappings: Mapping[str, list[str]]
    """The provider that meets each group of `Shape.extras` that has a suffix."""
    idle_threads: tuple[Allocation, ...]
    """The rest of the cores that it is given part of. Nobody else can have them."""

    @property
    def ports(self) -> dict[str, str]:
        """The provider of each SR-IOV network's VF."""
        return {suffix: each[0] for suffix, each in self.mappings.items() if suffix[:1] == "."}


class _Layout(NamedTuple):
    """An assignment by place, which holds for every host with the same build and room."""

    locality: Locality
    rows: list[tuple[int, str, int]]
    places: Mapping[str, int]
    idle: list[tuple[int, str, int]]

    def on(self, providers: Sequence[Provider]) -> Assignment:
        rows = tuple([Allocation(providers[at].uuid, name, n) for at, name, n in self.rows])
        if not (self.places or self.idle):
            return Assignment(self.locality, rows, {}, ())
        mappings = {suffix: [providers[at].uuid] for suffix, at in self.places.items()}
        idle = tuple(Allocation(providers[at].uuid, name, n) for at, name, n in self.idle)
        return Assignment(self.locality, rows, mappings, idle)


class Placer:
    """For one shape. It remembers how like hosts are built, and nothing of any one host."""

    def __init__(
        self,
        shape: Shape,
        budget: Budget | None = None,
        lent_to: Callable[[FleetView, Tree], list[Provider]] = lent_to,
    ) -> None:
        """Without a budget for all hosts, each has its own, and is refused if it runs out."""
        self.shape = shape
        self._budget, self._lent_to = budget, lent_to
        self._forget()

    def fit(self, fleet: FleetView, host: Host, given: Circumstances) -> Assignment | Refusal:
        tree = fleet.tree(host.root)
        answer = self.lasting_fit(fleet, host, tree) if tree else filters.DISABLED
        if isinstance(answer, Refusal):
            return answer
        return self.why_not_now(fleet, host, given) or answer

    def lasting_fit(self, fleet: FleetView, host: Host, tree: Tree) -> Assignment | Refusal:
        """The half of `fit` that holds until the host or its tree changes."""
        if refusals := filters.lasting_refusals(host, tree.root, self.shape):
            return refusals[0]
        try:
            stock = self.read(fleet, host, tree)
            if not stock.short_of_disk() and (layout := self._layout(stock)):
                return layout.on(stock.providers)
        except TooMuchWork:
            if self._budget:
                raise
            return Refusal("groups_compete", _TOO_HARD, stage=Stage.LOCALITY, for_tenant=_TOO_HARD)
        return min(stock.shortages(), key=_rank)

    def why_not_now(self, fleet: FleetView, host: Host, given: Circumstances) -> Refusal | None:
        """The other half. A pool's room belongs here: it changes with claims on other hosts."""
        refusals = self._full_pool(fleet, host) or filters.passing_refusals(host, given)
        return refusals[0] if refusals else None

    def refusals(self, fleet: FleetView, host: Host, given: Circumstances) -> list[Refusal]:
        """`fit` stops at the first. This goes on, as if each had been put right."""
        if (tree := fleet.tree(host.root)) is None:
            return [filters.DISABLED]
        found = filters.lasting_refusals(host, tree.root, self.shape)
        if filters.DISABLED in found:
            opened = {uuid: filters.enabled(host, each) for uuid, each in tree.providers.items()}
            tree = Tree(opened[host.root], opened)
        mended = bool(found and filters.why_no_build(host, self.shape))
        stock = self.read(fleet, host, tree, mended)
        if not stock.choose():
            found += stock.shortages()
        found += self._full_pool(fleet, host) + filters.passing_refusals(host, given)
        return sorted(found, key=_rank)

    def read(self, fleet: FleetView, host: Host, tree: Tree, mended: bool = False) -> Stock:
        """Hosts that are built alike get the same `Fitting`, so the key has all that one reads.

        Devices that the agent cannot give have no room, unless they are taken to be `mended`.
        """
        if self._budget is None:
            if self._matcher.kept + len(self._reader) > _MOST_REMEMBERED:
                self._forget()
            self._matcher.budget = Budget(STEPS_FOR_A_HOST)
        own = reading_of(tree)
        lent = self._lent_to(fleet, tree) if self.shape.extras.groups else []
        providers = own.providers + lent
        offering, store = len(providers), 0
        if pool := self._pool(fleet, host):
            if pool not in providers:  # It gives nothing but the disk.
                lent, providers = [*lent, pool], [*providers, pool]
            store = providers.index(pool)
        kind, headroom = self._reader.read(own, lent)
        key = kind, own.wiring(host), store, offering
        if (fitting := self._fittings.get(key)) is None:
            fitting = self._fittings[key] = Fitting(self._matcher, host, providers, store, offering)
        if unusable := () if mended else filters.unusable_devices(host, self.shape):
            for cell, (place, _, _) in enumerate(fitting.cells):
                if providers[place].uuid in unusable:
                    headroom.free[cell] = 0
        return Stock(self.shape, fitting, headroom, providers, unusable)

    def _forget(self) -> None:
        self._matcher = Matcher(self.shape, self._budget or Budget())
        self._reader = CellReader(self.shape.each, self._matcher.traits)
        self._fittings: dict[Hashable, Fitting] = {}
        self._layouts: dict[Hashable, _Layout | None] = {}

    def _pool(self, fleet: FleetView, host: Host) -> Provider | None:
        return fleet.get(PROVIDERS, host.pool) if host.pool and self.shape.disk_gb else None

    def _full_pool(self, fleet: FleetView, host: Host) -> list[Refusal]:
        pool = host.pool and self._pool(fleet, host)
        return why_no_disk(pool, self.shape) if pool else []

    def _layout(self, stock: Stock) -> _Layout | None:
        fitting, (free, largest) = stock.fitting, stock.headroom
        if fitting.disk is not None and not self.shape.entangled:
            free = free[: fitting.disk] + free[fitting.disk + 1 :]  # It decides nothing here.
        if (key := (fitting, *free, *largest)) not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            choice = fitting.best(stock.headroom)
            self._layouts[key] = _layout_of(fitting, choice) if choice else None
        return self._layouts[key]


def _layout_of(fitting: Fitting, choice: CellChoice) -> _Layout:
    amounts, idle = {fitting.store: {DISK_GB: fitting.shape.disk_gb}}, []
    for cell, amount in choice.amounts().items():
        place, name, _ = fitting.cells[cell]
        held = amounts.setdefault(place, {})
        held[name] = held.get(name, 0) + amount
        if rest := fitting.taken(cell, amount) - amount:
            idle.append((place, name, rest))
    rows = [(at, name, n) for at, held in amounts.items() for name, n in held.items() if n]
    return _Layout(choice.locality, rows, choice.match.places, idle)


def _rank(refusal: Refusal) -> int:
    return RANK[refusal.reason]
