"""Keeping `reserved` true to what is withheld, in the very write that changes a claim or an edit.

So a device is never free between its release and its withholding, whenever the process dies.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from moorage_common.exclusive import is_exclusive
from moorage_common.printing import named
from moorage_common.wire.tree import WantedProvider
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.consumer import CONSUMERS, HELD_ROOM, MIGRATION, Allocation, Consumer
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT, Host
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.journal import JOURNAL, host_entry
from moorage_reconciler.model.plan import Plan, ProviderEdit
from moorage_reconciler.model.provider import PROVIDERS, Provider
from moorage_reconciler.model.unbooked import UNBOOKED, Unbooked
from moorage_reconciler.usage.devices import attachable_classes
from moorage_reconciler.usage.withholding import (
    ONE_TIME_USE,
    cards_of,
    keep_claims_off,
    users_of,
    withheld_of,
    without_holders,
)

Replaced = Mapping[str, Consumer | None]
"""The consumers that a write changed, as they were before it."""


def has_already(fleet: FleetView, guest: str, provider: Provider, row: Allocation) -> bool:
    """Whether the row asks only for withheld devices that the guest's own domain has."""
    name = row.resource_class
    host = fleet.find_one(HOSTS_BY_ROOT, provider.root) if is_exclusive(name) else None
    if host is None or host.disabled or not host.holders:
        return False
    withheld = withheld_of(host, cards_of(host).get(provider.uuid), provider).get(name)
    fits = host.unreserved(provider).unclaimed(name) >= 0
    return fits and withheld is not None and row.amount <= withheld.held_by(guest)


def taken_over(draft: Draft, replaced: Replaced) -> Iterator[tuple[str, Allocation]]:
    """Rows that take a withheld device that another consumer gives up in the same write.

    Usage does not grow then, so capacity lets them pass. Nova parks a guest's claim on a
    migration and moves it back, which is no change of hands.
    """
    if len(replaced) < 2:
        return
    sides = (*replaced.values(), *(draft.get(CONSUMERS, guest) for guest in replaced))
    if any(each and each.type == MIGRATION for each in sides):
        return
    for guest, row, gained, host, card, provider in _changes(draft, replaced):
        withheld = withheld_of(host, card, provider).get(row.resource_class)
        if gained and withheld and withheld.is_all and not has_already(draft, guest, provider, row):
            yield f"{provider.name} has no {row.resource_class} that is not withheld", row


def follow_claims(draft: Draft, replaced: Replaced) -> None:
    for guest, row, _, host, card, provider in _changes(draft, replaced):
        reported = draft.get(UNBOOKED, host.root) or Unbooked(host.root, {})
        counted = (reported.domains, reported.unreadable, reported.presumed)
        if not (row.amount or any(guest in each for each in counted)):
            host = without_holders(host, [guest])  # Nothing counts its devices as used any more.
        address = card.address or ""
        claim = draft.get(CONSUMERS, guest) or replaced[guest]
        is_guest = claim is None or claim.type != HELD_ROOM
        used_up = is_guest and ONE_TIME_USE in provider.traits and address not in host.unwiped
        if used_up:
            host = replace(host, unwiped=host.unwiped | {address: guest})
        after = _save(draft, host, provider, provider.generation + 1)
        if used_up:
            why = f"{address} is for one use, and {guest_named(draft, guest)} has held it"
            _journal(draft, host, provider, after, "withhold", "reconciler", why)


def follow_edit(draft: Draft, before: Provider, after: Provider) -> Provider:
    """Refuse a `reserved` that offers a withheld device. Lowering it says that a card is wiped."""
    host = draft.find_one(HOSTS_BY_ROOT, after.root)
    card = cards_of(host).get(after.uuid) if host else None
    if host is None or card is None or not (by_class := withheld_of(host, card, after)):
        return after
    address = card.address or ""
    lowered = any(after.inventories[n].reserved < after.inventories[n].total for n in by_class)
    if wiped := lowered and address in host.unwiped:
        host = wipe(draft, host, address)
    for name, withheld in withheld_of(host, card, after).items():
        least = after.inventories[name].total if withheld.is_all else withheld.floor
        if after.inventories[name].reserved < least:
            raise Conflict(
                f"{name} of {after.name} needs a reserved of at least {least} for its withheld "
                f"devices; `moorage tree {host.name}` says which and why"
            )
    saved = _save(draft, host, after, after.generation)
    if wiped:
        why = f"{address} is wiped: its reserved was lowered"
        _journal(draft, host, before, saved, "give-back", "a Placement client", why)
    return saved


def wipe(fleet: FleetView, host: Host, address: str) -> Host:
    """The host, once an operator has said that this one-time-use card is wiped."""
    if users := users_of(fleet, host, address):
        guests = ", ".join(guest_named(fleet, each) for each in users[:3])
        raise Conflict(
            f"{address} is for one use, and cannot count as wiped while {guests} "
            "has it in a domain or a claim",
            code="DEVICE_IN_USE",
        )
    return replace(host, unwiped={k: v for k, v in host.unwiped.items() if k != address})


def guest_named(fleet: FleetView, uuid: str) -> str:
    instance = fleet.get(INSTANCES, uuid)
    return named(uuid, instance.name if instance else None)


def _changes(
    draft: Draft, replaced: Replaced
) -> Iterator[tuple[str, Allocation, bool, Host, WantedProvider, Provider]]:
    """Each row that came or went on a card that withholding concerns, and whether it grew."""
    for guest, old in replaced.items():
        before, after = _device_rows(old), _device_rows(draft.get(CONSUMERS, guest))
        for pair in before | after:
            was, now = before.get(pair, 0), after.get(pair, 0)
            provider = draft.get(PROVIDERS, pair[0])
            host = draft.find_one(HOSTS_BY_ROOT, provider.root) if provider else None
            if provider is None or host is None or was == now:
                continue
            if host.withheld or host.unwiped or ONE_TIME_USE in provider.traits:
                card = cards_of(host).get(provider.uuid)
                if card and pair[1] in attachable_classes(card):
                    yield guest, Allocation(*pair, now), now > was, host, card, provider


def _device_rows(claim: Consumer | None) -> dict[tuple[str, str], int]:
    rows = claim.allocations if claim else ()
    return {
        (r.provider, r.resource_class): r.amount for r in rows if is_exclusive(r.resource_class)
    }


def _save(draft: Draft, host: Host, provider: Provider, generation: int) -> Provider:
    host, shown = keep_claims_off(host, [host.unreserved(provider)])
    draft.put(HOSTS, host)
    if shown[provider.uuid] != provider:
        provider = replace(shown[provider.uuid], generation=generation, updated_at=draft.now)
        draft.put(PROVIDERS, provider)
    return provider


def _journal(
    draft: Draft, host: Host, before: Provider, after: Provider, action: str, who: str, why: str
) -> None:
    plan = Plan((ProviderEdit(after.uuid, before, after),))
    draft.append(JOURNAL, host_entry(draft.now, host, plan, action, who, why))
