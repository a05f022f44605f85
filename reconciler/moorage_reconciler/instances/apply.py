"""Writing what `reconcile` asks for. Nothing else gives an instance a claim or takes it away."""

import secrets

from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.wire.instances import CREATE_END
from moorage_reconciler.instances.lifecycle import actions as do
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.instances.quotas import count_usage
from moorage_reconciler.ledger.claims import release, write_claims
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.ledger.unbooked import note_removed
from moorage_reconciler.model.consumer import INSTANCE, Consumer, Rows
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.first_boot import SEEDS
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import (
    ATTEMPTS,
    ATTEMPTS_BY_INSTANCE,
    EVENTS,
    IN_SERVICE,
    INSTANCES,
    NOTICES,
    Attempt,
    Event,
    Instance,
    Notice,
    found_on,
)
from moorage_reconciler.model.journal import JOURNAL, JournalEntry, new_run_id
from moorage_reconciler.model.link import LINKS, ONLY_SITE, SITE_MARKS, OutsideLink, SiteMark
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.scheduling.selection import Choice, Selection

_CREATE_START, _SCHEDULING = do.AddEvent("instance.create.start"), do.AddEvent("scheduling")


def apply(draft: Draft, actions: do.Actions, evidence: GuestEvidence) -> None:
    for action in actions:
        match action, draft.get(INSTANCES, evidence.id):
            case do.SaveInstance(instance), _:
                _save(draft, instance)
            case do.SaveAttempt(attempt), instance:
                if instance and attempt.owns_claim and not attempt.id:
                    _set_host(draft, instance, attempt.host)
                _save_attempt(draft, attempt)
            case do.SetStatus(), Instance() as instance:
                _set_status(draft, instance, action)
            case do.AddEvent(), Instance() as instance:
                _add_event(draft, instance, action)
            case do.AddToJournal(name, who, why, plan, ids), instance:
                hosts = {id: host.name for id in ids if (host := draft.get(HOSTS, id))}
                entry = JournalEntry(draft.now, new_run_id(), name, who, why, plan, hosts)
                draft.append(
                    JOURNAL, replace(entry, guest_name=instance.name if instance else None)
                )
            case _, instance:
                _change_books(draft, action, instance, evidence)


def _change_books(
    draft: Draft, action: object, instance: Instance | None, evidence: GuestEvidence
) -> None:
    match action:
        case do.RecordClaim(claim):
            write_claims(draft, [claim], observed=True, advance=claim != evidence.claim)
        case do.GrantClaim(claim):
            write_claims(draft, [claim])
        case do.ReleaseClaim() if instance:
            release(draft, instance.id)
            _set_host(draft, instance, None)
        case do.TryAlternates() if instance:
            _try_alternates(draft, instance, evidence)
        case do.SaveLink(link):
            _save_link(draft, link)
        case do.RemoveLink(link):
            draft.delete(LINKS, link.key)
        case do.ForgetDomain(host):
            note_removed(draft, host, evidence.id)
        case do.RemoveInstance() if instance:
            release(draft, instance.id)
            _set_host(draft, instance, None)
            count_usage(draft, instance, None)
            draft.delete(INSTANCES, instance.id)
            draft.delete(SEEDS, instance.id)


def record_request(draft: Draft, instance: Instance) -> None:
    _save(draft, instance)
    _add_event(draft, instance, _CREATE_START)


def place(
    draft: Draft, instance: Instance, choice: Choice, rest: tuple[str, ...], evidence: GuestEvidence
) -> bool:
    """Claim the host for a new attempt, unless another write has taken the room."""
    id, host, rows = instance.id, choice.host.id, choice.offer.allocations
    is_built = instance.launcher == "moorage"
    if is_built and not may_use(draft, instance, host):
        return False
    if not _are_free(draft, rows):
        return False
    try:
        write_claims(draft, [Consumer(id, instance.project, instance.user, rows, INSTANCE)])
    except Conflict:
        release(draft, id)
        return False
    ports = choice.offer.ports
    attempt = Attempt(id, host, new_uuid(), "run", draft.now, owns_claim=True, ports=ports)
    placed = replace(instance, host=host, alternates=rest)
    if not is_built:
        expires_at = draft.now + parse_duration(evidence.config.reservation)
        placed = replace(placed, status="RESERVED", expires_at=expires_at)
        attempt = replace(attempt, order=None, may_start=True)
    draft.put(INSTANCES, placed)
    draft.put(ATTEMPTS, attempt)
    _add_event(draft, placed, _SCHEDULING)
    return True


def may_use(draft: Draft, instance: Instance, host: str) -> bool:
    """Only a host that has been in service since the request: any backup since then names it."""
    return bool(draft.get(IN_SERVICE, host)) and host not in instance.late_hosts


def _are_free(draft: Draft, rows: Rows) -> bool:
    """The ledger itself lets a claim overlap the CPUs, memory and disk of an unadopted domain."""
    for row in rows:
        provider = draft.get(PROVIDERS, row.provider)
        if provider is None or row.amount > provider.free(row.resource_class):
            return False
    return True


def _try_alternates(draft: Draft, instance: Instance, evidence: GuestEvidence) -> None:
    selection = Selection(draft, evidence.reports, instance, draft.now)
    for position, host_id in enumerate(instance.alternates):
        host = draft.get(HOSTS, host_id)
        choice = selection.judge(host) if host else None
        rest = instance.alternates[position + 1 :]
        if isinstance(choice, Choice) and place(draft, instance, choice, rest, evidence):
            return


def _save(draft: Draft, instance: Instance) -> None:
    count_usage(draft, draft.get(INSTANCES, instance.id), instance)
    draft.put(INSTANCES, instance)


def _save_attempt(draft: Draft, attempt: Attempt) -> None:
    if attempt == found_on(attempt.host, attempt.instance):
        return
    if attempt.is_ordered or attempt.owns_claim:
        draft.put(ATTEMPTS, replace(attempt, id=attempt.id or new_uuid()))
    else:
        draft.delete(ATTEMPTS, attempt.key)
        if attempt.claim:
            release(draft, attempt.claim)


def _save_link(draft: Draft, link: OutsideLink) -> None:
    if (site := draft.get(SITE_MARKS, ONLY_SITE)) is None:
        draft.put(SITE_MARKS, site := SiteMark(secrets.token_hex(6)))
    draft.put(LINKS, replace(link, site=site.mark))


def _set_host(draft: Draft, instance: Instance, host: str | None) -> None:
    for attempt in draft.find(ATTEMPTS_BY_INSTANCE, instance.id):
        _save_attempt(draft, replace(attempt, owns_claim=False))
    draft.put(INSTANCES, replace(instance, host=host))


def _set_status(draft: Draft, old: Instance, change: do.SetStatus) -> None:
    fault = replace(change.fault, at=draft.now) if change.fault else None
    new = replace(old, alternates=(), late_hosts=(), plugged=(), expires_at=None)
    _save(draft, new := replace(new, status=change.status, fault=fault))
    name = "instance.error" if fault else "instance.recover"
    if old.status in ("BUILD", "RESERVED"):
        name = CREATE_END
        draft.put(NOTICES, Notice(new_uuid(), draft.now, new, _host_name(draft, new)))
    failed = do.AddEvent(name, "error", fault.message, fault.detail or None) if fault else None
    _add_event(draft, new, failed or do.AddEvent(name))


def _add_event(draft: Draft, instance: Instance, event: do.AddEvent) -> None:
    what = event.name, event.result, _host_name(draft, instance), event.error, event.detail
    draft.append(EVENTS, Event(draft.now, instance.id, instance.project, *what))


def _host_name(draft: Draft, instance: Instance) -> str | None:
    host = draft.get(HOSTS, instance.host) if instance.host else None
    return host.name if host else None
