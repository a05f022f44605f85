"""Providers read as plain numbers: how they are built, which like hosts share, and what is free.

A provider's *place* is its position in a list. A *cell* is one inventory of one of them, and the
cells are numbered in the same order.
"""

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import le
from typing import NamedTuple

from msgspec import Struct

from moorage_common.exclusive import core_widths
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import (
    SHARES_VIA_AGGREGATE,
    Inventory,
    Provider,
    Tree,
    differ_in_usage_alone,
    shared,
)
from moorage_reconciler.scheduling.weighers import ACCELERATORS, COLUMNS, Figures
from moorage_reconciler.search.site import depth_first

Draws = Sequence[tuple[int, int]]
"""Pairs of a cell and the amount that is taken from it."""
CellsByClass = Mapping[str, Sequence[tuple[int, int]]]
"""Each with its max_unit."""


class InventoryAt(NamedTuple):
    """What a cell stands for."""

    place: int
    name: str
    inventory: Inventory


class Headroom(NamedTuple):
    """By cell."""

    free: list[int]
    largest: Sequence[int]
    """The max_unit."""


def cells_of(providers: Iterable[Provider], classes: Container[str]) -> list[InventoryAt]:
    return [
        InventoryAt(place, name, inventory)
        for place, provider in enumerate(providers)
        for name, inventory in provider.inventories.items()
        if name in classes
    ]


class _Hardware(Struct, frozen=True, cache_hash=True, dict=True):
    """All of some providers but their sizes and usage."""

    cells: tuple[tuple[int, str, int, int, int], ...]
    """The place, class, min_unit, max_unit and step_size."""
    traits: tuple[frozenset[str], ...]

    @cached_property
    def by_class(self) -> CellsByClass:
        found: dict[str, list[tuple[int, int]]] = {}
        for number, (_, name, _, max_unit, _) in enumerate(self.cells):
            found.setdefault(name, []).append((number, max_unit))
        return found


class _Wiring(Struct, frozen=True, cache_hash=True):
    """What hangs under what, and what the agent says each provider is."""

    parts: tuple[Hashable, ...]


class ProviderReading:
    """It does not depend on the request, so a tree keeps its own."""

    __slots__ = ("_host", "_wiring", "free", "hardware", "providers")

    hardware: _Hardware

    def __init__(self, providers: list[Provider], like: "ProviderReading | None" = None) -> None:
        """`like` is a reading of the same providers, with other usage."""
        self.providers, self.free = providers, _free(providers)
        self._host: Host | None = None
        self._wiring: Hashable = None
        if like:
            self.hardware, self._host, self._wiring = like.hardware, like._host, like._wiring
            return
        cells = [
            (place, name, held.min_unit, held.max_unit, held.step_size)
            for place, provider in enumerate(providers)
            for name, held in provider.inventories.items()
        ]
        self.hardware = shared(_Hardware(tuple(cells), tuple([each.traits for each in providers])))

    def free_figures(self) -> Figures:
        sums, cells = [0, 0, 0], self.hardware.by_class
        for name, column in COLUMNS.items():
            for cell, _ in cells.get(name, ()):
                sums[column] += self.free[cell]
        return Figures(*sums)

    def wiring(self, host: Host) -> Hashable:
        """Equal for hosts whose nodes, cores and devices lie alike."""
        if host is not self._host:
            places: dict[str | None, int] = {e.uuid: n for n, e in enumerate(self.providers)}
            parts: list[Hashable] = []
            for provider in self.providers:
                parts += places.get(provider.parent), ACCELERATORS.isdisjoint(provider.inventories)
            for each in host.tree.providers:
                place = places.get(host.providers[each.key])
                parts += each.kind, place, each.numa_node, each.cores and core_widths(each)
                parts += each.inventories
            self._host, self._wiring = host, shared(_Wiring(tuple(parts)))
        return self._wiring


def _free(providers: Iterable[Provider]) -> list[int]:
    free = []
    for provider in providers:
        used, unbooked = provider.used, provider.unbooked
        for name, held in provider.inventories.items():
            left = held.capacity - used.get(name, 0) - (unbooked.get(name, 0) if unbooked else 0)
            free.append(left if left > 0 else 0)
    return free


def carry_over(before: Tree, tree: Tree) -> bool:
    """Most changes are claims. After one, all of a reading holds but what is free.

    True if it is known that nothing has changed but that less is free.
    """
    old = before.reading
    if not isinstance(old, ProviderReading) or len(old.providers) != len(tree.providers):
        return False
    providers = []
    for was in old.providers:
        now = tree.providers.get(was.uuid)
        if now is None or not (now is was or differ_in_usage_alone(was, now)):
            return False
        providers.append(now)
    tree.reading = new = ProviderReading(providers, like=old)
    return all(map(le, new.free, old.free))


def reading_of(tree: Tree) -> ProviderReading:
    """In the search's order of places. A tree never changes, so it is read once."""
    if not isinstance(tree.reading, ProviderReading):
        tree.reading = ProviderReading(depth_first(tree))
    return tree.reading


class CellReader:
    """Reads for one request. It sees only the cells of its classes, and only its traits."""

    def __init__(self, amounts: Mapping[str, int], traits: frozenset[str]) -> None:
        self._amounts, self._traits = amounts, traits | {SHARES_VIA_AGGREGATE}
        self._views: dict[_Hardware, tuple[int, list[int], list[int]]] = {}
        self._kinds: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._views)

    def read(self, own: ProviderReading, lent: list[Provider]) -> tuple[Hashable, Headroom]:
        """With the room comes a key. It is equal for hosts that the request cannot tell apart."""
        kind, headroom = self._read(own)
        if not lent:
            return kind, headroom
        lent_kind, (free, largest) = self._read(ProviderReading(lent))
        return (kind, lent_kind), Headroom(headroom.free + free, [*headroom.largest, *largest])

    def _read(self, reading: ProviderReading) -> tuple[int, Headroom]:
        hardware, free = reading.hardware, reading.free
        kind, numbers, largest = self._views.get(hardware) or self._view(hardware)
        return kind, Headroom([free[n] for n in numbers], largest)

    def _view(self, hardware: _Hardware) -> tuple[int, list[int], list[int]]:
        numbers, largest = [], []
        marks: list[Hashable] = [self._traits & each for each in hardware.traits]
        for number, (place, name, least, most, step) in enumerate(hardware.cells):
            if name in self._amounts:
                numbers.append(number)
                largest.append(most)
                marks += place, name, least, min(most, self._amounts[name]), step
        kind = self._kinds.setdefault(tuple(marks), len(self._kinds))
        return self._views.setdefault(hardware, (kind, numbers, largest))
