"""Asking an instance to start, stop, reboot, resize, or attach or detach a volume."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.typed import as_uuid, name_meant
from moorage_common.wire.base import FieldProblem
from moorage_common.wire.builds import MIGRATE, RESIZE, VOLUMES
from moorage_common.wire.instances import (
    MOST_VOLUMES,
    InstanceView,
    NewSize,
    Shutdown,
    VolumeChange,
)
from moorage_common.wire.volumes import volume_ability
from moorage_reconciler.instances import receipts, resizing
from moorage_reconciler.instances.apply import apply
from moorage_reconciler.instances.instances import find_instance
from moorage_reconciler.instances.lifecycle import power, wishes
from moorage_reconciler.instances.lifecycle.actions import (
    Actions,
    AddEvent,
    RecordClaim,
    SaveInstance,
)
from moorage_reconciler.instances.lifecycle.resize import both
from moorage_reconciler.instances.moves.mover import Mover
from moorage_reconciler.instances.moves.verdict import Prospect, Verdict
from moorage_reconciler.instances.quotas import check_quota
from moorage_reconciler.instances.refusals import why_unable, with_state
from moorage_reconciler.instances.request import (
    check_buildable,
    check_free,
    find_flavor,
    find_volume,
    image_problems,
)
from moorage_reconciler.instances.sources import Asker, Sources, from_catalogue
from moorage_reconciler.instances.starting import CannotStart, claim_the_rest
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.instances.views import Viewer
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.model.catalogue import Flavor, Volume
from moorage_reconciler.model.errors import Conflict, Invalid
from moorage_reconciler.model.exclusion import EXCLUSIONS
from moorage_reconciler.model.instance import INSTANCES, Instance, Request, attempts_of
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.token import Caller
from moorage_reconciler.model.wishes import (
    MoveWish,
    PowerWish,
    ResizeWish,
    VolumeWish,
    Wish,
    WishOutcome,
)
from moorage_reconciler.scheduling.placer import Assignment
from moorage_reconciler.scheduling.shape import KnownShapes, shape_of

PowerAction = Literal["start", "stop", "reboot"]
VolumeAction = Literal["attach", "detach"]

_PERMISSIONS = {
    "start": Action.START_INSTANCE,
    "stop": Action.STOP_INSTANCE,
    "reboot": Action.REBOOT_INSTANCE,
    "resize": Action.RESIZE_INSTANCE,
    "attach": Action.ATTACH_VOLUME,
    "detach": Action.DETACH_VOLUME,
    "migrate": Action.GET_INSTANCE,  # Its route admits only administrators.
}
_SUITING = {"reboot": ("running", "crashed", "suspended", "nostate")}
_USUAL_STATES = ("running", "shutoff", "nostate")


class Asking:
    """One request, inside its write. It raises 409 with the instance's state."""

    def __init__(
        self, tracker: Tracker, draft: Draft, caller: Caller, instance: Instance, action: str
    ) -> None:
        self.draft, self.caller, self.instance, self.action = draft, caller, instance, action
        self.evidence = tracker.evidence(draft, instance.id)
        self.power = power.power_state(instance, self.evidence, draft.now)
        self.head = new_uuid(), draft.now, instance.host or ""
        """The fields that every wish begins with."""

    def refusal(self, why: str, code: str = "INVALID_STATE") -> Conflict:
        return with_state(self.instance, self.power, f"cannot {self.action}: {why}", code)

    def check_idle(self) -> None:
        if why := wishes.why_busy(self.instance):
            raise self.refusal(f"the instance {why}")

    def check_able(self, ability: str) -> None:
        if not self.evidence.is_able(self.instance.host, ability):
            raise self.refusal(why_unable(self.instance, self.evidence, ability), "HOST_UNABLE")

    def check_may_run(self, states: tuple[str, ...] = _USUAL_STATES) -> None:
        if self.power not in states:
            raise self.refusal(f"its power state is {self.power}")
        if not self.evidence.is_alone_on(self.instance.host or ""):
            raise self.refusal(wishes.NOT_ALONE)

    def built_from(self) -> Request:
        if self.instance.launcher != "moorage" or self.instance.request is None:
            raise self.refusal("Moorage did not launch this guest", "NOT_BUILT")
        return self.instance.request

    def is_repeated(self, wish: Wish) -> bool:
        """Whether just that is under way."""
        old = self.instance.wish
        return old is not None and replace(wish, id=old.id, asked_at=old.asked_at) == old

    def begin(self, wish: Wish, instance: Instance | None = None) -> Actions:
        wishing = replace(instance or self.instance, wish=wish)
        return [SaveInstance(wishing), AddEvent(f"instance.{self.action}.start")]

    def nothing_to_do(self) -> Actions:
        outcome = WishOutcome(self.head[0], self.action, self.draft.now)
        if last := self.instance.outcome:  # What its host last said of its power still stands.
            outcome = replace(outcome, at=last.at, running=last.running)
        return [SaveInstance(replace(self.instance, outcome=outcome))]


class _NoRoomInPlace(Conflict):
    """Other hosts are searched outside the write, which is then made again."""

    def __init__(self, instance: Instance, flavor: Flavor) -> None:
        super().__init__("it does not fit on its host")
        self.instance, self.flavor = instance, flavor


class WishService:
    def __init__(self, tracker: Tracker, mover: Mover, sources: Sources | None = None) -> None:
        self._sources = sources or from_catalogue(tracker.ledger)
        self._tracker, self._mover = tracker, mover

    async def power(
        self,
        caller: Caller,
        project: str,
        ref: str,
        key: str | None,
        action: PowerAction,
        how: Shutdown,
    ) -> InstanceView:
        def decide(asking: Asking) -> Actions:
            timeout = 0.0 if action == "start" else self._timeout(how)
            return _power(asking, PowerWish(*asking.head, action, timeout))

        return await self.ask(caller, project, ref, key, action, how, decide)

    async def resize(
        self, caller: Caller, project: str, ref: str, key: str | None, wanted: NewSize
    ) -> InstanceView:
        elsewhere: Verdict | None = None

        def decide(asking: Asking) -> Actions:
            return _resize(asking, wanted.flavor, self._timeout(wanted), elsewhere)

        try:
            return await self.ask(caller, project, ref, key, "resize", wanted, decide)
        except _NoRoomInPlace as full:
            elsewhere = await self._look_elsewhere(full.instance, full.flavor)
        return await self.ask(caller, project, ref, key, "resize", wanted, decide)

    async def _look_elsewhere(self, instance: Instance, flavor: Flavor) -> Verdict:
        ledger = self._tracker.ledger
        if ledger.fleet.get(EXCLUSIONS, instance.id):
            return Verdict(
                "blocked", "it is marked as not to be moved", "see `moorage plan include`"
            )
        evidence = self._tracker.evidence(ledger.fleet, instance.id)
        prospect = Prospect(instance, evidence, ledger.clock(), flavor=flavor)
        if prospect.is_early and evidence.is_able(instance.host, MIGRATE):
            return Verdict("cold")  # It is judged in its turn.
        return await ledger.run(self._mover.best_host(prospect, cold=True))

    async def volume(
        self,
        caller: Caller,
        project: str,
        ref: str,
        key: str | None,
        action: VolumeAction,
        change: VolumeChange,
        token: str | None = None,
    ) -> InstanceView:
        await self._tracker.caught_up(as_uuid(ref))
        fleet, name = self._tracker.ledger.fleet, change.volume
        own = _own_volume(find_instance(fleet, caller, _PERMISSIONS[action], project, ref), name)
        found: Volume | Invalid
        if own and (own.id or action == "detach"):
            found = own
        else:
            found = await find_volume(self._sources, Asker(project, token), name)

        def decide(asking: Asking) -> Actions:
            asking.built_from()
            if isinstance(found, Invalid):
                raise found
            return _volume(asking, action, found, self._timeout(Shutdown()))

        return await self.ask(caller, project, ref, key, action, change, decide)

    async def ask(
        self,
        caller: Caller,
        project: str,
        ref: str,
        key: str | None,
        action: str,
        body: Struct,
        decide: Callable[[Asking], Actions],
    ) -> InstanceView:
        """The answer has it as its `action`, or if that has ended, as its `last_action`."""
        tracker = self._tracker

        def write(draft: Draft) -> InstanceView:
            instance = find_instance(draft, caller, _PERMISSIONS[action], project, ref)
            digest = receipts.digest_of((instance.id, action, body))
            if not receipts.replayed(draft, project, key, digest):
                asking = Asking(tracker, draft, caller, instance, action)
                apply(draft, decide(asking), asking.evidence)
                tracker.advance(instance.id, draft)
                receipts.keep(draft, project, key, digest, instance.id, for_a_day=True)
            return Viewer(tracker, draft, caller).view(
                draft.get(INSTANCES, instance.id) or instance
            )

        await tracker.caught_up(as_uuid(ref))
        return await tracker.ledger.write(write)

    def _timeout(self, how: Shutdown) -> float:
        if how.force or how.shutdown_timeout is not None:
            return how.shutdown_timeout or 0.0
        return parse_duration(self._tracker.config().shutdown_timeout)


def _power(asking: Asking, wish: PowerWish) -> Actions:
    instance, old = asking.instance, asking.instance.wish
    if asking.is_repeated(wish):
        return []
    actions: Actions = []
    is_forced_stop = (wish.action, wish.shutdown_timeout) == ("stop", 0)
    if isinstance(old, PowerWish) and is_forced_stop and not instance.evacuation:
        cut_short = WishOutcome(old.id, old.action, wish.asked_at, "a forced stop took its place")
        actions = wishes.finish(instance, attempts_of(asking.draft, instance.id), cut_short)
        instance = replace(instance, outcome=cut_short)
    else:
        asking.check_idle()
    asking.check_able(power.ability_for(instance, asking.evidence))
    if wish.action != "stop":
        asking.check_may_run(_SUITING.get(wish.action, _USUAL_STATES))
        try:
            actions += claim_the_rest(instance, asking.evidence, asking.draft.now)
        except CannotStart as no:
            detail = f": {no.detail}" if no.detail and asking.caller.is_admin else ""
            raise asking.refusal(f"{no}{detail}", no.body.code) from None
    return actions + asking.begin(wish, instance)


def _resize(asking: Asking, name: str, timeout: float, elsewhere: Verdict | None) -> Actions:
    instance, evidence, draft = asking.instance, asking.evidence, asking.draft
    flavor, old = find_flavor(draft, name), instance.wish
    if isinstance(old, ResizeWish | MoveWish) and (old.flavor, old.shutdown_timeout) == (
        flavor,
        timeout,
    ):
        return []
    asking.check_idle()
    request = asking.built_from()
    shape = shape_of(replace(request, flavor=flavor), built=True)
    if (flavor, shape.size) == (request.flavor, instance.size):
        return asking.nothing_to_do()
    check_buildable(flavor, shape.size)
    if problems := image_problems(replace(request, flavor=flavor), KnownShapes()):
        raise Invalid("; ".join(each.message for each in problems), fields=problems)
    resizing.check_disk(request, shape)
    asking.check_able(RESIZE)
    claim, host = evidence.claim, evidence.host(instance.host)
    if not (claim and host and evidence.has_said(host.id, draft.now)):
        raise asking.refusal("its host is not reporting", "HOST_SILENT")
    asking.check_may_run()
    check_quota(draft, evidence.config, instance.project, shape.size, shape.each, instance)
    fit = resizing.fit_in_place(shape, host, evidence, draft.now)
    growing = replace(instance, size=resizing.larger(instance.size, shape.size))
    if not isinstance(fit, Assignment):
        if elsewhere is None:
            raise _NoRoomInPlace(instance, flavor)
        if elsewhere.way == "blocked":
            why = f"flavor {flavor.name!r} does not fit on its host, and it cannot move to another"
            detail = f" ({fit.detail or fit.summary}; {elsewhere})"
            raise asking.refusal(why + (detail if asking.caller.is_admin else ""), "NO_ROOM")
        reason, who = f"a resize to {flavor.name}", asking.caller.principal
        move = MoveWish(*asking.head, reason, who, None, True, timeout, flavor=flavor)
        return asking.begin(move, growing)
    wish = ResizeWish(*asking.head, flavor, timeout, claim.allocations, fit.allocations, fit.ports)
    held = replace(claim, allocations=both(wish.before, wish.after))
    return [*asking.begin(wish, growing), RecordClaim(held)]


def _own_volume(instance: Instance, ref: str) -> Volume | None:
    own = instance.held_volumes
    name = name_meant(ref, (each.name for each in own))
    named = {e for e in own if e.name == name or (e.id and e.id == as_uuid(ref))}
    if len({each.key for each in named}) > 1:
        message = f"it has several volumes named {ref!r}; give an ID"
        raise Invalid(message, fields=[FieldProblem("volume", message)])
    return next(iter(named), None)


def _volume(asking: Asking, action: VolumeAction, volume: Volume, timeout: float) -> Actions:
    """The host is asked even if the books agree already: after a restore they may be wrong."""
    instance = asking.instance
    has = {each.key: each for each in asking.built_from().volumes}
    # Its own copy, whatever the catalogue has since. One that comes later never boots.
    volume = has.get(volume.key) or replace(volume, image=None)
    wish = VolumeWish(*asking.head, action, volume, timeout)
    if asking.is_repeated(wish):
        return []
    asking.check_idle()
    is_elsewhere = bool(volume.hosts) and instance.host not in volume.hosts
    if action == "detach" and (is_elsewhere or volume.id) and volume.key not in has:
        return asking.nothing_to_do()
    asking.check_able(VOLUMES)
    if action == "attach" and volume.key not in has:
        if len(has) >= MOST_VOLUMES:
            message = f"an instance has at most {MOST_VOLUMES} volumes"
            raise Invalid(message, fields=[FieldProblem("volume", message)])
        if is_elsewhere:
            raise asking.refusal(f"its host does not have volume {volume.name!r}", "NO_VOLUME")
        if volume.id and not asking.evidence.is_able(instance.host, volume_ability(volume.pool)):
            why = f"its host does not attach {volume.pool} volumes; see its [launch]"
            raise asking.refusal(why, "HOST_UNABLE")
        check_free(asking.draft, volume)
    return asking.begin(wish)
