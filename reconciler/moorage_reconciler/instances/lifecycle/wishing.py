"""The next step of an instance's wish, by its kind."""

from moorage_common.wire.builds import RESIZE, VOLUMES
from moorage_reconciler.instances.lifecycle import links, power, resize, volumes, wishes
from moorage_reconciler.instances.lifecycle.actions import (
    Actions,
    RecordClaim,
    SaveInstance,
)
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.model.instance import Attempt, Instance
from moorage_reconciler.model.wishes import PowerWish, ResizeWish, TaskWish, VolumeWish, WishOutcome


def follow_wish(
    instance: Instance, wish: TaskWish, attempts: list[Attempt], evidence: GuestEvidence, now: float
) -> Actions:
    if isinstance(wish, VolumeWish) and volumes.is_let_go(instance, wish):
        return _while_given_back(instance, wish, attempts, evidence, now)
    if why := wishes.why_void(instance, wish, evidence, now):
        return _given_up(
            instance, wish, attempts, evidence, WishOutcome(wish.id, wish.action, now, why)
        )
    progress = wishes.report_on(wish, evidence)
    if progress and progress.state != "working":
        return _ended(instance, wish, attempts, evidence, wishes.outcome_of(wish, progress, now))
    if not evidence.is_able(wish.host, ability := ability_for(instance, wish, evidence)):
        outcome = WishOutcome(
            wish.id, wish.action, now, f"its host has lost the ability {ability!r}"
        )
        return _given_up(instance, wish, attempts, evidence, outcome)
    if noted := wishes.note_progress(attempts, progress):
        return noted
    match wish:
        case PowerWish():
            return power.while_powering(instance, wish, attempts, evidence, now)
        case ResizeWish():
            return resize.while_resizing(instance, wish, attempts, evidence, now)
        case VolumeWish():
            if no := links.why_not_attached(wish, evidence, now):
                refused = WishOutcome(wish.id, wish.action, now, no.reason, no.detail or None)
                return wishes.finish(instance, attempts, refused)
            return wishes.order(attempts, volumes.task_for(wish), now)


def ability_for(instance: Instance, wish: TaskWish, evidence: GuestEvidence) -> str:
    if isinstance(wish, PowerWish):
        return power.ability_for(instance, evidence)
    return RESIZE if isinstance(wish, ResizeWish) else VOLUMES


def _ended(
    instance: Instance,
    wish: TaskWish,
    attempts: list[Attempt],
    evidence: GuestEvidence,
    outcome: WishOutcome,
) -> Actions:
    match wish:
        case PowerWish():
            return power.ended(instance, attempts, outcome)
        case ResizeWish():
            return resize.ended(instance, wish, attempts, evidence, outcome)
        case VolumeWish():
            instance = instance if outcome.error else volumes.changed(instance, wish)
            if volumes.is_let_go(instance, wish):
                return [SaveInstance(instance), *wishes.order(attempts, None, outcome.at)]
            return wishes.finish(instance, attempts, outcome)


def _while_given_back(
    instance: Instance,
    wish: VolumeWish,
    attempts: list[Attempt],
    evidence: GuestEvidence,
    now: float,
) -> Actions:
    """Whoever waits for a detach may use the volume next. A service that fails holds nobody up."""
    link = links.link_of(wish, evidence)
    if link and not (link.failure or instance.deleting):
        return []
    warning = f"{link.label} is not free yet" if link else None
    outcome = WishOutcome(wish.id, wish.action, now, warning=warning)
    return wishes.finish(instance, attempts, outcome)


def _given_up(
    instance: Instance,
    wish: TaskWish,
    attempts: list[Attempt],
    evidence: GuestEvidence,
    outcome: WishOutcome,
) -> Actions:
    """Its host may or may not have done it, so nothing is released. Heal can tell the size."""
    match wish:
        case PowerWish():
            return power.ended(instance, attempts, outcome)
        case ResizeWish():
            renewed = [RecordClaim(evidence.claim)] if evidence.claim else []
            return [*wishes.finish(instance, attempts, outcome), *renewed]
        case VolumeWish():
            instance = volumes.changed(instance, wish) if wish.action == "attach" else instance
            return wishes.finish(instance, attempts, outcome)
