"""One host of a scratch fleet, and the states that moves take it through."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage_reconciler.advice.plans.guests import MovableGuest
from moorage_reconciler.model.census import Place
from moorage_reconciler.model.consumer import Allocation
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.instance import Size
from moorage_reconciler.model.provider import Provider, Tree
from moorage_reconciler.scheduling.cells import carry_over
from moorage_reconciler.scheduling.filters import is_disabled
from moorage_reconciler.scheduling.shape import Amounts, size_of
from moorage_reconciler.scheduling.weighers import ACCELERATORS
from moorage_reconciler.usage.compute import DISK_GB
from moorage_reconciler.usage.packing import Pair

_PLENTY = 1 << 60


class HostState:
    """It never changes, so what was worked out for it holds whenever the host is back in it."""

    __slots__ = ("added", "free", "known", "tree")

    def __init__(self, free: Amounts, added: dict[Pair, int], tree: Tree | None = None) -> None:
        self.free = free
        """By class. No guest gets more, so it can rule a host out, but never in."""
        self.added = added
        """To the usage that the host began with."""
        self.tree = tree
        self.known: dict[Hashable, Any] = {}

    def after(self, rows: Iterable[Allocation], sign: int) -> "HostState":
        free, added = self.free.copy(), self.added.copy()
        for row in rows:
            name, amount = row.resource_class, sign * row.amount
            free[name] = free.get(name, 0) - amount
            added[row.provider, name] = added.get((row.provider, name), 0) + amount
        return HostState(free, added)

    def has(self, needs: Iterable[tuple[str, int]]) -> bool:
        free = self.free
        for name, amount in needs:  # noqa: SIM110 (the hottest loop of a search)
            if free.get(name, 0) < amount:
                return False
        return True


class _Sizes(NamedTuple):
    rooms: list[Amounts]
    """What each provider has when it is empty."""
    capacity: Amounts
    size: Size
    has_gpus: bool


class HostSizes:
    """Like hosts share their inventories, so these are summed once for all of them."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[_Sizes, Tree]] = {}
        """The tree keeps its inventories' IDs from being used again."""

    def of(self, tree: Tree) -> _Sizes:
        key = tuple([id(each.inventories) for each in tree.providers.values()])
        if key not in self._known:
            rooms = [
                {name: max(0, each.capacity) for name, each in provider.inventories.items()}
                for provider in tree.providers.values()
            ]
            total: Amounts = {}
            for name, amount in chain.from_iterable(map(dict.items, rooms)):
                total[name] = total.get(name, 0) + amount
            has_gpus = not ACCELERATORS.isdisjoint(total)
            self._known[key] = _Sizes(rooms, total, size_of(total), has_gpus), tree
        return self._known[key][0]


class HostSlot:
    def __init__(
        self,
        number: int,
        tree: Tree,
        host: Host | None,
        lenders: Sequence[Provider],
        is_stale: bool,
        sizes: HostSizes,
    ) -> None:
        self.number, self.base, self.host, self.lenders = number, tree, host, lenders
        self.name, self.is_stale = tree.root.name, is_stale
        self.in_service = not (is_stale or is_disabled(host, tree.root))
        self.place = Place.of(host) if host else Place(tree.root.uuid, None)
        self.lent = {name for each in lenders for name in each.inventories}
        """The classes that it can draw from outside its tree."""
        if host and host.pool:
            self.lent.add(DISK_GB)
        self.stand_in: Host | None = None
        empty = sizes.of(tree)
        used: Amounts = {}
        free = empty.capacity.copy()
        for provider, rooms in zip(tree.providers.values(), empty.rooms, strict=True):
            for name in provider.used | provider.unbooked if provider.unbooked else provider.used:
                if name in rooms:
                    used[name] = used.get(name, 0) + (taken := provider.in_use(name))
                    free[name] -= taken if taken < rooms[name] else rooms[name]
        self.size, self.has_gpus, in_use = empty.size, empty.has_gpus, size_of(used)
        self.capacity = empty.capacity
        if self.lent:
            plenty = dict.fromkeys(self.lent, _PLENTY)
            self.capacity, free = empty.capacity | plenty, free | plenty
        self.state = HostState(free, {}, tree)
        self.vcpus, self.ram_mb = in_use.vcpus, in_use.ram_mb
        """In use now."""
        self.guests: list[MovableGuest] | None = None
        """Those that began here, once they have been read."""
        self.arrivals: list[MovableGuest] = []

    @property
    def shares(self) -> tuple[float, float]:
        """Of its vCPUs and its memory."""
        return self.vcpus / (self.size.vcpus or 1), self.ram_mb / (self.size.ram_mb or 1)

    @property
    def load(self) -> float:
        return max(self.shares)

    @property
    def if_empty(self) -> HostState:
        """Only its totals mean anything."""
        return HostState(self.capacity, {})

    def tree_in(self, state: HostState) -> Tree:
        if state.tree is None:
            providers = self.base.providers | changed(self.base.providers, state.added)
            state.tree = Tree(providers[self.place.root], providers)
            carry_over(self.base, state.tree)
        return state.tree


def changed(providers: Mapping[str, Provider], added: Mapping[Pair, int]) -> dict[str, Provider]:
    """Those whose usage differs, with this added to it."""
    found: dict[str, Provider] = {}
    for (uuid, name), amount in added.items():
        if amount:
            was = found.get(uuid) or providers[uuid]
            found[uuid] = replace(was, used=was.used | {name: was.used.get(name, 0) + amount})
    return found
