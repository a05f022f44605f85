"""Making the steps that are stored on links, and storing what came of each."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Mapping

import structlog

from moorage_reconciler.instances.apply import apply
from moorage_reconciler.instances.lifecycle import links
from moorage_reconciler.instances.lifecycle.actions import Actions, owner_of
from moorage_reconciler.instances.sources import LinkService, StepFailed
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.metrics import Metric
from moorage_reconciler.model.errors import Refused
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import INSTANCES, INSTANCES_BY_STATUS, Instance, attempts_of
from moorage_reconciler.model.link import (
    LINKS,
    LINKS_BY_INSTANCE,
    LINKS_BY_STAGE,
    LinkKind,
    OutsideLink,
    StepFailure,
)
from moorage_reconciler.model.table import Changes

FIRST_RETRY_SECONDS = 1.0
PLUG_CHECK_SECONDS = 5.0

_LONGEST_RETRY_SECONDS = 30.0
_MOST_AT_ONCE = 16

_Outcome = Callable[[OutsideLink, Instance], Actions]

log = structlog.get_logger()


class Linker:
    def __init__(self, tracker: Tracker, services: Mapping[LinkKind, LinkService]) -> None:
        self._tracker, self._ledger, self._services = tracker, tracker.ledger, services
        self._news: dict[str, asyncio.Event] = {}
        """For each link that is being followed."""
        self._due: set[str] = set()
        self._wanted = asyncio.Event()
        # A service that hangs must not hold up the other.
        self._turns = {kind: asyncio.Semaphore(_MOST_AT_ONCE) for kind in ("network", "volume")}
        self._seen_plugged: set[tuple[str, str]] = set()
        self._ledger.watch(self._note)

    async def work(self) -> None:
        self._due = set(self._ledger.fleet.keys_with(LINKS_BY_STAGE, "due"))
        self._news.clear()
        async with asyncio.TaskGroup() as tasks:
            while True:
                for key in self._due - self._news.keys():
                    self._news[key] = asyncio.Event()
                    tasks.create_task(self._follow(key))
                self._due.clear()
                self._wanted.clear()
                await self._wanted.wait()

    async def metrics(self) -> list[Metric]:
        fleet = self._ledger.fleet
        counts = {e: len(fleet.keys_with(LINKS_BY_STAGE, f"failing {e}")) for e in self._turns}
        about = "Ports and volumes whose last step in another service failed."
        return [Metric("failing_outside_steps", about, counts, "kind")]

    async def step(self, key: str) -> bool:
        """Try the link's step once. Whether that is no longer the one to make."""
        await self._tracker.caught_up(key.partition("/")[0])
        await self._ledger.fresh()  # Another reconciler may have taken over, and changed the link.
        fleet = self._ledger.fleet
        if (link := fleet.get(LINKS, key)) is None or link.step is None:
            return True
        evidence, now = self._tracker.evidence(fleet, link.instance), self._ledger.clock()
        if links.must_wait(link, fleet.get(INSTANCES, link.instance), evidence, now):
            return False
        try:
            outcome = await self._make(link)
        except StepFailed as error:
            outcome = _failure(link, error.failure)
        except Exception as error:  # Even a bug must leave the other links going.
            log.exception("internal error in an outside step", instance=link.instance)
            outcome = _failure(link, StepFailure("internal error", repr(error)))
        return await self._ledger.write(functools.partial(self._store, link, outcome))

    async def hear(self, id: str, port: str, name: str, status: str) -> bool:
        """Take an event of Neutron's. Whether the instance has that port."""
        return await self._for_port(id, port, functools.partial(links.heard, name, status))

    async def _for_port(self, id: str, port: str, outcome: _Outcome) -> bool:
        def write(draft: Draft) -> bool:
            own = draft.find(LINKS_BY_INSTANCE, id)
            link = next((each for each in own if port and each.handle == port), None)
            if link and (instance := draft.get(INSTANCES, id)):
                apply(draft, outcome(link, instance), self._tracker.evidence(draft, id))
            return link is not None

        return await self._ledger.write(write)

    async def watch_plugs(self) -> None:
        while True:
            await asyncio.sleep(PLUG_CHECK_SECONDS)
            await self.look_for_lost_events()

    async def look_for_lost_events(self) -> None:
        """Without an event, a port has to be seen plugged twice: one may be on its way."""
        fleet, seen = self._ledger.fleet, set()
        for instance in fleet.find(INSTANCES_BY_STATUS, "BUILD"):
            attempt = owner_of(attempts_of(fleet, instance.id))
            if not (attempt and attempt.may_start):
                continue
            for link in fleet.find(LINKS_BY_INSTANCE, instance.id):
                with contextlib.suppress(StepFailed):
                    at = links.awaits_plug(link, instance)
                    if at and await self._service(link).is_plugged(link, at):
                        seen.add((link.key, at.host))
                        if link.announced or (link.key, at.host) in self._seen_plugged:
                            found = functools.partial(links.found_plugged, at.host)
                            await self._for_port(instance.id, link.handle, found)
        self._seen_plugged = seen

    async def _follow(self, key: str) -> None:
        """One call at a time for a link, so that no step can overtake the one that it undoes."""
        news, pause = self._news[key], FIRST_RETRY_SECONDS
        while True:
            news.clear()
            with contextlib.suppress(Refused):  # The ledger has said why.
                if (link := self._ledger.fleet.get(LINKS, key)) is None or link.step is None:
                    del self._news[key]
                    return
                async with self._turns[link.kind]:
                    if await self.step(key):
                        pause = FIRST_RETRY_SECONDS
                        continue
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _make(self, link: OutsideLink) -> _Outcome:
        assert link.step is not None
        service, at = self._service(link), link.on(link.step.host)
        if link.step.name == "reserve":
            answer = await service.reserve(link)
            return lambda link, instance: links.reserved(link, answer, instance)
        if at is None:
            await service.release(link)
        elif link.step.name == "connect":
            if (host := self._ledger.fleet.get(HOSTS, at.host)) is None:
                raise StepFailed("its host was retired")
            connection = await service.connect(link, at, host)
            return lambda link, _: links.connected(link, connection, host)
        elif link.step.name == "activate":
            await service.activate(link, at)
        else:
            await service.disconnect(link, at)
        return lambda link, _: links.made(link)

    def _service(self, link: OutsideLink) -> LinkService:
        if link.kind not in self._services:
            detail = f"[sources] no longer names the service that has this {link.kind}"
            raise StepFailed("its service is not configured", detail)
        return self._services[link.kind]

    def _store(self, asked: OutsideLink, outcome: _Outcome, draft: Draft) -> bool:
        """An answer counts only if the question stands. Otherwise the next step sees to it."""
        id = asked.instance
        link, instance = draft.get(LINKS, asked.key), draft.get(INSTANCES, id)
        if link is None or (link.step, link.connections) != (asked.step, asked.connections):
            return True
        assert instance is not None, "an instance outlasts its links"
        apply(draft, outcome(link, instance), self._tracker.evidence(draft, id))
        self._tracker.advance(id, draft)
        return (link := draft.get(LINKS, asked.key)) is None or link.step != asked.step

    def _note(self, changes: Changes, _roots: Collection[str]) -> None:
        for key, link in changes.get(LINKS, {}).items():
            if news := self._news.get(key):
                if not (link and link.failure):
                    news.set()
            elif link and link.step:
                self._due.add(key)
                self._wanted.set()


def _failure(link: OutsideLink, failure: StepFailure) -> _Outcome:
    if link.step and failure != link.failure:
        about = {"instance": link.instance, "link": link.label, "step": link.step.name}
        log.warning("an outside step failed", cause=failure.detail or failure.reason, **about)
    return lambda link, _: links.failed(link, failure)
