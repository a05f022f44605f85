"""For every host and every rack, whether its guests would fit elsewhere if it were lost."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Literal

from moorage_common.wire.capacity import Evacuation, Move
from moorage_common.wire.move_plans import Loss, MovePlan
from moorage_reconciler.advice.plans.drainer import Drainer, Stuck, emptiest_first
from moorage_reconciler.advice.plans.guests import hardest_first
from moorage_reconciler.advice.plans.report import plan_of, unlisted, unlisted_note
from moorage_reconciler.advice.plans.scratch import ScratchFleet
from moorage_reconciler.advice.plans.slots import HostSlot
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.steps import in_order, those_of
from moorage_reconciler.scheduling.words import counted, listed

_MOST_CAUSES = 3
_HOSTS_BETWEEN_PAUSES = 1000


def plan_losses(scratch: ScratchFleet) -> Steps[MovePlan]:
    racks: dict[str, list[HostSlot]] = {}
    for slot in scratch.slots:
        if slot.place.rack:
            racks.setdefault(slot.place.rack, []).append(slot)
        if not slot.number % _HOSTS_BETWEEN_PAUSES:
            yield
    if [len(each) for each in racks.values()] == [len(scratch.slots)]:
        racks = {}  # Nothing is elsewhere.
    in_service = yield from those_of(scratch.slots, lambda slot: slot.in_service)
    drainer, losses = Drainer(scratch, (yield from in_order(in_service, emptiest_first))), []

    def lose(level: Literal["host", "rack"], name: str, hosts: list[HostSlot]) -> Steps[None]:
        stuck = yield from drainer.empty(hosts, "", "apart")
        losses.append(_loss(level, name, len(scratch.moves) + len(stuck), stuck))
        yield from scratch.take_back()
        drainer.forget_moves()

    # Rack by rack, so that only one rack's guests are in memory at a time.
    in_no_rack = yield from those_of(scratch.slots, lambda slot: slot.place.rack not in racks)
    for rack, hosts in chain(((None, [slot]) for slot in in_no_rack), racks.items()):
        for slot in hosts:
            yield from lose("host", slot.name, [slot])
        if rack:
            yield from lose("rack", rack, hosts)
        for slot in hosts:
            slot.guests = None
    losses = yield from in_order(losses, lambda each: (each.level, each.name))
    failing = Counter(each.level for each in losses if not each.fits)
    counts = {"host": len(scratch.slots), "rack": len(racks)}
    if failing:
        which = listed(f"{n:,} of {counted(counts[level], level)}" for level, n in failing.items())
        summary = f"{which} cannot be lost: some guests would have nowhere to go."
    else:
        summary = f"The guests of any one host{' or rack' if racks else ''} would fit elsewhere."
    unheard = yield from those_of(scratch.slots, lambda slot: unlisted(scratch, [slot]))
    notes = unlisted_note([slot.name for slot in unheard])
    return (
        yield from plan_of(scratch, "losses", summary, not failing, (), notes, losses=(*losses,))
    )


def _loss(level: Literal["host", "rack"], name: str, guests: int, stuck: Sequence[Stuck]) -> Loss:
    if not stuck:
        return Loss(level, name, guests, fits=True)
    short = Counter[str]()
    for each in stuck:
        short.update(each.short)
    causes = Counter(each.obstacle.why for each in stuck).most_common(_MOST_CAUSES)
    why = tuple(f"{counted(count, 'guest')}: {cause}" for cause, count in causes)
    return Loss(level, name, guests, False, len(stuck), dict(short), why)


def evacuation_of(scratch: ScratchFleet, name: str, leaving: list[HostSlot]) -> Steps[Evacuation]:
    """One loss, guest by guest. The moves stay made."""
    stuck = yield from Drainer(scratch).empty(leaving, "", "apart")
    why_not = {each.guest: each.obstacle.why for each in stuck}
    moves = []
    for guest in sorted([*(each.guest for each in scratch.moves), *why_not], key=hardest_first):
        source, amounts = scratch.slots[guest.home].name, guest.holding.amounts
        target = None if guest in why_not else scratch.slots[guest.at].name
        moves.append(Move(guest.uuid, guest.name, source, amounts, target, why_not.get(guest)))
    if not moves:
        text = f"{name} has no guests."
    elif stuck:
        share = f"{len(stuck):,} of {counted(len(moves), 'guest')}"
        text = f"{share} on {name} would not fit elsewhere."
    else:
        who = "The only guest" if len(moves) == 1 else f"All {len(moves):,} guests"
        text = f"{who} on {name} would fit elsewhere."
    return Evacuation(name, len(leaving), len(moves), not stuck, text, tuple(moves))
