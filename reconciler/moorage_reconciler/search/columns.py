"""The fleet by columns: for each place in a site, the set of sites where something holds."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TypeVar

from moorage_reconciler.model.provider import Provider, Tree
from moorage_reconciler.search.bits import Bits, flipped
from moorage_reconciler.search.rules import room
from moorage_reconciler.search.site import TreeOutline, TreeWithLenders

K = TypeVar("K")
J = TypeVar("J")

Units = tuple[int, int]
"""min_unit and step_size."""

_PAGE = 256


class Mark(enum.IntEnum):
    """Something about the provider in a place that no claim changes."""

    PRESENT = enum.auto()
    LENT = enum.auto()
    """Also by the UUID of the provider."""
    LENT_BY = enum.auto()
    TRAIT = enum.auto()
    AGGREGATE = enum.auto()


@dataclass(slots=True)
class Sites:
    """A list by slot. It is kept in pages, so that a copy shares all that stay the same."""

    pages: list[tuple[TreeWithLenders, ...]] = field(default_factory=list)

    def __len__(self) -> int:
        return (len(self.pages) - 1) * _PAGE + len(self.pages[-1]) if self.pages else 0

    def __getitem__(self, slot: int) -> TreeWithLenders:
        return self.pages[slot // _PAGE][slot % _PAGE]

    def __setitem__(self, slot: int, site: TreeWithLenders) -> None:
        """The slot may be the one after the last."""
        number, at = divmod(slot, _PAGE)
        if number == len(self.pages):
            self.pages.append(())
        page = self.pages[number]
        self.pages[number] = (*page[:at], site, *page[at + 1 :])

    def at(self, slots: Iterable[int]) -> list[TreeWithLenders]:
        pages = self.pages
        return [pages[slot // _PAGE][slot % _PAGE] for slot in slots]


@dataclass(slots=True)
class Columns:
    """Each site has a slot, which is its bit in every set."""

    sites: Sites = field(default_factory=Sites)
    slots: dict[str, int] = field(default_factory=dict)
    """By the UUID of the root."""
    lenders: dict[str, Tree] = field(default_factory=dict)
    layouts: dict[TreeOutline, Bits] = field(default_factory=dict)
    marks: dict[tuple[Mark, str], dict[int, Bits]] = field(default_factory=dict)
    units: dict[str, dict[tuple[int, Units], Bits]] = field(default_factory=dict)
    """By class and place, the inventories that do not give every amount."""
    rooms: dict[str, dict[int, tuple[Bits, ...]]] = field(default_factory=dict)
    """By class and place, the room left, in bit slices."""

    def marked(self, mark: Mark, name: str = "") -> dict[int, Bits]:
        return self.marks.get((mark, name), {})

    def site_of(self, root: str) -> TreeWithLenders:
        return self.sites[self.slots[root]]

    def toggle_site(self, site: TreeWithLenders, bit: Bits) -> None:
        """Enter a site, or take it out again."""
        _toggle(self.layouts, site.layout, bit)
        for place, provider in enumerate(site.providers(self.lenders)):
            for mark in _marks_of(provider, lent=place >= site.layout.own):
                _toggle_within(self.marks, mark, place, bit)
            for name, units in units_of(provider).items():
                _toggle_within(self.units, name, (place, units), bit)
            for name in provider.inventories:
                self._flip_room(name, place, bit, room(provider, name))

    def toggle_all(self, other: "Columns", first_slot: int) -> None:
        """Do what toggling its sites would, with their slots counted from this one."""
        for layout, sites in other.layouts.items():
            _toggle(self.layouts, layout, sites << first_slot)
        for mark, places in other.marks.items():
            for place, sites in places.items():
                _toggle_within(self.marks, mark, place, sites << first_slot)
        for name, kinds in other.units.items():
            for kind, sites in kinds.items():
                _toggle_within(self.units, name, kind, sites << first_slot)
        for name, rooms in other.rooms.items():
            own = self.rooms.setdefault(name, {})
            for place, slices in rooms.items():
                pairs = zip_longest(own.get(place, ()), slices, fillvalue=0)
                own[place] = tuple(old ^ new << first_slot for old, new in pairs)
                if not any(own[place]):
                    del own[place]

    def change_room(self, place: int, sites: Bits, old: Provider, new: Provider) -> None:
        for name in new.inventories:
            self._flip_room(name, place, sites, room(old, name) ^ room(new, name))

    def copy(self, same_structure: "Columns | None") -> "Columns":
        """A copy to read. It shares what it can with an earlier one, if only usage has changed."""
        structure = same_structure or Columns(
            slots=self.slots.copy(),
            layouts=self.layouts.copy(),
            marks={mark: places.copy() for mark, places in self.marks.items()},
            units={name: places.copy() for name, places in self.units.items()},
        )
        rooms = {name: places.copy() for name, places in self.rooms.items()}
        sites = Sites(self.sites.pages.copy())
        return replace(structure, sites=sites, lenders=self.lenders.copy(), rooms=rooms)

    def _flip_room(self, name: str, place: int, sites: Bits, difference: int) -> None:
        if difference:
            places = self.rooms.setdefault(name, {})
            places[place] = flipped(places.get(place, ()), sites, difference)
            if not any(places[place]):
                del places[place]


def _toggle(sets: dict[K, Bits], key: K, bit: Bits) -> None:
    if bits := sets.get(key, 0) ^ bit:
        sets[key] = bits
    else:
        del sets[key]


def _toggle_within(nested: dict[J, dict[K, Bits]], outer: J, key: K, bit: Bits) -> None:
    sets = nested.setdefault(outer, {})
    _toggle(sets, key, bit)
    if not sets:
        del nested[outer]


def units_of(provider: Provider) -> dict[str, Units]:
    return {
        name: (each.min_unit, each.step_size)
        for name, each in provider.inventories.items()
        if each.min_unit > 1 or each.step_size > 1
    }


def _marks_of(provider: Provider, lent: bool) -> Iterator[tuple[Mark, str]]:
    yield Mark.PRESENT, ""
    if lent:
        yield Mark.LENT, ""
        yield Mark.LENT, provider.uuid
        yield Mark.LENT_BY, provider.root
    for trait in provider.traits:
        yield Mark.TRAIT, trait
    for aggregate in set(provider.aggregates):
        yield Mark.AGGREGATE, aggregate
