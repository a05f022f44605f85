"""The hosts that might take one kind of request, by locality and then by score.

A host that has changed starts among the best again, and sinks when a walk finds that it offers
less. So a host that is no use to this kind of request is passed once, not by every request. One
that has only filled up starts no higher than it could at best before.
"""

import struct
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.provider import Tree
from moorage_reconciler.scheduling.cells import CellsByClass, reading_of
from moorage_reconciler.scheduling.filters import lasting_refusals
from moorage_reconciler.scheduling.fitting import Locality
from moorage_reconciler.scheduling.placer import Assignment, Placer
from moorage_reconciler.scheduling.reasons import Refusal
from moorage_reconciler.scheduling.shape import Amounts, Shape
from moorage_reconciler.scheduling.weighers import ACCELERATORS, Load

_MOST_ANSWERS_KEPT = 32
_MOST_NEWCOMERS = 256
_MOST_SORTED_IN_A_WALK = 8000
_NEVER_LENT = frozenset(["PGPU", "VGPU", "SRIOV_NET_VF", "PCI_DEVICE"])

_LOCAL, _NOWHERE = Locality.LOCAL, Locality.NOWHERE
_DOUBLE = struct.Struct(">d")
_INVERTED = bytes(range(255, -1, -1))

rank_of = attrgetter("rank")


def rank_for(score: float, host: Host) -> bytes:
    """It sorts as (-score, name, ID) does, and each comparison reads one object, not three."""
    size = _DOUBLE.pack(abs(score))
    lead = b"+" + size.translate(_INVERTED) if score > 0 else b"-" + size
    return lead + f"{host.name}\0{host.id}".encode()


class TooManyHostsToAsk(Exception):
    """Too many hosts have yet to be asked for one write to do it. `Ranking.ask_all` asks them."""


class RankedHost:
    """One host as it was last weighed. It is replaced, answers and all, when the host changes."""

    __slots__ = ("answers", "host", "load", "rank", "tree")

    def __init__(self, host: Host, tree: Tree, load: Load) -> None:
        self.host = host
        self.tree = tree
        self.load = load
        self.rank = b""
        self.answers: dict[bytes, Assignment | Refusal] = {}
        """By the key of the shape."""

    def ask(self, fleet: FleetView, placer: Placer) -> Assignment | Refusal:
        if len(self.answers) >= _MOST_ANSWERS_KEPT:
            self.answers.clear()
        answer = self.answers[placer.shape.key] = placer.lasting_fit(fleet, self.host, self.tree)
        return answer


def remove(best_first: list[RankedHost], ranked: RankedHost) -> None:
    """The one that changes is mostly the best, which has just been given a guest."""
    at = 0 if best_first[0] is ranked else bisect_left(best_first, ranked.rank, key=rank_of)
    del best_first[at]


Skip = Callable[[Sequence[RankedHost], int], int]
"""Gives the first position, from this one on, whose host might be worth asking."""


class _Skipped(NamedTuple):
    """The hosts at the head of a lane that the last walk passed over."""

    reason: Hashable
    last_rank: bytes
    newcomers: list[RankedHost]
    """Those that have come among them since."""


class Prospects:
    def __init__(self, shape: Shape, best_first: Sequence[RankedHost]) -> None:
        self.placer, self._shape = Placer(shape), shape
        self._needs_gpus = bool(shape.extra_totals.keys() & _NEVER_LENT & ACCELERATORS)
        self._lanes: dict[Locality, list[RankedHost]] = {
            Locality.LOCAL: list(best_first),
            Locality.FAR_DEVICES: [],
            Locality.SPLIT: [],
        }
        self._reached: dict[RankedHost, Locality] = {}
        """The lane of each host that a walk has reached. The others are in that of their bound."""
        self._bounds: dict[str, Locality] = {}
        """By host, the best that it could offer when last reached, unless that was `LOCAL`."""
        self._changes: dict[str, tuple[RankedHost | None, RankedHost | None]] = {}
        self._freed: set[str] = set()
        """Of the hosts that have changed, those that may offer more than they did."""
        self._skipped: dict[Locality, _Skipped] = {}

    def replace(
        self, host_id: str, old: RankedHost | None, new: RankedHost | None, is_fuller: bool = False
    ) -> None:
        """Only noted, so a kind of request that no longer comes costs next to nothing."""
        if not is_fuller:
            self._freed.add(host_id)
        noted = self._changes.get(host_id)
        self._changes[host_id] = noted[0] if noted else old, new

    def offers(
        self,
        worth_asking: Callable[[Host], bool],
        answer: Callable[[RankedHost], Assignment | Refusal],
        skip: Skip | None,
        reason: Hashable = None,
    ) -> Iterator[tuple[Host, Assignment]]:
        """Best first. A walk must end before the next begins.

        A `reason` promises that `skip` passes over all that it did in earlier walks with that one.
        """
        self._catch_up()
        key, most_reached = self._shape.key, len(self._reached) + _MOST_SORTED_IN_A_WALK
        for locality, lane in self._lanes.items():
            position = self._skip_head(locality, skip, reason) if skip and reason else 0
            while (position := skip(lane, position) if skip else position) < len(lane):
                if len(self._reached) > most_reached:
                    raise TooManyHostsToAsk
                ranked = lane[position]
                found = ranked.answers.get(key)
                best = _locality_of(found) if found else self._at_best(ranked, locality)
                if best <= locality and worth_asking(ranked.host):
                    found = found or answer(ranked)
                    best = _locality_of(found)
                    if isinstance(found, Assignment) and best <= locality:
                        yield ranked.host, found
                if best <= locality:
                    position += 1
                else:
                    self._sink_from(position, locality, best, most_reached)

    def _sink_from(self, start: int, locality: Locality, best: Locality, most_reached: int) -> None:
        """With those behind it that offer less too, since each removal moves all of the lane."""
        lane, end = self._lanes[locality], start
        while best > locality:
            self._reached[lane[end]] = best
            if best in self._lanes:
                self._enter(lane[end], best)
            if (end := end + 1) == len(lane) or len(self._reached) > most_reached:
                break
            found = lane[end].answers.get(self._shape.key)
            best = _locality_of(found) if found else self._at_best(lane[end], locality)
        del lane[start:end]

    def _skip_head(self, locality: Locality, skip: Skip, reason: Hashable) -> int:
        lane, before, start = self._lanes[locality], self._skipped.pop(locality, None), 0
        if (
            before
            and before.reason == reason
            and skip(before.newcomers, 0) == len(before.newcomers)
        ):
            start = bisect_right(lane, before.last_rank, key=rank_of)
        if position := skip(lane, start):
            self._skipped[locality] = _Skipped(reason, lane[position - 1].rank, [])
        return position

    def _enter(self, ranked: RankedHost, locality: Locality) -> None:
        insort(self._lanes[locality], ranked, key=rank_of)
        if (skipped := self._skipped.get(locality)) and ranked.rank <= skipped.last_rank:
            skipped.newcomers.append(ranked)
            if len(skipped.newcomers) > _MOST_NEWCOMERS:
                del self._skipped[locality]

    def _at_best(self, ranked: RankedHost, lane: Locality) -> Locality:
        if ranked in self._reached:
            return lane
        self._reached[ranked] = lane
        if self._needs_gpus and not ranked.load.has_gpus:
            bound = _NOWHERE
        else:
            bound = at_best(ranked.host, ranked.tree, self._shape)
        if bound is not _LOCAL:
            self._bounds[ranked.host.id] = bound
        return bound

    def _catch_up(self) -> None:
        for host_id, (old, new) in self._changes.items():
            bound = self._bounds.get(host_id, _LOCAL)
            if old and (lane := self._lanes.get(self._reached.pop(old, bound))):
                remove(lane, old)
            if host_id in self._freed:
                self._bounds.pop(host_id, None)
                bound = _LOCAL
            if new and bound in self._lanes:
                self._enter(new, bound)
        self._changes.clear()
        self._freed.clear()


def at_best(host: Host, tree: Tree, shape: Shape) -> Locality:
    """A quick bound that `Placer.fit` cannot beat, so that a walk need not ask most hosts."""
    reading, best = reading_of(tree), _NOWHERE
    cells = reading.hardware.by_class
    for name in shape.extra_totals:
        if name in _NEVER_LENT and name not in cells:
            return _NOWHERE
    for amounts in shape.compute:
        best = min(best, _at_best_with(amounts, cells, reading.free, shape))
    return _NOWHERE if lasting_refusals(host, tree.root, shape) else best


def _at_best_with(amounts: Amounts, cells: CellsByClass, free: list[int], shape: Shape) -> Locality:
    best = _LOCAL
    for name, amount in amounts.items():
        total = 0
        for cell, max_unit in cells.get(name, ()):
            if (room := free[cell] if free[cell] < max_unit else max_unit) >= amount:
                break
            total += room
        else:
            if total < amount:
                return _NOWHERE
            best = _LOCAL if shape.numa_nodes else Locality.SPLIT
    return best


def _locality_of(answer: Assignment | Refusal) -> Locality:
    return answer.locality if isinstance(answer, Assignment) else _NOWHERE
