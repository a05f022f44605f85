"""Telling the ledger which domains a host has, so that what they use is never on offer."""

from collections.abc import Collection
from typing import TypeVar

from msgspec.structs import replace

from moorage_common.exclusive import is_exclusive, shared_functions_of
from moorage_common.wire.domain import Domain
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.unbooked import UNBOOKED, Unbooked

T = TypeVar("T")


def note_domains(
    draft: Draft,
    host_id: str,
    domains: dict[str, Domain],
    unreadable: Collection[str],
    began_after: float | None,
    *,
    is_complete: bool = True,
    has_libvirt: bool = True,
) -> None:
    """`began_after` is a time that the scan is proven to be younger than.

    An agent that is set to do without libvirt will never list more, so nothing waits for that.
    """
    if host := draft.get(HOSTS, host_id):
        old = draft.get(UNBOOKED, host.root) or Unbooked(host.root, {})
        gone = {uuid: at for uuid, at in old.gone.items() if at >= (began_after or 0.0)}
        if not is_complete:  # What was stored is no part of the evidence.
            unreadable = {*unreadable, *old.unreadable.difference(domains)}
            domains = old.domains | domains
        present = {u: each for u, each in domains.items() if u not in gone} if gone else domains
        new = replace(old, domains=present, unreadable=frozenset(unreadable), gone=gone)
        is_final = is_complete or not has_libvirt
        draft.put(UNBOOKED, replace(new, is_listed=True, presumed={}) if is_final else new)


def worth_storing(known: Unbooked | None) -> Unbooked | None:
    """What a restart and a standby begin with: the count, and the domains that name hardware."""
    if known is None or not known.rows:
        return None
    guests = {uuid: rows for uuid, rows in known.guests.items() if rows}
    # Without these, a guest that claims its own room again could not be told from a newcomer.
    presumed = {
        u: rows for u, rows in known.presumed.items() if u in guests and u not in known.domains
    }
    domains, count = _holding_hardware(known), (guests, known.blocked, known.rows)
    return Unbooked(known.root, domains, known.unreadable, {}, *count, presumed=presumed)


def _holding_hardware(known: Unbooked) -> dict[str, Domain]:
    """Those whose hardware the books alone would offer after a restart."""
    return {
        uuid: domain
        for uuid, domain in sorted(known.domains.items())
        if any(is_exclusive(row.resource_class) for row in known.guests.get(uuid, ()))
        or (known.blocked and (shared_functions_of(domain) or domain.uncounted_hugepages))
    }


def note_removed(draft: Draft, host_id: str, uuid: str) -> None:
    """Its agent has removed the domain, so its room is free before the next scan says so."""
    if host := draft.get(HOSTS, host_id):
        old = draft.get(UNBOOKED, host.root) or Unbooked(host.root, {})
        new = replace(old, domains=_without(old.domains, uuid), gone=old.gone | {uuid: draft.now})
        guests, presumed = _without(old.guests, uuid), _without(old.presumed, uuid)
        draft.put(UNBOOKED, replace(new, guests=guests, presumed=presumed))


def _without(by_guest: dict[str, T], uuid: str) -> dict[str, T]:
    return {each: value for each, value in by_guest.items() if each != uuid}
