"""What has to happen next to one instance. It looks only at how things stand."""

from msgspec.structs import replace

from moorage_common.exclusive import boots_of
from moorage_common.wire.builds import Progress
from moorage_common.wire.domain import Domain
from moorage_common.wire.instances import KEPT
from moorage_reconciler.instances.lifecycle import (
    deletion,
    evacuation,
    hand_move,
    launch,
    links,
    move,
    power,
)
from moorage_reconciler.instances.lifecycle.actions import (
    Actions,
    AddEvent,
    ForgetDomain,
    RecordClaim,
    RemoveInstance,
    SaveAttempt,
    SaveInstance,
    SetStatus,
    fail,
)
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.instances.lifecycle.wishing import follow_wish
from moorage_reconciler.model.consumer import NOBODY, Consumer, totals
from moorage_reconciler.model.instance import ATTEMPTS, Attempt, Fault, FaultCode, Instance, Size
from moorage_reconciler.model.on_host import providers_of
from moorage_reconciler.model.wishes import HandMoveWish, MoveWish
from moorage_reconciler.scheduling.shape import size_of
from moorage_reconciler.usage.compute import PCPU
from moorage_reconciler.usage.domain import measure_domain
from moorage_reconciler.usage.shut_off import is_reduced

_KEPT = "Something on the host was kept, as it may be in use or is not Moorage's."
_GONE = Fault(FaultCode.GUEST_GONE, "Its domain no longer exists, and its allocation was released.")
_EXPIRED = Fault(
    FaultCode.RESERVATION_EXPIRED, "The reservation expired: no domain with its UUID was reported."
)
_ABANDONED = Fault(
    FaultCode.BUILD_FAILED, "The build was abandoned because its host did not finish it in time."
)


def reconcile(
    instance: Instance | None, attempts: list[Attempt], evidence: GuestEvidence, now: float
) -> Actions:
    """One step. Apply it and ask again, until there is nothing to do."""
    heard = evidence.progress
    if heard and not heard.task and (actions := _hear(instance, heard, evidence, now)):
        return actions
    if instance is None:
        actions = _adopt(evidence, now)
    elif instance.evacuation:
        actions = evacuation.while_evacuating(
            instance, instance.evacuation, attempts, evidence, now
        )
    elif isinstance(instance.wish, MoveWish):
        actions = move.while_moving(instance, instance.wish, attempts, evidence, now)
    elif isinstance(instance.wish, HandMoveWish):
        actions = hand_move.while_reserved(instance, instance.wish, evidence, now)
    elif instance.wish:
        actions = follow_wish(instance, instance.wish, attempts, evidence, now)
    elif instance.deleting:
        actions = _while_deleting(instance, attempts, evidence, now)
    elif instance.status == "BUILD":
        actions = launch.while_building(instance, attempts, evidence, now)
    elif instance.status == "RESERVED":
        actions = _while_reserved(instance, evidence, now)
    elif instance.status == "ACTIVE":
        actions = _while_active(instance, evidence, now)
    else:
        actions = _after_error(instance, attempts, evidence)
    return actions or _tidy_up(instance, attempts, evidence, now)


def _tidy_up(
    instance: Instance | None, attempts: list[Attempt], evidence: GuestEvidence, now: float
) -> Actions:
    """What holds in every state."""
    if retired := [each for each in attempts if each.is_ordered and not evidence.host(each.host)]:
        return [SaveAttempt(replace(each, order=None, task=None)) for each in retired]
    if instance is None:
        return []
    return (
        links.fail_refused_tasks(attempts, evidence)
        or links.follow(instance, attempts, evidence, now)
        or _end_restore(instance, evidence)
    )


def _end_restore(instance: Instance, evidence: GuestEvidence) -> Actions:
    """Once all that the backup had under way is over."""
    if not instance.restored or instance.status == "BUILD" or instance.wish or instance.evacuation:
        return []
    is_over = not any(each.step for each in evidence.links)
    return [SaveInstance(replace(instance, restored=False))] if is_over else []


def _hear(
    instance: Instance | None, progress: Progress, evidence: GuestEvidence, now: float
) -> Actions:
    unknown = Attempt(evidence.id, evidence.sender, progress.attempt, "abandon", now)
    attempt = evidence.fleet.get(ATTEMPTS, unknown.key)
    if attempt is None:
        is_unfinished = progress.state in ("building", "ready") and evidence.host(unknown.host)
        return [SaveAttempt(unknown)] if is_unfinished else []
    if attempt.instance != evidence.id or attempt.order is None:
        return []
    kept = progress.kept if instance and progress.state == "cleaned" else ()
    actions: Actions = [AddEvent(KEPT, "warning", _KEPT, each) for each in kept]
    if instance and attempt.order == "run":
        return actions + launch.follow_build(instance, attempt, progress, evidence, now)
    was_lost = instance and instance.error is FaultCode.HOST_LOST and attempt.owns_claim
    if progress.state == "active" and attempt.order != "delete" and not attempt.left:
        if instance and was_lost:
            return launch.started(instance, attempt, evidence, now)
        return [SaveAttempt(replace(attempt, order=None))]
    if progress.state == "cleaned":
        actions.append(SaveAttempt(replace(attempt, order=None, state="cleaned")))
        if instance and instance.deleting:
            actions += [ForgetDomain(attempt.host)] if instance.launcher == "moorage" else []
        elif attempt.left:
            actions.append(ForgetDomain(attempt.host))
        elif was_lost:
            actions += fail([], _ABANDONED)
    return actions


def _adopt(evidence: GuestEvidence, now: float) -> Actions:
    if not ((claim := evidence.claim) and evidence.listing):
        return []
    host = evidence.claimed_host() or evidence.listing[0]
    domain = evidence.domain_on(evidence.listing[0])
    name = domain.name if domain else claim.uuid
    new = Instance(claim.uuid, claim.project, name, "ACTIVE", user=claim.user, host=host)
    new = replace(new, size=_size(new, claim, evidence), created_at=now)
    return [SaveInstance(new), *launch.run_on(new.id, host), AddEvent("instance.adopt")]


def _while_deleting(
    instance: Instance, attempts: list[Attempt], evidence: GuestEvidence, now: float
) -> Actions:
    if not instance.delete_ordered:
        return deletion.order_deletion(instance, attempts, evidence, now)
    if evidence.links or deletion.why_deletion_waits(instance, attempts, evidence, now):
        return _follow_claim(instance, evidence)
    return [AddEvent("instance.delete.end"), RemoveInstance()]


def _while_reserved(instance: Instance, evidence: GuestEvidence, now: float) -> Actions:
    if listing := evidence.listing:
        host = instance.host if instance.host in listing else listing[0]
        return [*launch.run_on(instance.id, host, instance.host), SetStatus("ACTIVE")]
    if evidence.claim is None:
        return fail([], launch.RELEASED)
    if now < (instance.expires_at or 0):
        return _follow_claim(instance, evidence)
    is_unused = evidence.has_said(instance.host or "", now) and not evidence.is_in_doubt()
    return fail([], _EXPIRED) if is_unused else []


def _while_active(instance: Instance, evidence: GuestEvidence, now: float) -> Actions:
    if evidence.claim:
        return _follow_claim(instance, evidence) or power.follow_power(instance, evidence, now)
    if instance.launcher == "adopted" and instance.group is None:
        return [AddEvent("instance.delete.end"), RemoveInstance()]
    # Its attempt stays: the disk may remain, so its host still has to hear of a delete.
    return [] if evidence.listing or evidence.is_in_doubt() else [SetStatus("ERROR", _GONE)]


def _after_error(instance: Instance, attempts: list[Attempt], evidence: GuestEvidence) -> Actions:
    claim, was_gone = evidence.claim, instance.error is FaultCode.GUEST_GONE
    if instance.error is FaultCode.HOST_LOST:
        return [] if claim or evidence.host(instance.host) else [SetStatus("ERROR", _GONE)]
    cleaning = any(each.order and each.host == instance.host for each in attempts)
    if not claim or cleaning or not (evidence.listing or was_gone):
        return []
    actions = launch.run_on(instance.id, evidence.claimed_host(), instance.host)
    if instance.launcher == "moorage" and not was_gone:
        actions.append(RecordClaim(claim))
    return [*actions, SetStatus("ACTIVE")]


def _follow_claim(instance: Instance, evidence: GuestEvidence) -> Actions:
    """Heal moves and resizes claims, and a Placement client can rewrite them."""
    if (claim := evidence.claim) is None:
        return []
    if moved := launch.run_on(instance.id, evidence.claimed_host(), instance.host):
        return moved
    true = instance
    if instance.launcher == "adopted" and (domain := evidence.domain_on(instance.host)):
        true = replace(true, name=domain.name)
    if instance.status == "ACTIVE":
        true = replace(true, size=_size(instance, claim, evidence))
        # Its group, its ports and its volumes are its project's, so with those it stays there.
        is_bound = instance.group or instance.attached_volumes or instance.has_links
        if not is_bound and (instance.launcher == "adopted" or claim.project != NOBODY):
            true = replace(true, project=claim.project, user=claim.user)
    return [] if true == instance else [SaveInstance(true)]


def _size(instance: Instance, claim: Consumer, evidence: GuestEvidence) -> Size:
    """What it claims on its host. In the middle of a migration it claims as much on another."""
    host, domain = evidence.host(instance.host), evidence.domain_on(instance.host)
    providers = providers_of(host, evidence.fleet) if host else {}
    rows = [row for row in claim.allocations if row.provider in providers] or claim.allocations
    size = size_of(claimed := totals(rows))
    if host and host.tree.shut_off_disks_only and is_reduced(rows):
        return _whole_size(replace(instance.size, disk_gb=size.disk_gb), domain)
    if not (host and claimed[PCPU]):
        return size
    # Dedicated CPUs are also claimed for its other threads, so only its domain tells its vCPUs.
    vcpus = max(each.vcpus for each in boots_of(domain)) if domain else instance.size.vcpus
    if domain and vcpus < size.vcpus:
        fit = measure_domain(domain, host, providers, claim.allocations)
        if set(fit.repaired(claim.allocations)) != set(claim.allocations):
            return size
    return replace(size, vcpus=min(vcpus or size.vcpus, size.vcpus))


def _whole_size(known: Size, domain: Domain | None) -> Size:
    """A shut-off guest that has given up its room keeps its size, and its share of the quota."""
    boots = boots_of(domain) if domain else ()
    vcpus = max((each.vcpus for each in boots), default=known.vcpus)
    ram_mb = max((sum(m.size_mb for m in each.memory) for each in boots), default=known.ram_mb)
    return Size(vcpus, ram_mb, known.disk_gb)
