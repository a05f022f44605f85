"""Asking for a move, and taking that back. Both work inside a write."""

from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.wire.moves import MoveRequest
from moorage_reconciler.instances.apply import apply
from moorage_reconciler.instances.lifecycle import hand_move
from moorage_reconciler.instances.lifecycle.actions import AddEvent, SaveInstance
from moorage_reconciler.instances.lifecycle.wishes import why_busy
from moorage_reconciler.instances.moves.verdict import Prospect, Verdict
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.instance import Instance, attempts_of
from moorage_reconciler.model.wishes import HandMoveWish, MoveWish


def request_move(
    draft: Draft,
    tracker: Tracker,
    instance: Instance,
    *,
    to: Host | None = None,
    cold: bool = False,
    reason: str,
    who: str,
) -> str:
    """Queue it, or raise `Conflict`. Without `to`, the scheduler chooses when its turn comes.

    Returns the ID of the wish. Once that has ended, the instance's `outcome` has the same ID.
    """
    evidence, old = tracker.evidence(draft, instance.id), instance.wish
    to_id = to.id if to else None
    asked = to_id, cold, False, None
    if isinstance(old, MoveWish) and (old.to, old.cold, old.cancelled, old.flavor) == asked:
        return old.id
    if why := why_busy(instance):
        raise Conflict(f"the instance {why}", code="INVALID_STATE")
    prospect = Prospect(instance, evidence, draft.now)
    if not prospect.is_early and (verdict := prospect.to(to) if to else prospect.obstacle):
        check(prospect, verdict, cold)
    head = new_uuid(), draft.now, instance.host or ""
    timeout = parse_duration(evidence.config.shutdown_timeout)
    wish = MoveWish(*head, reason, who, to_id, cold, timeout)
    event = AddEvent("instance.migrate.start", detail=f"{reason}, by {who}")
    apply(draft, [SaveInstance(replace(instance, wish=wish)), event], evidence)
    return wish.id


def reserve_move(
    draft: Draft, tracker: Tracker, instance: Instance, to: Host, wanted: MoveRequest, who: str
) -> None:
    """Hold a host for a move with virsh, or raise `Conflict`. Asking again sets a new time."""
    evidence, until = tracker.evidence(draft, instance.id), draft.now + (wanted.reserve or 0)
    if isinstance(old := instance.wish, HandMoveWish) and (old.to, old.cancelled) == (to.id, False):
        apply(draft, [SaveInstance(replace(instance, wish=replace(old, until=until)))], evidence)
        return
    if why := why_busy(instance):
        raise Conflict(f"the instance {why}", code="INVALID_STATE")
    verdict = Prospect(instance, evidence, draft.now).to(to)
    if verdict.way != "blocked":
        raise Conflict("Moorage can move it itself, so leave out --reserve", code="MOVE_BLOCKED")
    if not (verdict.assignment and evidence.claim):
        raise Conflict(str(verdict), code="MOVE_BLOCKED")
    head = new_uuid(), draft.now, instance.host or ""
    wish = HandMoveWish(*head, wanted.reason, who, to.id, until, verdict.command)
    rows, attempts = verdict.assignment.allocations, attempts_of(draft, instance.id)
    apply(draft, hand_move.reserve(instance, wish, rows, attempts, evidence.claim), evidence)


def cancel_move(draft: Draft, tracker: Tracker, instance: Instance) -> None:
    """If there is one. It may be too late, and then the guest moves all the same."""
    if isinstance(wish := instance.wish, MoveWish | HandMoveWish) and not wish.cancelled:
        cancelled = SaveInstance(replace(instance, wish=replace(wish, cancelled=True)))
        apply(
            draft,
            [cancelled, AddEvent("instance.migrate.cancel")],
            tracker.evidence(draft, instance.id),
        )
        tracker.advance(instance.id, draft)


def check(prospect: Prospect, verdict: Verdict, cold: bool) -> None:
    """A guest is never stopped unannounced."""
    if verdict.way == "blocked":
        raise Conflict(str(verdict), code="MOVE_BLOCKED")
    if verdict.way == "cold" and not (cold or prospect.is_off):
        message = f"it can only move cold, as {verdict.why}; --cold shuts it down for the move"
        raise Conflict(message, code="MOVE_NEEDS_COLD")
