"""Starting queued moves in their turn, within the caps for each host and for the fleet."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Collection

from moorage_reconciler.instances.apply import apply
from moorage_reconciler.instances.lifecycle import move
from moorage_reconciler.instances.moves.request import check
from moorage_reconciler.instances.moves.verdict import Prospect, Verdict
from moorage_reconciler.instances.scheduler import Scheduler
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.ledger.metrics import Metric
from moorage_reconciler.model.errors import Conflict
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import INSTANCES, MOVES, Instance, attempts_of
from moorage_reconciler.model.table import Changes
from moorage_reconciler.model.wishes import HandMoveWish, MoveWish, Trip

_RETRY_SECONDS = 1.0
_NO_HOST = "no other host can take it"


class Mover:
    def __init__(self, tracker: Tracker, scheduler: Scheduler) -> None:
        self._results = {"moved": 0, "failed": 0, "cancelled": 0}
        self._downtime_seconds = 0.0
        self._tracker, self._scheduler, self._ledger = tracker, scheduler, tracker.ledger
        instances = self._ledger.fleet.records(INSTANCES)
        self._open = {id for id in tracker.waiting() if _is_moving(instances[id])}
        self._held_back: dict[str, tuple[str, ...]] = {}
        """For a move that only busy hosts can take, those that were busy then."""
        self._wanted = asyncio.Event()
        self._ledger.watch(self._note)

    async def work(self) -> None:
        while True:
            self._wanted.clear()
            await self.start_due()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if self._open else None):
                    await self._wanted.wait()

    async def start_due(self) -> None:
        fleet = self._ledger.fleet
        waiting = (each for each in fleet.find(MOVES, "queued") if not each.evacuation)
        queued = [(each.wish.asked_at, each.id) for each in waiting if each.wish]
        for _, id in sorted(queued):
            if len(fleet.keys_with(MOVES, "active")) >= self._tracker.config().moves.fleet:
                return
            if chosen := await self._ledger.run(self._choose(id)):
                await self._start(id, *chosen)

    async def metrics(self) -> list[Metric]:
        fleet = self._ledger.fleet
        queued, begun, active = (
            len(fleet.keys_with(MOVES, e)) for e in ("queued", "begun", "active")
        )
        stages = {"queued": queued, "active": active, "ending": begun - active}
        return [
            Metric("open_moves", "Moves that have not ended.", stages, "stage"),
            Metric("moves", "Moves that have ended.", self._results, "result", "counter"),
            Metric("move_downtime_seconds", "Downtime.", self._downtime_seconds, kind="counter"),
        ]

    def best_host(
        self, prospect: Prospect, *, cold: bool = False, but: Collection[str] = ()
    ) -> Steps[Verdict]:
        """The scheduler's choice."""
        hosts = yield from self._scheduler.hosts_best_first()
        return (yield from prospect.best((e for e in hosts if e.id not in but), cold=cold))

    def _choose(self, id: str) -> Steps[tuple[MoveWish, Verdict] | None]:
        """Outside any write, since it may have to ask every host. None means not yet."""
        yield
        fleet = self._ledger.fleet
        instance = fleet.get(INSTANCES, id)
        if instance is None or not isinstance(wish := instance.wish, MoveWish) or wish.trip:
            return None
        busy = self._busy_hosts(fleet)
        if wish.host in busy or wish.to in busy or self._held_back.get(id) == busy:
            return None
        prospect = self._prospect(fleet, instance, wish)
        if prospect.is_early:
            return None
        if wish.to:
            host = fleet.get(HOSTS, wish.to)
            return wish, prospect.to(host) if host else Verdict("blocked", "that host was retired")
        verdict = yield from self.best_host(prospect, cold=wish.cold, but=wish.failures)
        if verdict.to is None or verdict.to.id not in busy:
            return wish, verdict
        other = yield from self.best_host(prospect, cold=wish.cold, but={*busy, *wish.failures})
        if other.way == verdict.way:
            return wish, other
        self._held_back[id] = busy
        return None

    async def _start(self, id: str, wish: MoveWish, verdict: Verdict) -> None:
        try:
            await self._ledger.write(functools.partial(self._book, id, wish, verdict))
        except Conflict as refusal:
            await self._ledger.write(functools.partial(self._refuse, id, wish, str(refusal)))

    def _book(self, id: str, wish: MoveWish, chosen: Verdict, draft: Draft) -> None:
        instance = draft.get(INSTANCES, id)
        if instance is None or instance.wish != wish or instance.evacuation:
            return
        prospect = self._prospect(draft, instance, wish)
        check(prospect, chosen, wish.cold)
        host = draft.get(HOSTS, chosen.to.id) if chosen.to else None
        verdict = prospect.to(host) if host else None
        if not (host and verdict and verdict.assignment and verdict.way == chosen.way):
            return  # Another write has come between, so it is judged again.
        live = verdict.way == "live" and not wish.cold
        trip = Trip(
            new_uuid(),
            host.id,
            draft.now,
            live,
            verdict.shared,
            prospect.is_running,
            adopted=prospect.is_adopted,
        )
        evidence, attempts = self._tracker.evidence(draft, id), attempts_of(draft, id)
        actions = move.depart(instance, wish, trip, verdict.assignment, attempts, evidence)
        apply(draft, actions, evidence)

    def _refuse(self, id: str, wish: MoveWish, why: str, draft: Draft) -> None:
        if (
            (instance := draft.get(INSTANCES, id))
            and instance.wish == wish
            and not instance.evacuation
        ):
            detail = "; then ".join([*(f"it {each}" for each in wish.failures.values()), why])
            actions = move.give_up(instance, wish, _NO_HOST, detail, draft.now)
            apply(draft, actions, self._tracker.evidence(draft, id))
            self._tracker.advance(id, draft)  # A resize gives back its share of the quota.

    def _prospect(self, fleet: FleetView, instance: Instance, wish: MoveWish) -> Prospect:
        evidence = self._tracker.evidence(fleet, instance.id)
        return Prospect(
            instance, evidence, self._ledger.clock(), copy=wish.copy, flavor=wish.flavor
        )

    def _busy_hosts(self, fleet: FleetView) -> tuple[str, ...]:
        wishes = (each.wish for each in fleet.find(MOVES, "active"))
        moves = Counter(
            host
            for wish in wishes
            if isinstance(wish, MoveWish) and wish.trip
            for host in (wish.host, wish.trip.to)
        )
        most = self._tracker.config().moves.per_host
        return tuple(sorted(host for host, count in moves.items() if count >= most))

    def _note(self, changes: Changes, _roots: Collection[str]) -> None:
        for id, instance in changes.get(INSTANCES, {}).items():
            if instance and _is_moving(instance):
                self._open.add(id)
                self._wanted.set()
            elif id in self._open:
                self._open.remove(id)
                self._held_back.pop(id, None)
                self._count(instance)

    def _count(self, instance: Instance | None) -> None:
        outcome = instance.outcome if instance else None
        if outcome is None or outcome.error:
            is_cancelled = outcome is None or outcome.error == move.CANCELLED
            self._results["cancelled" if is_cancelled else "failed"] += 1
        else:
            self._results["moved"] += 1
            self._downtime_seconds += (outcome.downtime_ms or 0) / 1000


def _is_moving(instance: Instance) -> bool:
    return isinstance(instance.wish, MoveWish | HandMoveWish)
