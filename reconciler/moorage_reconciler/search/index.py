"""Keeps the columns up with the fleet. A write only notes its trees; the next search catches up."""

import heapq
from collections.abc import Collection, Iterable
from weakref import WeakValueDictionary

from moorage_reconciler.model.fleet import Fleet, FleetSnapshot, Steps
from moorage_reconciler.model.provider import Provider, Tree
from moorage_reconciler.model.table import Changes
from moorage_reconciler.search.bits import Bits, members, union
from moorage_reconciler.search.columns import Columns, Mark, units_of
from moorage_reconciler.search.site import TreeWithLenders, aggregates_of, arrange, shares

_TREES_BETWEEN_PAUSES = 16
_MOST_NEWCOMERS = 1024


class SearchIndex:
    """A change of usage flips a few bits in place.

    Any other change takes the tree's site out and enters it afresh, and does the same for the
    sites that borrow from the tree.
    """

    def __init__(self, fleet: Fleet, stale: Iterable[str]) -> None:
        self._fleet = fleet
        self._columns = Columns()
        self._newcomers, self._first_newcomer = Columns(), 0
        """The last sites' bits. A set costs as much as its highest slot, so these gather apart."""
        self._free_slots: list[int] = []
        self._lending: dict[str, Tree] = {}
        """The trees that have sharing providers, as their borrowers' columns show them."""
        self._lenders_in: dict[str, set[str]] = {}
        """The UUIDs of sharing providers, by aggregate."""
        self._stale = dict.fromkeys(stale)
        self._snapshot = Columns()
        self._behind = self._restructured = False

    def snapshot(self) -> Steps[Columns]:
        """The fleet as it is when this returns. Later writes leave the snapshot alone."""
        # Pauses are rationed, so that a stream of writes cannot keep a search waiting for ever.
        pauses = 4 * max(len(self._columns.slots), len(self._stale)) // _TREES_BETWEEN_PAUSES
        while self._stale:
            for done, root in enumerate(list(self._stale), 1):
                if root in self._stale:  # Another search may have seen to it.
                    self._refresh(root)
                if done % _TREES_BETWEEN_PAUSES == 0 and (pauses := pauses - 1) >= 0:
                    yield
        if self._behind:
            self._admit_newcomers()
            self._snapshot = self._columns.copy(None if self._restructured else self._snapshot)
            self._behind = self._restructured = False
        return self._snapshot

    def note(self, _: Changes, roots: Collection[str]) -> None:
        for root in roots:
            self._stale[root] = None

    def fork(self, fleet: FleetSnapshot) -> "SearchIndex":
        """For a snapshot of this fleet. Call it right after `snapshot`."""
        fork = SearchIndex(fleet, fleet.differing_roots)
        fork._columns, fork._snapshot = self._columns.copy(None), self._snapshot
        fork._first_newcomer = self._first_newcomer
        fork._free_slots, fork._lending = self._free_slots.copy(), self._lending.copy()
        fork._lenders_in = {name: uuids.copy() for name, uuids in self._lenders_in.items()}
        return fork

    def _refresh(self, root: str) -> None:
        self._behind = True
        tree = self._fleet.tree(root)
        self._refresh_lending(root, tree)
        slot = self._columns.slots.get(root)
        if tree and slot is not None and _same_structure(self._columns.sites[slot].tree, tree):
            self._change_usage(slot, tree)
        else:
            self._restructured = True
            self._remove(root)
            if tree:
                self._enter(tree)
        del self._stale[root]

    def _change_usage(self, slot: int, tree: Tree) -> None:
        site = self._columns.sites[slot]
        self._columns.sites[slot] = TreeWithLenders(tree, site.uuids, site.layout)
        for place, uuid in enumerate(site.uuids[: site.layout.own]):
            old, new = site.tree.providers[uuid], tree.providers[uuid]
            if old is not new:
                self._columns.change_room(place, 1 << slot, old, new)

    def _enter(self, tree: Tree) -> None:
        columns = self._columns
        lenders = {
            uuid: columns.lenders[uuid]
            for aggregate in aggregates_of(tree)
            for uuid in self._lenders_in.get(aggregate, ())
            if uuid not in tree.providers
        }
        site = arrange(tree, lenders)
        slot = heapq.heappop(self._free_slots) if self._free_slots else len(columns.sites)
        columns.sites[slot] = site
        columns.slots[tree.root.uuid] = slot
        if slot < self._first_newcomer:
            columns.toggle_site(site, 1 << slot)
        else:
            self._newcomers.lenders = columns.lenders
            self._newcomers.toggle_site(site, 1 << slot - self._first_newcomer)
            if slot - self._first_newcomer >= _MOST_NEWCOMERS:
                self._admit_newcomers()

    def _admit_newcomers(self) -> None:
        if self._first_newcomer < len(self._columns.sites):
            self._columns.toggle_all(self._newcomers, self._first_newcomer)
            self._newcomers, self._first_newcomer = Columns(), len(self._columns.sites)

    def _marked(self, mark: Mark, name: str) -> dict[int, Bits]:
        self._admit_newcomers()
        return self._columns.marked(mark, name)

    def _remove(self, root: str) -> None:
        if (slot := self._columns.slots.pop(root, None)) is not None:
            self._columns.toggle_site(self._columns.sites[slot], 1 << slot)
            heapq.heappush(self._free_slots, slot)

    def _refresh_lending(self, root: str, tree: Tree | None) -> None:
        old = self._lending.get(root)
        if old and tree and _same_structure(old, tree):
            self._change_lent_usage(old, tree)
            return
        if old:
            self._stop_lending(old)
        if tree and _lenders_of(tree):
            self._start_lending(tree)

    def _change_lent_usage(self, old: Tree, tree: Tree) -> None:
        """One change to a column serves all the borrowers in it."""
        self._lending[tree.root.uuid] = tree
        for lender in _lenders_of(tree):
            self._columns.lenders[lender.uuid] = tree
            for place, borrowers in self._marked(Mark.LENT, lender.uuid).items():
                self._columns.change_room(place, borrowers, old.providers[lender.uuid], lender)

    def _start_lending(self, tree: Tree) -> None:
        self._lending[tree.root.uuid] = tree
        for lender in _lenders_of(tree):
            if former := self._columns.lenders.get(lender.uuid):
                self._stop_lending(former)  # The provider has moved from a tree that is stale.
            self._columns.lenders[lender.uuid] = tree
            for aggregate in lender.aggregates:
                self._lenders_in.setdefault(aggregate, set()).add(lender.uuid)
                self._enter_afresh(self._marked(Mark.AGGREGATE, aggregate).values())

    def _stop_lending(self, tree: Tree) -> None:
        del self._lending[tree.root.uuid]
        for lender in _lenders_of(tree):
            self._enter_afresh(self._marked(Mark.LENT, lender.uuid).values())
            del self._columns.lenders[lender.uuid]
            for aggregate in lender.aggregates:
                self._lenders_in[aggregate].discard(lender.uuid)

    def _enter_afresh(self, sets: Iterable[Bits]) -> None:
        for slot in members(union(sets)):
            root = self._columns.sites[slot].tree.root.uuid
            self._remove(root)
            self._stale[root] = None


class _ForkedIndex:
    """A snapshot differs from its source in a few trees, so it starts from the source's columns."""

    def __init__(self, fleet: FleetSnapshot) -> None:
        self._fleet = fleet

    def snapshot(self) -> Steps[Columns]:
        index = yield from _caught_up(self._fleet)
        return (yield from index.snapshot())


def _caught_up(fleet: Fleet) -> Steps[SearchIndex]:
    if isinstance(fleet, FleetSnapshot):
        index = (yield from _caught_up(fleet.source)).fork(fleet)
    else:
        index = _kept_index(fleet)
    yield from index.snapshot()
    return index


# A fleet holds its index as a watcher and the index holds the fleet, so they go together.
_INDEXES: WeakValueDictionary[int, SearchIndex] = WeakValueDictionary()


def index_of(fleet: Fleet) -> SearchIndex | _ForkedIndex:
    """It is made on first use and kept up from then on."""
    return _ForkedIndex(fleet) if isinstance(fleet, FleetSnapshot) else _kept_index(fleet)


def _kept_index(fleet: Fleet) -> SearchIndex:
    if (index := _INDEXES.get(id(fleet))) is None:
        index = _INDEXES[id(fleet)] = SearchIndex(fleet, fleet.trees)
        fleet.watch(index.note)
    return index


def _lenders_of(tree: Tree) -> list[Provider]:
    return [provider for provider in tree.providers.values() if shares(provider)]


def _same_structure(old: Tree, new: Tree) -> bool:
    if old.providers.keys() != new.providers.keys():
        return False
    for uuid, before in old.providers.items():
        after = new.providers[uuid]
        if before is not after and _structure(before) != _structure(after):
            return False
    return True


def _structure(provider: Provider) -> tuple[object, ...]:
    return (
        provider.parent,
        provider.name,  # Like providers have their places in the order of their names.
        provider.traits,
        provider.aggregates,
        provider.inventories.keys(),
        units_of(provider),
    )
