"""Running `reconcile` for each instance that a write, a report or the time may have affected."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator

import structlog
from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.wire.builds import Progress
from moorage_reconciler.instances.apply import apply
from moorage_reconciler.instances.config import LaunchConfig
from moorage_reconciler.instances.lifecycle.actions import Actions, AvoidHost
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence, Restart
from moorage_reconciler.instances.lifecycle.reconcile import reconcile
from moorage_reconciler.ledger.bulk import slices
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.held_room import collect_room
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import CONSUMERS, Consumer
from moorage_reconciler.model.errors import Conflict, Invalid
from moorage_reconciler.model.evidence import Evidence, HostEvidence
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.healing import DOUBTS
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.instance import (
    IN_SERVICE,
    INSTANCES,
    INSTANCES_BY_STATUS,
    ORDERS_BY_HOST,
    InService,
    Instance,
    attempts_of,
)
from moorage_reconciler.model.steps import those_of
from moorage_reconciler.model.table import Changes, Index

_TICK_SECONDS = 1.0
_HOST_CHECK_SECONDS = 30.0
_HOSTS_IN_A_TICK = 2000
_HOSTS_A_SECOND = 500
"""With open orders. If there are more, they are looked at less often than at each tick."""
_MOST_STEPS = 20
_UNSEEN_IN_A_TURN = 100
_MOST_PASSED_OVER = 2000
_REST_SECONDS = 0.02
_HOSTS_BETWEEN_PAUSES = 100


def _is_willing(host: Host) -> bool:
    return host.tree.launches and not host.disabled


def _waits(instance: Instance) -> bool:
    is_busy = instance.deleting or instance.wish or instance.evacuation
    return bool(is_busy) or instance.status == "RESERVED"


_WAITING_BY_HOST = Index(INSTANCES, lambda each: (each.host or "",) if _waits(each) else ())
_WILLING_HOSTS = Index(HOSTS, lambda host: ("all",) if _is_willing(host) else ())

log = structlog.get_logger()


class Tracker:
    def __init__(
        self, ledger: Ledger, reports: Evidence, config: Callable[[], LaunchConfig]
    ) -> None:
        self.ledger, self.reports, self.config = ledger, reports, config
        self.failures: list[tuple[str, float]] = []
        """The hosts that failed a build, and when, until the scheduler takes note."""
        self._fleet = fleet = ledger.fleet
        building = fleet.find(INSTANCES_BY_STATUS, "BUILD")
        launches = {each.id for each in building if each.launcher == "moorage"}
        hosts = {*fleet.records(IN_SERVICE), *(each.host for each in building if each.host)}
        known = set(fleet.records(HOSTS))
        self._restart = Restart(ledger.clock(), launches, hosts & known, known)
        self._due = dict.fromkeys([*self._unsettled(), *self.waiting()])
        self._unseen: list[str] | None = None
        """The instances that this term has yet to look at, in case the last left work undone."""
        self._due_hosts = fleet.records(IN_SERVICE).keys() ^ fleet.keys_with(_WILLING_HOSTS, "all")
        self._unchecked_hosts: list[str] = []
        self._gone_hosts: set[str] = set()
        reports.expect(fleet.records(HOSTS))
        self._hosts_checked_at = self._orders_checked_at = self._restart.at
        self._wanted = asyncio.Event()
        self._wanted.set()
        self._turn = asyncio.Lock()
        ledger.watch(self._note_write)
        reports.watchers.append(self._note_report)

    def evidence(self, fleet: FleetView, id: str) -> GuestEvidence:
        return GuestEvidence(id, fleet, self.reports, self.config(), self._restart)

    def advance(
        self, id: str, draft: Draft, sender: str = "", progress: Progress | None = None
    ) -> None:
        evidence = self.evidence(draft, id)
        evidence.sender, evidence.progress = sender, progress
        for _ in range(_MOST_STEPS):
            if not (actions := _next_step(evidence, draft.now)):
                return collect_room(draft)
            apply(draft, actions, evidence)
            self.failures += [(a.host, draft.now) for a in actions if isinstance(a, AvoidHost)]
        raise Conflict(f"the rules for instance {id} go round in a circle")

    async def work(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REST_SECONDS if self._unseen else None):
                    await self._wanted.wait()
            await self.catch_up()

    async def keep_time(self) -> None:
        while True:
            self.tick()
            await asyncio.sleep(_TICK_SECONDS)

    def tick(self) -> None:
        """Look at all that time alone can change."""
        fleet, now = self.ledger.fleet, self.ledger.clock()
        evidence = self.evidence(fleet, "")
        overdue = now - parse_duration(evidence.config.build_timeout)
        ordered = fleet.postings(ORDERS_BY_HOST)
        if now - self._orders_checked_at >= min(
            len(ordered) // _HOSTS_A_SECOND, _HOST_CHECK_SECONDS
        ):
            self._orders_checked_at = now
            for host in ordered:
                orders, is_lost = fleet.find(ORDERS_BY_HOST, host), evidence.is_lost(host, now)
                self._look_at(e.instance for e in orders if is_lost or e.ordered_at < overdue)
        if not self._unchecked_hosts and now - self._hosts_checked_at > _HOST_CHECK_SECONDS:
            self._hosts_checked_at, self._unchecked_hosts = now, list(fleet.records(IN_SERVICE))
        self._due_hosts.update(
            each
            for each in self._unchecked_hosts[-_HOSTS_IN_A_TICK:]
            if (seen := self.reports.get(each)) is None or seen.is_silent(now)
        )
        del self._unchecked_hosts[-_HOSTS_IN_A_TICK:]
        self._look_at_those_waiting()

    async def catch_up(self) -> None:
        async with self._turn:
            while self._gone_hosts:
                await self.ledger.run(self._look_at_guests_of(set(self._gone_hosts)))
            self._wanted.clear()
            ids, self._due = list(self._due | dict.fromkeys(self._some_unseen())), {}
            try:
                await self.update_hosts()
                for some in slices(ids):
                    await self._advance_all(some)
                    await asyncio.sleep(0)
            except BaseException:
                self._look_at(ids)
                raise

    async def caught_up(self, id: str | None = None) -> None:
        """Let a reader wait for what earlier writes and reports have set off. It starts nothing."""
        if id is None or self._is_due(id):
            if id is not None and self._unseen:
                self._look_at([id])
            for _ in range(2):  # The turn that is under way, and one for what came meanwhile.
                await asyncio.sleep(0)
                async with self._turn:
                    pass

    async def update_hosts(self) -> None:
        """Record which hosts are in service. A new launch can then use all that are."""
        if not self._due_hosts:
            return
        await self.ledger.run(self._sift_hosts())
        for some in slices(sorted(self._due_hosts)):
            await self.ledger.write(functools.partial(self._record_hosts, some))
        await self.ledger.run(self._sift_hosts())

    def waiting(self) -> list[str]:
        """The instances that have a wish, are being deleted or evacuated, or are reserved."""
        return [id for ids in self._fleet.postings(_WAITING_BY_HOST).values() for id in ids]

    def _unsettled(self) -> Iterator[str]:
        for status, ids in self._fleet.postings(INSTANCES_BY_STATUS).items():
            yield from ids if status != "ACTIVE" else ()
        for host in self._fleet.postings(ORDERS_BY_HOST):
            yield from (each.instance for each in self._fleet.find(ORDERS_BY_HOST, host))

    def _some_unseen(self) -> list[str]:
        """A few, so that nothing waits for the whole fleet. A report has seen to those it lists."""
        if self._unseen is None:
            self._unseen = list(self._fleet.records(INSTANCES))
        some: list[str] = []
        for _ in range(min(len(self._unseen), _MOST_PASSED_OVER)):
            if not self.reports.hosts_listing(id := self._unseen.pop()):
                some.append(id)
                if len(some) == _UNSEEN_IN_A_TURN:
                    break
        return some

    def _look_at_guests_of(self, gone: set[str]) -> Steps[None]:
        """A host that was replaced lives on under another ID, with the same claims."""
        theirs = yield from those_of(list(self._fleet.all(INSTANCES)), lambda e: e.host in gone)
        self._look_at(each.id for each in theirs)
        self._gone_hosts -= gone

    def _sift_hosts(self) -> Steps[None]:
        for count, id in enumerate(list(self._due_hosts), 1):
            if not self._is_misrecorded(id):
                self._due_hosts.discard(id)
            if count % _HOSTS_BETWEEN_PAUSES == 0:
                yield

    def _is_misrecorded(self, id: str, draft: Draft | None = None) -> bool:
        evidence = self.evidence(draft or self._fleet, "")
        serves = _serves(id, evidence, self.ledger.clock())
        if evidence.fleet.get(IN_SERVICE, id):
            return not (serves or self._restart.launches)  # They may depend on it.
        return serves

    def _record_hosts(self, hosts: Iterable[str], draft: Draft) -> None:
        joined = []
        for host in [each for each in hosts if self._is_misrecorded(each, draft)]:
            if draft.get(IN_SERVICE, host):
                draft.delete(IN_SERVICE, host)
            else:
                draft.put(IN_SERVICE, InService(host))
                joined.append(host)
        for each in draft.find(INSTANCES_BY_STATUS, "BUILD") if joined else ():
            if each.launcher == "moorage":
                draft.put(INSTANCES, replace(each, late_hosts=(*each.late_hosts, *joined)))

    def _is_due(self, id: str) -> bool:
        return bool(_next_step(self.evidence(self.ledger.fleet, id), self.ledger.clock()))

    async def _advance_all(self, ids: Iterable[str]) -> None:
        due = list(filter(self._is_due, ids))
        writes = [self.ledger.write(functools.partial(self.advance, id)) for id in due]
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        for id, outcome in zip(due, outcomes, strict=True):
            if isinstance(outcome, Invalid | Conflict):  # One guest must not hold up the others.
                log.warning("cannot update an instance", instance=id, cause=str(outcome))
            elif isinstance(outcome, BaseException):
                raise outcome

    def _look_at(self, ids: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(ids))
        if self._due or self._due_hosts:
            self._wanted.set()

    def _look_at_those_waiting(self) -> None:
        self._look_at([*self._restart.launches, *self.waiting()])

    def _note_report(self, host: str, old: HostEvidence, new: HostEvidence) -> None:
        restart = self._restart
        # Without libvirt it can have been given no guest, unless the books have it in service.
        if host in restart.unlisted and (
            new.complete_scans or not (new.has_libvirt or host in restart.unheard)
        ):
            restart.unlisted.remove(host)
            restart.unheard.discard(host)
            self._look_at(restart.launches)
        if self._is_misrecorded(host):
            self._due_hosts.add(host)
        if old.domains is not new.domains:
            self._look_at((*old.domains, *old.unreadable, *new.domains, *new.unreadable))
        self._look_at(self._fleet.keys_with(_WAITING_BY_HOST, host))

    def _note_write(self, changes: Changes, _roots: Collection[str]) -> None:
        for id, instance in changes.get(INSTANCES, {}).items():
            if instance is None or instance.status != "BUILD":
                self._restart.launches.discard(id)
            if instance and instance.has_links:
                self._look_at([id])
        for id, host in changes.get(HOSTS, {}).items():
            self._due_hosts.add(id)
            self._look_at(each.instance for each in self._fleet.find(ORDERS_BY_HOST, id))
            if host is None:
                self._wait_for_successor(id, changes[HOSTS].values())
                self._gone_hosts.add(id)
            else:
                self.reports.expect([id])
        # A claim with neither an instance nor a domain calls for nothing.
        known, listed = self._fleet.records(INSTANCES), self.reports.hosts_listing
        self._look_at(
            id
            for id, claim in changes.get(CONSUMERS, {}).items()
            if listed(id) or (id in known and not _came_with(known[id], claim))
        )
        if doubts := changes.get(DOUBTS):
            self._look_at(key.partition("/")[0] for key in doubts)
            self._look_at_those_waiting()

    def _wait_for_successor(self, gone: str, written: Iterable[Host | None]) -> None:
        """One that replaces it may be the same machine, and has yet to send its first tree."""
        successors = [each.id for each in written if each and each.tree_digest is None]
        for awaited in (self._restart.unheard, self._restart.unlisted):
            if gone in awaited:
                awaited.remove(gone)
                awaited.update(successors)


def _came_with(instance: Instance, claim: Consumer | None) -> bool:
    """Placed in the write that recorded it, a launch has nothing to do until its host speaks."""
    if claim is None or instance.status != "BUILD" or instance.host is None:
        return False
    return claim.generation == 1 and claim.changed_at == instance.created_at


def _next_step(evidence: GuestEvidence, now: float) -> Actions:
    fleet, id = evidence.fleet, evidence.id
    return reconcile(fleet.get(INSTANCES, id), attempts_of(fleet, id), evidence, now)


def _serves(id: str, evidence: GuestEvidence, now: float) -> bool:
    host = evidence.host(id)
    return bool(host and _is_willing(host) and not evidence.is_lost(id, now))
