"""Finding a host for each guest of a dead one. A preview books them on a copy of the fleet."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection

from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.wire.evacuation import EvacueeView, Fate
from moorage_reconciler.instances.apply import apply
from moorage_reconciler.instances.evacuation.config import EvacuationConfig
from moorage_reconciler.instances.evacuation.rescue import NOT_OURS, Rescue
from moorage_reconciler.instances.lifecycle import evacuation as steps
from moorage_reconciler.instances.moves.verdict import Verdict, share_storage
from moorage_reconciler.instances.scheduler import Scheduler
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.model.consumer import HELD_ROOM, MIGRATION
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.evacuation import Fencing, GuestEvacuation
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.host import FENCED_HOSTS, HOSTS, HOSTS_BY_NAME, Host
from moorage_reconciler.model.instance import (
    ATTEMPTS_BY_CLAIM,
    ATTEMPTS_BY_INSTANCE,
    EVACUATIONS,
    INSTANCES,
    Instance,
    attempts_of,
)
from moorage_reconciler.model.on_host import consumers_on, own_providers
from moorage_reconciler.model.table import Changes
from moorage_reconciler.model.wishes import MoveWish

_SOON_SECONDS, _LATER_SECONDS = 1.0, 15.0
_NOT_SHARED = Verdict(
    "blocked", "no other host shares the storage that its disk is on", "bring its host back"
)
_UNPROVED = Verdict(
    "blocked",
    "its host has not said which storage it shares",
    "that takes [migration] in its agent.toml, before it fails",
)
_STUCK_MOVE = Verdict(
    "blocked",
    "it is in the middle of a move, which has to end first",
    "bring this host back; retiring it ends the move too, but gives up its disks",
)
_OLD_PROOF = Verdict(
    "blocked",
    "the proof that the host is off is from a backup, or long before the reconciler started",
    "prove it again with --apply",
)


def guests_on(fleet: FleetView, host: Host) -> set[str]:
    """By the books. One that has left it for good is not among them."""
    guests = set()
    for uuid_, claim in consumers_on(fleet, own_providers(fleet, host)).items():
        if claim.type not in (MIGRATION, HELD_ROOM):
            guests.add(uuid_)
        holders = fleet.find(ATTEMPTS_BY_CLAIM, uuid_)
        guests |= {each.instance for each in holders if each.owns_claim and each.host == host.id}
    return guests


class Evacuator:
    def __init__(
        self, tracker: Tracker, scheduler: Scheduler, config: Callable[[], EvacuationConfig]
    ) -> None:
        self.results = {"moved": 0, "failed": 0}
        self._tracker, self._scheduler, self._config = tracker, scheduler, config
        self._ledger = tracker.ledger
        self._open = set(self._ledger.fleet.keys_with(EVACUATIONS, "open"))
        self._wanted = asyncio.Event()
        self._ledger.watch(self._note)

    async def work(self) -> None:
        """For as long as a proof holds, since room may come free or a move may end."""
        while True:
            self._wanted.clear()
            is_unfinished = await self.restart_due()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SOON_SECONDS if is_unfinished else _LATER_SECONDS):
                    await self._wanted.wait()

    async def restart_due(self) -> bool:
        """Returns whether another look is due soon."""
        is_unfinished = False
        for host in self._ledger.fleet.find(FENCED_HOSTS, "fenced"):
            writes = []
            for each in await self._ledger.run(self.plan(host)):
                is_unfinished |= each.fate in ("restartable", "waiting")
                if each.fate == "restartable" or each.guest in self._open:
                    writes.append(self._ledger.write(functools.partial(self._act, host.id, each)))
            for outcome in await asyncio.gather(*writes, return_exceptions=True):
                if isinstance(outcome, BaseException) and not isinstance(outcome, Conflict):
                    raise outcome
        return is_unfinished

    def plan(self, host: Host) -> Steps[list[EvacueeView]]:
        """Those that are to run get room first, and among them the largest."""
        fleet, seen = self._ledger.fleet, self._tracker.reports.of(host.id)
        booked = guests_on(fleet, host)
        ids = booked.union(host.fenced.guests if host.fenced else ())
        unbooked = (id for id in seen.domains if not fleet.find(ATTEMPTS_BY_INSTANCE, id))
        ids.update(id for id in unbooked if not fleet.get(INSTANCES, id))
        views, due = [], []
        for id in sorted(ids):
            yield
            if instance := fleet.get(INSTANCES, id):
                view = self._as_it_stands(instance, host)
                views += [view] if view else []
                due += [] if view else [instance]
            elif id in seen.domains or id in booked:
                name = seen.domains[id].name if id in seen.domains else id
                why, remedy = NOT_OURS.why, NOT_OURS.remedy
                views.append(EvacueeView(id, name, "blocked", why=why, remedy=remedy))
        due.sort(key=lambda each: (not steps.should_run(each), -each.size.ram_mb))
        views += (yield from self._place(due, host)) if due else ()
        return sorted(views, key=lambda each: (each.name, each.guest))

    def _as_it_stands(self, instance: Instance, host: Host) -> EvacueeView | None:
        """None if it is time to find it a host."""
        fleet, now = self._ledger.fleet, self._ledger.clock()
        evidence, evacuation = self._tracker.evidence(fleet, instance.id), instance.evacuation
        ours = host.fenced and instance.outcome and instance.outcome.id == host.fenced.id
        outcome = instance.outcome if ours else None

        def view(fate: Fate, why: str | None, to: str | None = None) -> EvacueeView:
            there, runs = evidence.host(to), steps.should_run(instance) if to else None
            name = there.name if there else None
            return EvacueeView(instance.id, instance.name, fate, name, runs, why)

        if evacuation and evacuation.to:
            why = steps.why_it_waits(evacuation, attempts_of(fleet, instance.id), evidence, now)
            is_leaving = evacuation.host == host.id or not evacuation.is_taking_over
            return view("restarting" if is_leaving else "waiting", why, evacuation.to)
        trip = instance.wish.trip if isinstance(instance.wish, MoveWish) else None
        is_concerned = host.id in (instance.host, trip and trip.to)
        if is_concerned and host.fenced and not evidence.has_proof(host):
            return _view(instance, _OLD_PROOF)
        if trip and host.id in (instance.host, trip.to):
            can_end = trip.shared and not (trip.may_autostart_there and host.id == trip.to)
            can_end |= bool(host.fenced) and host.id != trip.to and trip.to not in evidence.listing
            return view("waiting", _STUCK_MOVE.why) if can_end else _view(instance, _STUCK_MOVE)
        if instance.host != host.id and not evacuation:
            if outcome and outcome.warning:
                return view("failed", f"{outcome.warning} ({outcome.detail})", instance.host)
            return view("moved", None, instance.host)
        if instance.host != host.id:
            return view("waiting", "it is being evacuated from another host")
        if instance.deleting:
            return view("skipped", "it is being deleted, and goes once its host is back or retired")
        if instance.status == "BUILD":
            return view("skipped", "it is being built, and its launch deals with the loss")
        if outcome and outcome.error and not evacuation:
            return replace(view("failed", outcome.detail or outcome.error), remedy="ask again")
        if evidence.awaits_lists(now) and instance.launcher == "moorage":
            return view("waiting", "the reconciler has just started, and waits for the other hosts")
        verdict = Rescue(instance, evidence, now).obstacle
        return _view(instance, verdict) if verdict else None

    def _place(self, due: list[Instance], host: Host) -> Steps[list[EvacueeView]]:
        hosts = yield from self._scheduler.hosts_best_first()
        hosts = [each for each in hosts if each.id != host.id and share_storage(host, each)]
        if not hosts:
            is_known = host.tree.migration and host.tree.migration.storage
            return [_view(each, _NOT_SHARED if is_known else _UNPROVED) for each in due]
        trial = Draft(self._ledger.fleet.snapshot(), self._ledger.clock())
        fencing = host.fenced or Fencing(new_uuid(), trial.now, "a preview")
        views, sent = [], Counter[str]()
        for instance in (trial.get(INSTANCES, each.id) for each in due):
            if instance is None or not _is_due(instance, host):
                continue
            if self._tracker.config().strategy == "spread":
                hosts.sort(key=lambda each: sent[each.id])
            failed = instance.evacuation.failures if instance.evacuation else ()
            rescue = self._rescue(instance, trial)
            verdict = yield from rescue.best((e for e in hosts if e.id not in failed), cold=True)
            if verdict.to:
                sent[verdict.to.id] += 1
                try:
                    trial.attempt(functools.partial(self._book, instance, fencing, verdict))
                except Conflict as refusal:
                    verdict = Verdict("blocked", str(refusal))
            views.append(_view(instance, verdict))
        return views

    def _act(self, host_id: str, planned: EvacueeView, draft: Draft) -> None:
        """Whatever has changed since the plan, it is judged again."""
        instance, host = draft.get(INSTANCES, planned.guest), draft.get(HOSTS, host_id)
        if not (instance and host and host.fenced and _is_due(instance, host)):
            return
        evidence = self._tracker.evidence(draft, instance.id)
        if planned.fate == "blocked" and (tried := instance.evacuation):
            actions = steps.give_up(instance, tried, steps.NOT_RESTARTED, "", draft.now)
            apply(draft, actions, evidence)
        elif planned.fate == "restartable" and evidence.is_off(host.id, draft.now):
            to = draft.find_one(HOSTS_BY_NAME, planned.to or "") or host
            verdict = self._rescue(instance, draft).to(to)
            if verdict.to and share_storage(host, to):
                self._book(instance, host.fenced, verdict, draft)
                if instance.id not in host.fenced.guests:
                    fencing = replace(host.fenced, guests=(*host.fenced.guests, instance.id))
                    draft.put(HOSTS, replace(host, fenced=fencing))

    def _book(self, instance: Instance, fencing: Fencing, verdict: Verdict, draft: Draft) -> None:
        assert instance.host and verdict.to and verdict.assignment
        evacuation = instance.evacuation or GuestEvacuation(
            fencing.id, draft.now, instance.host, fencing.who, steps.should_run(instance)
        )
        evidence = self._tracker.evidence(draft, instance.id)
        actions = steps.depart(
            instance,
            replace(evacuation, attempt=new_uuid()),
            verdict.to,
            verdict.assignment,
            parse_duration(self._config().lock_wait),
            attempts_of(draft, instance.id),
            evidence,
            draft.now,
        )
        apply(draft, actions, evidence)

    def _rescue(self, instance: Instance, draft: Draft) -> Rescue:
        return Rescue(instance, self._tracker.evidence(draft, instance.id), draft.now)

    def _note(self, changes: Changes, _roots: Collection[str]) -> None:
        for id, instance in changes.get(INSTANCES, {}).items():
            if instance and instance.evacuation:
                self._open.add(id)
                if not instance.evacuation.to:
                    self._wanted.set()
            elif id in self._open:
                self._open.remove(id)
                has_moved = instance and instance.outcome and not instance.outcome.error
                self.results["moved" if has_moved else "failed"] += 1
        if any(each and each.fenced for each in changes.get(HOSTS, {}).values()):
            self._wanted.set()


def _is_due(instance: Instance, host: Host) -> bool:
    is_booked = instance.evacuation and instance.evacuation.to
    is_moving = isinstance(instance.wish, MoveWish) and instance.wish.trip
    return instance.host == host.id and not (is_booked or is_moving or instance.deleting)


def _view(instance: Instance, verdict: Verdict) -> EvacueeView:
    view = EvacueeView(instance.id, instance.name, "blocked")
    if verdict.to:
        runs = steps.should_run(instance)
        return replace(view, fate="restartable", to=verdict.to.name, runs=runs)
    return replace(view, why=verdict.why, remedy=verdict.remedy or None)
