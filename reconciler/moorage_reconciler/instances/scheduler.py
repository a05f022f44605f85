"""Giving pending instances a host: the choice, the claim and the order are one write."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Hashable
from enum import Enum, auto
from itertools import islice
from operator import countOf

from moorage_common.durations import parse_duration
from moorage_reconciler.instances.apply import apply, place
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.instances.lifecycle.launch import may_be_placed, refuse
from moorage_reconciler.instances.spare_ranking import mark_changes
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.claims import release
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.held_room import claim_room, end_hold, holds_for
from moorage_reconciler.model.applied_plan import HOLDS_BY_STATE
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.instance import INSTANCES, INSTANCES_BY_STATUS, Instance
from moorage_reconciler.model.link import LINKS
from moorage_reconciler.model.table import Changes
from moorage_reconciler.scheduling.filters import UNHEARD
from moorage_reconciler.scheduling.prospects import TooManyHostsToAsk
from moorage_reconciler.scheduling.ranking import MOST_KINDS_KEPT, Ranking
from moorage_reconciler.scheduling.reasons import Refusal
from moorage_reconciler.scheduling.selection import Choice, Selection, no_valid_host
from moorage_reconciler.scheduling.shape import KnownShapes, Shape

_MOST_IN_A_ROUND = 256
_MOST_KINDS_UNASKED = MOST_KINDS_KEPT // 4
"""In one round. More would oust what the others have learned, and none would ever be decided."""
_RETRY_SECONDS = 1.0


class _Decision(Enum):
    PLACED = auto()
    REFUSED = auto()
    WITHDRAWN = auto()
    WAITING = auto()
    """For agents to report, or for the tracker to act on what they have."""
    HOSTS_UNASKED = auto()
    NO_HOST = auto()
    """Saying why takes a pass over the fleet, so that is made between two writes."""


class Scheduler:
    def __init__(self, tracker: Tracker, ranking: Ranking | None = None) -> None:
        self.decisions = Counter[str]()
        self._tracker = tracker
        self._ledger = ledger = tracker.ledger
        self._ranking = ranking or Ranking(ledger.fleet, tracker.config().signed_weights)
        self._shapes = KnownShapes()
        building = ledger.fleet.find(INSTANCES_BY_STATUS, "BUILD")
        oldest_first = sorted(building, key=lambda each: each.created_at)
        self._pending = dict.fromkeys(each.id for each in oldest_first if each.is_pending)
        self._waiting: dict[str, None] = {}
        self._refusals: dict[str, Counter[Refusal]] = {}
        """For those that the last round found no host for."""
        self._fleet = ledger.fleet
        self._placed_at_once: dict[str, str] = {}
        """The host of each, in the batch that has yet to be published."""
        self._is_behind = False
        """Whether that batch has a request that waits for a round."""
        self._wanted = asyncio.Event()
        ledger.watch(self._note)

    async def work(self) -> None:
        while True:
            self._wanted.clear()
            await self.schedule_pending()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS):
                    await self._wanted.wait()

    async def schedule_pending(self) -> None:
        self._pending, self._waiting = self._waiting | self._pending, {}
        while True:
            self._take_news()
            await self._ledger.run(self._ranking.refresh(self._ledger.fleet))
            if not self._pending:
                return
            await self._round(list(islice(self._pending, _MOST_IN_A_ROUND)))

    def place_at_once(self, draft: Draft, instance: Instance, shape: Shape) -> None:
        """In the write that records it, which saves a second. Anything harder is left to a round.

        It overtakes nobody, and is never refused here.
        """
        newest = next(reversed(self._pending), None)
        ahead = draft.get(INSTANCES, newest) if newest else None
        if self._is_behind or self._waiting or (ahead and ahead.is_pending):
            return
        if not self._placed_at_once:
            self._take_news()
        is_ranked = self._ranking.refresh_if_quick(self._fleet)
        if is_ranked and (host := self._try(draft, instance, shape)):
            self._placed_at_once[instance.id] = host
        else:
            self._is_behind = True

    def _try(self, draft: Draft, instance: Instance, shape: Shape) -> str | None:
        evidence = self._tracker.evidence(draft, instance.id)
        if draft.find(HOLDS_BY_STATE, "ready") or not may_be_placed(instance, evidence):
            return None
        selection = Selection(draft, evidence.reports, instance, draft.now, shape)
        try:
            return self._claim_best(draft, instance, selection, evidence)
        except TooManyHostsToAsk:
            return None

    def _take_news(self) -> None:
        config = self._tracker.config()
        if config.signed_weights != self._ranking.weights:
            self._ranking = Ranking(self._fleet, config.signed_weights)
        self._ranking.forgive(self._ledger.clock() - parse_duration(config.failure_memory))
        while self._tracker.failures:
            self._ranking.note_failure(*self._tracker.failures.pop(0))

    def hosts_best_first(self) -> Steps[list[Host]]:
        yield from self._ranking.refresh(self._ledger.fleet)
        return [each.host for each in self._ranking.best_first]

    async def _round(self, ids: list[str]) -> None:
        blocked: dict[Shape, _Decision] = {}
        writes = [self._ledger.write(functools.partial(self._decide, id, blocked)) for id in ids]
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        self._refusals, homeless = {}, []
        for id, outcome in zip(ids, outcomes, strict=True):
            if outcome is _Decision.NO_HOST:
                homeless.append(id)
            elif isinstance(outcome, _Decision) and outcome is not _Decision.HOSTS_UNASKED:
                self._conclude(id, outcome)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                # The ranking may count claims that were never made.
                self._ranking.mark([each.host.id for each in self._ranking.best_first])
                raise outcome
        for shape, outcome in blocked.items():
            if outcome is _Decision.HOSTS_UNASKED:
                await self._ledger.run(self._ranking.refresh(self._ledger.fleet))
                await self._ledger.run(self._ranking.ask_all(self._ledger.fleet, shape))
        if homeless:
            self._refusals = await self._ledger.run(self._count_refusals(homeless))

    def _count_refusals(self, ids: list[str]) -> Steps[dict[str, Counter[Refusal]]]:
        yield from self._ranking.refresh(self._fleet)
        counts: dict[Hashable, Counter[Refusal]] = {}
        found = {}
        for id in ids:
            if (instance := self._fleet.get(INSTANCES, id)) is None:
                continue
            shape, late = self._shape_of(instance), frozenset(instance.late_hosts)
            if (kind := (shape.key, instance.group, instance.tried, late)) not in counts:
                now, placer = self._ledger.clock(), self._ranking.prospects(shape).placer
                selection = Selection(self._fleet, self._tracker.reports, instance, now, shape)
                hosts = (e for e in list(self._ranking.best_first) if e.host.id not in late)
                counts[kind] = yield from selection.refusals(hosts, placer)
            found[id] = counts[kind]
        return found

    def _shape_of(self, instance: Instance) -> Shape:
        assert instance.request
        return self._shapes.of(instance.request, built=instance.launcher == "moorage")

    def _conclude(self, id: str, outcome: _Decision) -> None:
        instance = self._ledger.fleet.get(INSTANCES, id)
        if outcome is _Decision.WAITING:
            self._waiting[id] = self._pending.pop(id)
        elif instance is None or not instance.is_pending:
            del self._pending[id]
        if outcome in (_Decision.PLACED, _Decision.REFUSED):
            self.decisions[outcome.name.lower()] += 1

    def _decide(self, id: str, blocked: dict[Shape, _Decision], draft: Draft) -> _Decision:
        """`blocked` spares like requests the walk that has just led nowhere."""
        instance = draft.get(INSTANCES, id)
        if instance is None or instance.request is None or not instance.is_pending:
            return _Decision.WITHDRAWN
        evidence = self._tracker.evidence(draft, id)
        if not may_be_placed(instance, evidence):
            return _Decision.WAITING
        shape = self._shape_of(instance)
        if self._place_in_held_room(draft, instance, shape, evidence):
            return _Decision.PLACED
        ordinary = not (instance.group or instance.tried)
        if shape in blocked and (ordinary or blocked[shape] is _Decision.HOSTS_UNASKED):
            return blocked[shape]
        if countOf(blocked.values(), _Decision.HOSTS_UNASKED) >= _MOST_KINDS_UNASKED:
            return _Decision.HOSTS_UNASKED
        selection = Selection(draft, evidence.reports, instance, draft.now, shape)
        try:
            outcome = self._place(draft, instance, selection, evidence)
        except TooManyHostsToAsk:
            outcome = _Decision.HOSTS_UNASKED
        is_stuck = outcome in (_Decision.WAITING, _Decision.NO_HOST)
        if outcome is _Decision.HOSTS_UNASKED or (is_stuck and ordinary):
            blocked[shape] = outcome
        return outcome

    def _place_in_held_room(
        self, draft: Draft, instance: Instance, shape: Shape, evidence: GuestEvidence
    ) -> bool:
        assert instance.request
        for hold in holds_for(draft, shape.each, instance.request.flavor.name, instance.project):
            release(draft, hold.consumer)
            draft.count_unbooked()
            host = draft.get(HOSTS, hold.host)
            choice = host and Selection(draft, evidence.reports, instance, draft.now).judge(host)
            if isinstance(choice, Choice) and place(draft, instance, choice, (), evidence):
                end_hold(draft, hold)
                self._ranking.weigh_afresh(draft, hold.host)
                return True
            claim_room(draft, hold, hold.rows)
        return False

    def _place(
        self, draft: Draft, instance: Instance, selection: Selection, evidence: GuestEvidence
    ) -> _Decision:
        if self._claim_best(draft, instance, selection, evidence):
            return _Decision.PLACED
        if (refusals := self._refusals.get(instance.id)) is None:
            return _Decision.NO_HOST
        if UNHEARD in refusals and evidence.awaits_agents(draft.now):
            return _Decision.WAITING
        apply(draft, refuse(instance, no_valid_host(refusals, draft.now)), evidence)
        return _Decision.REFUSED

    def _claim_best(
        self, draft: Draft, instance: Instance, selection: Selection, evidence: GuestEvidence
    ) -> str | None:
        """The ID of its host."""
        if not evidence.reports:  # As just after a start. A walk would pass every host.
            return None
        excluded = set(instance.late_hosts)
        attempts = evidence.config.max_attempts - len(instance.tried)
        length = max(attempts, 1) if selection.shape.built else 1
        while choices := selection.shortlist(
            self._ranking.prospects(selection.shape), length, but=excluded
        ):
            best, *alternates = choices
            host, rest = draft.get(HOSTS, best.host.id), tuple([e.host.id for e in alternates])
            if host is best.host and place(draft, instance, best, rest, evidence):
                self._ranking.weigh(draft, best.host.id)
                return best.host.id
            # Another write got there first. Weighed afresh, the host may still be the best.
            self._ranking.weigh_afresh(draft, best.host.id)
            again = selection.judge(host) if host and host is best.host else None
            if isinstance(again, Choice) and again.offer == best.offer:
                excluded.add(best.host.id)
        return None

    def _note(self, changes: Changes, roots: Collection[str]) -> None:
        mark_changes(self._ranking, changes, roots)
        if LINKS in changes and (self._waiting or self._pending):
            self._wanted.set()
        instances = changes.get(INSTANCES, {})
        # The ranking counts them even if their writes were undone.
        self._ranking.mark(self._placed_at_once.values())
        self.decisions["placed"] += len(self._placed_at_once.keys() & instances.keys())
        self._placed_at_once, self._is_behind = {}, False
        for id, instance in instances.items():
            if instance is not None and instance.is_pending:
                self._pending[id] = None
                self._wanted.set()
