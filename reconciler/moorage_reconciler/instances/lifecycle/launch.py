"""From a request to a running guest. Only one attempt at a time is ever allowed to start it."""

from typing import get_args

from msgspec.structs import replace

from moorage_common.durations import format_duration, parse_duration
from moorage_common.wire.builds import Failure, Progress, Step
from moorage_reconciler.instances.lifecycle import links
from moorage_reconciler.instances.lifecycle.actions import (
    Actions,
    AddEvent,
    AvoidHost,
    ForgetDomain,
    RecordClaim,
    ReleaseClaim,
    SaveAttempt,
    SaveInstance,
    SetStatus,
    TryAlternates,
    abandon,
    fail,
    owner_of,
)
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.model.consumer import INSTANCE, Consumer
from moorage_reconciler.model.instance import Attempt, Fault, FaultCode, Instance, found_on
from moorage_reconciler.model.on_host import providers_of
from moorage_reconciler.usage.domain import measure_domain

RELEASED = Fault(FaultCode.BUILD_FAILED, "Its allocation was removed before the guest started.")

_STEPS: tuple[Step, ...] = get_args(Step)
_UNEXPLAINED = Failure("spawning", "the host gave it up", "cleaned without a failure", True)
AGENTS_REMEMBER_SECONDS = 28 * 86400.0


def while_building(
    instance: Instance, attempts: list[Attempt], evidence: GuestEvidence, now: float
) -> Actions:
    attempt = owner_of(attempts)
    if not (attempt and attempt.may_start):
        if elsewhere := [host for host in evidence.running_on if host != instance.host]:
            return [*abandon(attempts), *_take_where_it_runs(instance, elsewhere[0], evidence)]
        if attempt and evidence.claim is None and evidence.host(attempt.host):
            return fail(attempts, RELEASED)
        if actions := _if_links_fail(instance, attempts, evidence, now):
            return actions
    if attempt is None:
        return []
    if why := _why_give_up(attempt, evidence, now):
        return _give_up(instance, attempt, why, evidence)
    asks = attempt.state == "ready" and not attempt.may_start
    # After a restore, a host can be ready with ports that are no longer bound to it.
    asks = asks and (not instance.has_links or links.are_connected(evidence, attempt.host))
    if asks and not (any(evidence.unheard_hosts(instance)) or other_copies(instance, evidence)):
        since = now if instance.id in evidence.restart.launches else attempt.ordered_at
        return [SaveAttempt(replace(attempt, may_start=True, ordered_at=since))]
    return []


def may_be_placed(instance: Instance, evidence: GuestEvidence) -> bool:
    return _runs_nowhere(instance, evidence) and links.are_reserved(instance, evidence)


def _runs_nowhere(instance: Instance, evidence: GuestEvidence) -> bool:
    return not (evidence.running_on or any(evidence.unheard_hosts(instance)))


def _if_links_fail(
    instance: Instance, attempts: list[Attempt], evidence: GuestEvidence, now: float
) -> Actions:
    """For a guest that has had no leave to start."""
    if not (instance.has_links and _runs_nowhere(instance, evidence)):
        return []
    attempt, failure = owner_of(attempts), links.refusal(evidence, instance.host)
    since = max(attempt.ordered_at if attempt else instance.created_at, evidence.restart.at)
    is_late = now - since > parse_duration(evidence.config.build_timeout)
    if is_late and not links.are_connected(evidence, instance.host):
        failure = failure or links.holdup(evidence)
    if failure is None:
        return []
    event, fault = _told(failure, now)
    if attempt and failure.elsewhere:
        return [event, *_retry(instance, replace(attempt, order="abandon"), fault, evidence)]
    return [event, *fail(attempts, fault)]


def refuse(instance: Instance, fault: Fault) -> Actions:
    """The scheduler has found no host."""
    event = AddEvent("scheduling", "error", fault.message, fault.detail)
    if last := instance.fault:
        message = f"{last.message} No other host can take it."
        fault = Fault(FaultCode.BUILD_FAILED, message, f"{last.detail}; then {fault.detail}")
    return [event, *fail([], fault)]


def other_copies(instance: Instance, evidence: GuestEvidence) -> list[str]:
    """Even a host where it is shut off may hold a leave to start that a restore has lost."""
    tried = () if instance.restored else instance.tried
    return [
        host
        for host in evidence.listing
        if host != instance.host and not (host in tried and evidence.is_idle_on(host, "shutoff"))
    ]


def is_forgotten(attempt: Attempt, now: float) -> bool:
    """In an old backup: a host that failed it long ago would take the order for a new one."""
    return attempt.may_start and now - attempt.ordered_at > AGENTS_REMEMBER_SECONDS


def follow_build(
    instance: Instance, attempt: Attempt, progress: Progress, evidence: GuestEvidence, now: float
) -> Actions:
    if progress.state == "cleaned":
        failure = progress.failure or _UNEXPLAINED
        event, fault = _told(failure, now)
        actions: Actions = [*_steps_done(attempt, failure.step), event]
        ended = replace(attempt, order=None)
        if not failure.elsewhere:
            return [*actions, SaveAttempt(ended), *fail([], fault)]
        return [*actions, ForgetDomain(attempt.host), *_retry(instance, ended, fault, evidence)]
    if progress.state == "active":
        warnings = (AddEvent("spawning", "warning", each) for each in progress.warnings)
        done = [*_steps_done(attempt, "spawning"), *warnings, AddEvent("spawning")]
        return [*done, *started(instance, attempt, evidence, now)]
    # A report that was overtaken changes nothing.
    step = max(filter(None, (attempt.step, progress.step)), key=_STEPS.index, default=None)
    state = "ready" if progress.state == "ready" else attempt.state
    further = replace(attempt, step=step, state=state)
    return [*_steps_done(attempt, step), SaveAttempt(further)] if further != attempt else []


def started(instance: Instance, attempt: Attempt, evidence: GuestEvidence, now: float) -> Actions:
    """The claim is renewed, so that no scan from before the guest existed can make it an orphan."""
    return [
        SaveInstance(replace(instance, built_at=now)),
        SaveAttempt(replace(attempt, order=None, step=None)),
        *([RecordClaim(evidence.claim)] if evidence.claim else []),
        SetStatus("ACTIVE"),
    ]


def run_on(id: str, host: str | None, current: str | None = None) -> Actions:
    """The claim goes to an attempt on the host where the guest turned out to be."""
    if host is None or host == current:
        return []
    return [SaveAttempt(found_on(host, id))]


def _take_where_it_runs(instance: Instance, host_id: str, evidence: GuestEvidence) -> Actions:
    """A database that was restored from the middle of a launch is behind the hosts."""
    actions = run_on(instance.id, host_id)
    if (host := evidence.host(host_id)) and (domain := evidence.domain_on(host_id)):
        rows = measure_domain(domain, host, providers_of(host, evidence.fleet)).allocations
        claim = Consumer(instance.id, instance.project, instance.user, rows, INSTANCE)
        actions.append(RecordClaim(claim))
    return [*actions, SetStatus("ACTIVE")]


def _told(failure: Failure, now: float) -> tuple[AddEvent, Fault]:
    message = f"The build failed in {failure.step}: {failure.reason.rstrip('.')}."
    event = AddEvent(failure.step, "error", failure.reason, failure.detail)
    return event, Fault(FaultCode.BUILD_FAILED, message, failure.detail, now)


def _steps_done(attempt: Attempt, step: Step | None) -> Actions:
    """Networking goes on in the background, so none is known to be done until spawning begins."""
    return [AddEvent(each) for each in _STEPS[:-1]] if step == "spawning" != attempt.step else []


def _why_give_up(attempt: Attempt, evidence: GuestEvidence, now: float) -> str | None:
    if evidence.host(attempt.host) is None:
        return "its host was retired"
    if not evidence.takes_orders(attempt.host):
        return "its host no longer allows launches"
    if evidence.is_lost(attempt.host, now):
        return "its host stopped reporting"
    if attempt.state == "ready" and not attempt.may_start:
        return None  # It is the host that waits.
    if is_forgotten(attempt, now):
        return "its host may have forgotten that it failed"
    timeout = parse_duration(evidence.config.build_timeout)
    if now - max(attempt.ordered_at, evidence.restart.at) > timeout:
        return f"its host did not finish within {format_duration(timeout)}"
    return None


def _give_up(instance: Instance, attempt: Attempt, why: str, evidence: GuestEvidence) -> Actions:
    event = AddEvent(attempt.step or "networking", "error", why)
    fault = Fault(FaultCode.BUILD_FAILED, f"The build failed: {why}.", why)
    abandoned = replace(attempt, order="abandon")
    if not _may_have_started(attempt, evidence):
        return [event, *_retry(instance, abandoned, fault, evidence)]
    if evidence.host(attempt.host) is None:
        return [event, *fail([attempt], fault)]
    message = (
        f"The build is in doubt: {why}. The guest may be running, so it keeps its "
        "allocation until the host says."
    )
    lost = SetStatus("ERROR", Fault(FaultCode.HOST_LOST, message, why))
    return [event, SaveAttempt(replace(abandoned, may_start=True)), lost]


def _may_have_started(attempt: Attempt, evidence: GuestEvidence) -> bool:
    """A restore may have lost its leave to start, unless its host has since shown no domain."""
    restart = evidence.restart
    suspect = attempt.host in restart.unheard or attempt.host in evidence.listing
    return attempt.may_start or (suspect and attempt.instance in restart.launches)


def _retry(instance: Instance, failed: Attempt, fault: Fault, evidence: GuestEvidence) -> Actions:
    """Its host has no copy that could run."""
    instance = replace(instance, plugged=(), tried=(*instance.tried, failed.host), fault=fault)
    actions: Actions = [SaveInstance(instance), SaveAttempt(failed), AvoidHost(failed.host)]
    if len(instance.tried) >= evidence.config.max_attempts:
        message = f"{fault.message} The limit of attempts has been reached."
        return [*actions, *fail([], replace(fault, message=message))]
    # Its group may have grown since, so then every host is weighed again.
    if instance.group or not may_be_placed(instance, evidence):
        return [*actions, ReleaseClaim()]
    return [*actions, ReleaseClaim(), TryAlternates()]
