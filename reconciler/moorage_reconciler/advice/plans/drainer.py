"""Finding hosts for guests that have to leave theirs, the hardest guest first."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from moorage_reconciler.advice.plans.guests import GuestKind, MovableGuest, Obstacle, hardest_first
from moorage_reconciler.advice.plans.scratch import NO_ROOM, Landing, MadeMove, ScratchFleet
from moorage_reconciler.advice.plans.slots import HostSlot
from moorage_reconciler.model.fleet import Steps, finish
from moorage_reconciler.model.steps import in_order, list_of
from moorage_reconciler.scheduling.reasons import Stage
from moorage_reconciler.scheduling.shape import Amounts
from moorage_reconciler.search.bits import Bits, ascending, union

Packing = Literal["even", "apart", "tight"]
"""To the emptiest host; to one that has taken no guest yet, which is quickest; to the fullest."""

_Ranked = tuple[tuple[bool, bool, float], int]

_RETRIES = 3
_HOSTS_IN_A_BLOCK = 64
_LANDINGS_COMPARED = 8
_TRIES_BETWEEN_PAUSES = 8


class Stuck(NamedTuple):
    guest: MovableGuest
    obstacle: Obstacle
    short: Amounts = {}

    @classmethod
    def staying(cls, guest: MovableGuest) -> "Stuck":
        return cls(guest, guest.obstacle or NO_ROOM)


def emptiest_first(slot: HostSlot) -> tuple[bool, float]:
    """As the scheduler does, it keeps hosts with GPUs for last."""
    return slot.has_gpus, slot.load


class _AtLeast:
    """Sorted once, since guests come in many sizes and each size asks about every host."""

    def __init__(self) -> None:
        self._order: list[int] = []
        self._amounts: list[int] = []
        self._before: list[Bits] = [0]

    def read(self, amounts: Sequence[int]) -> Steps["_AtLeast"]:
        self._order = yield from in_order(range(len(amounts)), amounts.__getitem__)
        self._amounts = yield from list_of(map(amounts.__getitem__, self._order))
        for end in range(_HOSTS_IN_A_BLOCK, len(amounts) + 1, _HOSTS_IN_A_BLOCK):
            self._before.append(self._before[-1] | self._bits(end - _HOSTS_IN_A_BLOCK, end))
            yield
        return self

    def positions(self, amount: int) -> Bits:
        less = bisect_left(self._amounts, amount)
        blocks, rest = divmod(less, _HOSTS_IN_A_BLOCK)
        return (1 << len(self._order)) - 1 ^ (self._before[blocks] | self._bits(less - rest, less))

    def _bits(self, start: int, end: int) -> Bits:
        return union(1 << at for at in self._order[start:end])


class Drainer:
    """A set of hosts is bits, by their positions in `order`.

    Those hosts are taken never to have more room than they have now, so a refusal is remembered.
    """

    def __init__(
        self, scratch: ScratchFleet, order: Sequence[HostSlot] | None = None, preferred: int = 0
    ) -> None:
        """The first `preferred` hosts are filled before any other takes a guest."""
        self._scratch, self._preferred = scratch, preferred
        self._order = sorted(scratch.in_service, key=emptiest_first) if order is None else order
        self._positions = {slot.number: n for n, slot in enumerate(self._order)}
        self._began = [slot.state for slot in self._order]
        self._having: dict[tuple[str, int], Bits] = {}
        self._by_free: dict[str, _AtLeast] = {}
        self._worth_asking: dict[GuestKind, Bits] = {}
        self._refusals: dict[GuestKind, dict[Obstacle, Bits]] = {}
        self.open = (1 << len(self._order)) - 1
        self.forget_moves()

    def forget_moves(self) -> None:
        """For when they have been undone."""
        self._used: Bits = 0
        self._by_load: list[_Ranked] = []
        self._entries: dict[int, _Ranked] = {}
        self._full: dict[GuestKind, Bits] = {}

    def keep_moves(self, moves: Iterable[MadeMove]) -> None:
        """They will not be undone, so refusals by their destinations are remembered for good."""
        for to in (move.landing.to for move in moves):
            self._began[self._positions[to.number]] = to.state
        self.forget_moves()

    def bits_of(self, slots: Iterable[HostSlot]) -> Bits:
        return union(1 << at for e in slots if (at := self._positions.get(e.number)) is not None)

    def empty(
        self, leaving: Collection[HostSlot], reason: str, packing: Packing = "even"
    ) -> Steps[list[Stuck]]:
        """If some are stuck, the guests are packed tightly instead, and then with those first."""
        scratch, guests = self._scratch, []
        for slot in leaving:
            guests += scratch.guests_on(slot)
            yield
        if scratch.policy.room_only:
            guests = [each for each in guests if not each.is_reservation]
        guests.sort(key=hardest_first)
        start, hosts = len(scratch.moves), self.open & ~self.bits_of(leaving)
        fewest = stuck = yield from self.send(guests, hosts, reason, packing)
        best = scratch.moves[start:]
        for attempt in range(packing == "tight", _RETRIES):
            hopeful = {each.guest for each in stuck if self._has_hope(each.guest, hosts)}
            if not hopeful or len(scratch.moves) == start:
                break
            if attempt:
                guests.sort(key=lambda each: each not in hopeful)
            yield from scratch.take_back(start)
            self.forget_moves()
            if len(stuck := (yield from self.send(guests, hosts, reason, "tight"))) < len(fewest):
                fewest, best = stuck, scratch.moves[start:]
        if stuck is not fewest:
            yield from scratch.take_back(start)
            self.forget_moves()
            for move in best:
                scratch.move(move.guest, move.landing, reason)
                yield
        return fewest

    def _has_hope(self, guest: MovableGuest, hosts: Bits) -> bool:
        return not guest.obstacle and bool(hosts & self._possible(self._scratch.kind_of(guest)))

    def send(
        self, guests: Sequence[MovableGuest], hosts: Bits, reason: str, packing: Packing
    ) -> Steps[list[Stuck]]:
        scratch, stuck = self._scratch, []
        barred: dict[str | None, Bits] = {}
        racks_left = {scratch.slots[each.at].place.rack for each in guests}
        for guest in guests:
            if guest.obstacle:
                stuck.append(Stuck.staying(guest))
                continue
            found = yield from self._landing(guest, hosts, packing, barred, racks_left)
            if isinstance(found, Landing):
                scratch.move(guest, found, reason)
                self._note_use(found.to, packing)
            else:
                stuck.append(Stuck(guest, found, self._short_of(scratch.kind_of(guest), hosts)))
            yield
        return stuck

    def _landing(
        self,
        guest: MovableGuest,
        hosts: Bits,
        packing: Packing,
        barred: dict[str | None, Bits],
        racks_left: Collection[str | None],
    ) -> Steps[Landing | Obstacle]:
        """Or else what stopped the host that got furthest. `barred` is by strict group."""
        scratch, kind = self._scratch, self._scratch.kind_of(guest)
        for name, _ in () if kind in self._worth_asking else kind.needs:
            yield from self._sorted_by_free(name)
        rule = scratch.circumstances(guest).rule
        possible = hosts & self._possible(kind) & ~self._full.get(kind, 0)
        taken = possible & barred.get(guest.group, 0) if rule and not guest.elsewhere else 0
        obstacles = [Obstacle(Stage.GROUP, rule.limit)] if rule and taken else []
        landings: list[Landing] = []
        for tries, position in enumerate(self._in_turn(possible ^ taken, packing), 1):
            if not tries % _TRIES_BETWEEN_PAUSES:
                yield
            if (slot := self._order[position]).number == guest.at:
                continue
            found = scratch.fit(guest, slot) if slot.state.has(kind.needs) else NO_ROOM
            if isinstance(found, Landing):
                landings.append(found)
                if found.is_ideal_for(guest) or len(landings) == _LANDINGS_COMPARED:
                    break
                continue
            obstacles.append(found)
            if found.lasts:
                self._note_refusal(kind, position, found)
            elif rule and found.stage == Stage.GROUP:
                # Only the racks that are being left can lose a member.
                in_rack = slot.place.rack in racks_left or None in racks_left
                if rule.crowding(slot.place)[1] or not in_rack:
                    barred[guest.group] = barred.get(guest.group, 0) | 1 << position
        if landings:
            return min(landings, key=lambda each: each.drawbacks)
        obstacles += [why for why, of in self._refusals.get(kind, {}).items() if of & hosts]
        if hosts & (~self._with_totals(kind) | self._full.get(kind, 0)):
            obstacles.append(NO_ROOM)
        return max(obstacles, key=lambda each: each.stage, default=NO_ROOM)

    def _in_turn(self, hosts: Bits, packing: Packing) -> Iterator[int]:
        if packing == "tight":
            return _descending(hosts)
        unused = ascending(hosts & ~self._used)
        if packing == "apart":
            return chain(unused, ascending(hosts & self._used))
        used = (at for _, at in self._by_load if hosts >> at & 1) if hosts & self._used else ()
        return heapq.merge(unused, used, key=self._rank)

    def _rank(self, position: int) -> tuple[bool, bool, float]:
        return position >= self._preferred, *emptiest_first(self._order[position])

    def _note_use(self, slot: HostSlot, packing: Packing) -> None:
        position = self._positions[slot.number]
        if packing == "even":
            if old := self._entries.get(position):
                del self._by_load[bisect_left(self._by_load, old)]
            self._entries[position] = entry = self._rank(position), position
            insort(self._by_load, entry)
        self._used |= 1 << position

    def _note_refusal(self, kind: GuestKind, position: int, obstacle: Obstacle) -> None:
        if self._order[position].state is self._began[position]:
            self._worth_asking[kind] &= ~(1 << position)
            refusals = self._refusals.setdefault(kind, {})
            refusals[obstacle] = refusals.get(obstacle, 0) | 1 << position
        else:
            self._full[kind] = self._full.get(kind, 0) | 1 << position

    def _possible(self, kind: GuestKind) -> Bits:
        if kind not in self._worth_asking:
            self._worth_asking[kind] = self._with_totals(kind)
        return self._worth_asking[kind]

    def _with_totals(self, kind: GuestKind) -> Bits:
        hosts = -1
        for need in kind.needs:
            hosts &= self._hosts_with(need)
        return hosts

    def _hosts_with(self, need: tuple[str, int]) -> Bits:
        if need not in self._having:
            name, amount = need
            self._having[need] = finish(self._sorted_by_free(name)).positions(amount)
        return self._having[need]

    def _sorted_by_free(self, name: str) -> Steps[_AtLeast]:
        if name not in self._by_free:
            amounts = yield from list_of(each.free.get(name, 0) for each in self._began)
            self._by_free[name] = yield from _AtLeast().read(amounts)
        return self._by_free[name]

    def _short_of(self, kind: GuestKind, hosts: Bits) -> Amounts:
        def is_left(need: tuple[str, int]) -> bool:
            having = ascending(hosts & self._hosts_with(need))
            return any(self._order[position].state.has([need]) for position in having)

        return dict(need for need in kind.needs if not is_left(need))


def _descending(hosts: Bits) -> Iterator[int]:
    while hosts:
        yield (top := hosts.bit_length() - 1)
        hosts ^= 1 << top
