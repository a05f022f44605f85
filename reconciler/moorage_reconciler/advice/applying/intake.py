"""Taking a plan that may have been saved long ago, or edited: what is refused before any move."""

from collections.abc import Iterable

from moorage_common.durations import parse_duration
from moorage_common.typed import as_id
from moorage_common.wire.applied_plans import LONGEST_HOLD_SECONDS, MOST_APPLIED_MOVES, ApplyRequest
from moorage_common.wire.base import LONGEST_SENTENCE, MAX_AMOUNT
from moorage_common.wire.move_plans import MovePlan
from moorage_reconciler.advice.applying.steps import CHANGED, why_outdated
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.model.applied_plan import (
    APPLIED_PLANS,
    OPEN_STEPS_BY_GUEST,
    AppliedPlan,
    PlanStep,
    RoomHold,
)
from moorage_reconciler.model.consumer import Rows, rows_of
from moorage_reconciler.model.errors import Conflict, Invalid
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.lookup import lookup_host
from moorage_reconciler.model.provider import PROVIDERS
from moorage_reconciler.scheduling.words import some_of

_MOST_MOVES_FOR_ROOM = 100
_NOT_TO_APPLY = {
    "losses": "a report of losses has no moves to make",
    "reboot": "Moorage reboots no hosts; use `moorage hosts drain` on each host of a batch",
}


def check_plan(wanted: ApplyRequest) -> None:
    plan = wanted.plan
    most = _MOST_MOVES_FOR_ROOM if plan.kind == "room" else MOST_APPLIED_MOVES
    if why := _NOT_TO_APPLY.get(plan.kind):
        raise Invalid(why)
    if plan.added_hosts:
        raise Invalid(f"the plan counts on hosts that do not exist: {some_of(plan.added_hosts)}")
    if max(len(plan.moves), len(plan.left), len(plan.hosts)) > most:
        raise Invalid(f"at most {most:,} moves are applied at once; plan with --max-moves")
    if plan.kind == "room" and not plan.complete:
        raise Invalid(f"the plan makes no room: {plan.summary[:LONGEST_SENTENCE]}")
    if wanted.hold_seconds is not None and plan.room is None:
        raise Invalid("this plan makes no room that could be held")
    by_hand = [each for each in plan.moves if each.by_hand]
    if by_hand and (plan.kind == "room" or len(by_hand) == len(plan.moves)):
        name, why = by_hand[0].name or by_hand[0].guest, by_hand[0].by_hand
        raise Conflict(f"Moorage cannot move {name} itself: {why}", code="MOVE_BLOCKED")


def steps_for(tracker: Tracker, plan: MovePlan, cold: bool) -> Steps[list[PlanStep]]:
    fleet, steps, stopped = tracker.ledger.fleet, [], set()
    places: dict[str, str] = {}
    for move in plan.moves:
        guest, reason = as_id(move.guest), move.reason[:LONGEST_SENTENCE]
        instance = fleet.get(INSTANCES, guest)
        name = instance.name if instance else (move.name or guest)[:255]
        if move.by_hand:
            hosts, why = (_id_or_name(fleet, e) for e in (move.source, move.to)), move.by_hand
            steps.append(
                PlanStep(
                    guest[:255],
                    name,
                    next(hosts),
                    next(hosts),
                    reason,
                    move.way,
                    "skipped",
                    why[:LONGEST_SENTENCE],
                )
            )
            continue
        source, to = host_of(fleet, move.source), host_of(fleet, move.to)
        if source == to or places.get(guest, source.id) != source.id:
            raise Invalid(f"the moves of {name} do not lead from one host to the next")
        if guest not in places and (outdated := why_outdated(fleet, instance, source.id)):
            raise _stale(f"{name}: {outdated}")
        domain = tracker.evidence(fleet, guest).domain_on(instance.host if instance else None)
        if move.way == "cold" and not (cold or (domain and domain.state == "shutoff")):
            stopped.add(name)
        places[guest] = to.id
        rows = rows_of(move.allocations) if plan.room and move.to in plan.hosts else ()
        steps.append(
            PlanStep(guest, name, source.id, to.id, reason, move.way, rows=_checked(fleet, rows))
        )
        yield
    if stopped:
        message = f"the plan shuts down {some_of(stopped)} to move cold; --cold allows that"
        raise Conflict(message, code="MOVE_NEEDS_COLD")
    return steps


def check_no_other_plan(fleet: FleetView, steps: Iterable[PlanStep]) -> None:
    """Two plans for one guest would take moves and room from each other, and both would stop."""
    for step in (each for each in steps if each.is_open):
        for other in fleet.find(OPEN_STEPS_BY_GUEST, step.guest):
            if (plan := fleet.get(APPLIED_PLANS, other.plan)) and plan.ended_at is None:
                message = f"plan {plan.id} is to move {step.name} already"
                raise Conflict(f"{message}; wait for it, or cancel it", code="PLAN_STALE")


def hosts_of(fleet: FleetView, plan: MovePlan) -> tuple[str, ...]:
    names = [*plan.hosts, *(each.host for each in plan.left if plan.kind == "drain")]
    hosts = filter(None, (lookup_host(fleet, name) for name in dict.fromkeys(names)))
    return tuple(each.id for each in hosts)


def hold_for(
    tracker: Tracker, fleet: FleetView, wanted: ApplyRequest, applied: AppliedPlan
) -> RoomHold | None:
    if (room := wanted.plan.room) is None or wanted.hold_seconds == 0:
        return None
    rows = _checked(fleet, rows_of(room.allocations))
    if len(wanted.plan.hosts) != 1 or not rows:
        raise Invalid("the plan's room needs one host, and allocations")
    seconds = wanted.hold_seconds or parse_duration(tracker.config().reservation)
    head = applied.id, new_uuid(), host_of(fleet, wanted.plan.hosts[0]).id
    until = applied.at + LONGEST_HOLD_SECONDS
    return RoomHold(*head, rows, seconds, until, room.flavor, room.project)


def _checked(fleet: FleetView, rows: Rows) -> Rows:
    for row in rows:
        provider = fleet.get(PROVIDERS, row.provider)
        if provider is None or row.resource_class not in provider.inventories:
            raise _stale(f"provider {row.provider[:255]} has no {row.resource_class[:255]}")
        if not 0 < row.amount <= MAX_AMOUNT:
            raise Invalid(f"the plan's {row.resource_class} must be from 1 to {MAX_AMOUNT}")
    return rows


def host_of(fleet: FleetView, name: str) -> Host:
    if host := lookup_host(fleet, name):
        return host
    raise _stale(f"no agent manages a host {name[:255]!r}")


def _id_or_name(fleet: FleetView, name: str) -> str:
    return host.id if (host := lookup_host(fleet, name)) else name[:255]


def _stale(why: str) -> Conflict:
    return Conflict(f"{CHANGED}, so nothing was moved: {why}; plan again", code="PLAN_STALE")
