"""Telling the ledger which domains a host has, so that what they use is never on offer."""

from collections.abc import Collection

from msgspec.structs import replace

from moorage_common.exclusive import is_exclusive, shared_functions_of
from moorage_common.wire.domain import Domain
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.healing import LastList
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.unbooked import UNBOOKED, Unbooked


def note_domains(
    draft: Draft,
    host_id: str,
    domains: dict[str, Domain],
    unreadable: Collection[str],
    began_after: float | None,
) -> None:
    """`began_after` is a time that the scan is proven to be younger than."""
    if host := draft.get(HOSTS, host_id):
        old = draft.get(UNBOOKED, host.root) or Unbooked(host.root, {})
        gone = {uuid: at for uuid, at in old.gone.items() if at >= (began_after or 0.0)}
        present = {u: each for u, each in domains.items() if u not in gone} if gone else domains
        new = replace(old, domains=present, unreadable=frozenset(unreadable), gone=gone)
        draft.put(UNBOOKED, new)
        if old.rows and new == old:  # The count may be of domains that another reconciler knew.
            draft.count_unbooked([host.root])


def domains_to_store(draft: Draft, root: str) -> tuple[Domain, ...]:
    draft.count_unbooked()
    known = draft.get(UNBOOKED, root)
    return tuple(_holding_hardware(known).values()) if known and known.rows else ()


def worth_sharing(known: Unbooked | None) -> Unbooked | None:
    """What standbys hold: the count, and the domains that the next count must not miss."""
    if known is None or not known.rows:
        return None
    guests = {uuid: rows for uuid, rows in known.guests.items() if rows}
    return replace(known, domains=_holding_hardware(known), gone={}, guests=guests)


def _holding_hardware(known: Unbooked) -> dict[str, Domain]:
    """Those whose hardware the books alone would offer after a restart."""
    return {
        uuid: domain
        for uuid, domain in sorted(known.domains.items())
        if any(is_exclusive(row.resource_class) for row in known.guests.get(uuid, ()))
        or (known.blocked and (shared_functions_of(domain) or domain.uncounted_hugepages))
    }


def note_stored_domains(draft: Draft, last: LastList) -> None:
    """They count until their host gives a complete list."""
    if last.unbooked:
        old = draft.get(UNBOOKED, last.root) or Unbooked(last.root, {})
        stored = {each.uuid: each for each in last.unbooked if each.uuid not in old.gone}
        draft.put(UNBOOKED, replace(old, domains=stored | old.domains))


def note_removed(draft: Draft, host_id: str, uuid: str) -> None:
    """Its agent has removed the domain, so its room is free before the next scan says so."""
    host = draft.get(HOSTS, host_id)
    if host and (old := draft.get(UNBOOKED, host.root)):
        present = {each: domain for each, domain in old.domains.items() if each != uuid}
        draft.put(UNBOOKED, replace(old, domains=present, gone=old.gone | {uuid: draft.now}))
