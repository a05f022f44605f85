"""Hardware that one consumer gives up and another takes in the same write.

Usage does not grow then, so capacity lets that pass, and it must: Nova parks a guest's claim on a
migration and moves it back, and gives neither a type. So only what is known to be a guest counts.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from moorage_common.exclusive import is_exclusive
from moorage_reconciler.ledger.withholding import Replaced
from moorage_reconciler.model.consumer import (
    CONSUMERS,
    CONSUMERS_BY_PROVIDER,
    HELD_ROOM,
    MIGRATION,
    Allocation,
    Consumer,
    Rows,
)
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.provider import Provider
from moorage_reconciler.model.unbooked import UNBOOKED, UNBOOKED_BY_GUEST, Unbooked
from moorage_reconciler.usage.packing import Pair, amounts_of


class Before(NamedTuple):
    """What a write names, as it was before it."""

    providers: Mapping[str, Provider]
    consumers: Replaced
    counts: Mapping[str, Unbooked | None]
    """By root."""


def handed_over_in_use(
    fleet: FleetView, claims: Collection[Consumer], before: Before
) -> Iterator[Allocation]:
    """Rows with which guests would hold or use more than there is, and more than they did."""
    if len(before.consumers) < 2:
        return
    given_up = {
        pair
        for uuid, old in before.consumers.items()
        for pair in amounts_of(_rows(old)) - amounts_of(_rows(fleet.get(CONSUMERS, uuid)))
        if is_exclusive(pair[1])
    }
    for claim in claims if given_up else ():
        gained = amounts_of(claim.allocations) - amounts_of(_rows(before.consumers[claim.uuid]))
        for pair in sorted(gained.keys() & given_up):
            count = fleet.get(UNBOOKED, before.providers[pair[0]].root)
            if count and count.rows and _is_guest(fleet, claim.uuid, count, before):
                given_up.remove(pair)
                if _is_short(fleet, pair, count, before):
                    yield Allocation(*pair, gained[pair])


def _is_short(fleet: FleetView, pair: Pair, count: Unbooked, before: Before) -> bool:
    provider, earlier = before.providers[pair[0]], before.counts[count.root]
    holders = (each.uuid for each in fleet.find(CONSUMERS_BY_PROVIDER, provider.uuid))
    used_before, then, now = earlier.guests if earlier else {}, 0, 0
    for uuid in {*holders, *before.consumers, *count.guests, *used_before}:
        if _is_guest(fleet, uuid, count, before):
            claim = fleet.get(CONSUMERS, uuid)
            had, has = (_amount(_rows(e), pair) for e in (before.consumers.get(uuid, claim), claim))
            has = max(had, has) if uuid in count.unreadable else has
            then += had + _amount(used_before.get(uuid, ()), pair)
            now += has + _amount(count.guests.get(uuid, ()), pair)
    # What is reserved, and a provider that is over capacity already, must not stop a revert.
    inventory = provider.inventories[pair[1]]
    return now > max(then, inventory.total, inventory.capacity, provider.used.get(pair[1], 0))


def _is_guest(fleet: FleetView, uuid: str, count: Unbooked, before: Before) -> bool:
    sides = filter(None, (before.consumers.get(uuid), fleet.get(CONSUMERS, uuid)))
    counts = (count, *fleet.find(UNBOOKED_BY_GUEST, uuid))
    return (
        any(each.type not in (None, MIGRATION, HELD_ROOM) for each in sides)
        or any(uuid in each.domains or uuid in each.unreadable for each in counts)
        or fleet.get(INSTANCES, uuid) is not None
    )


def _rows(claim: Consumer | None) -> Rows:
    return claim.allocations if claim else ()


def _amount(rows: Rows, pair: Pair) -> int:
    return amounts_of(rows)[pair]
