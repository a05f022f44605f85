"""The build exchange: taking a host's progress, and answering with its open orders."""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from moorage_common.wire.builds import BuildsRequest, BuildsResponse, Progress
from moorage_reconciler.instances.consoles import ConsoleService
from moorage_reconciler.instances.orders import may_restart, open_orders
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.bulk import slices
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.fencing import note_heard
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import ATTEMPTS, INSTANCES
from moorage_reconciler.model.link import LINKS
from moorage_reconciler.model.table import Changes


class BuildService:
    def __init__(self, tracker: Tracker, stopping: asyncio.Event) -> None:
        self._tracker = tracker
        self._ledger = tracker.ledger
        self._stopping = stopping
        self.consoles = ConsoleService(tracker, stopping, self._tell)
        self._news: dict[str, asyncio.Event] = {}
        self._ledger.watch(self._note)

    async def exchange(self, request: BuildsRequest) -> BuildsResponse:
        host = request.host_id
        if known := self._ledger.fleet.get(HOSTS, host):
            if known.fenced:
                await self._ledger.write(functools.partial(note_heard, host))
            for some in slices(request.progress):  # Claims queue behind them.
                takes = (functools.partial(self._take, host, each) for each in some)
                await asyncio.gather(*map(self._ledger.write, takes))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(request.wait):
                while self._orders(host).version == request.known and not self._stopping.is_set():
                    await self._news.setdefault(host, asyncio.Event()).wait()
        await self._ledger.fresh()  # Another reconciler may have taken over during the wait.
        return replace(self._orders(host), may_restart=self._may_restart(host, request.rebooted))

    async def release_polls_at_the_end(self) -> None:
        try:
            await self._stopping.wait()
        finally:
            for news in self._news.values():
                news.set()
            self._news.clear()

    def _take(self, host: str, progress: Progress, draft: Draft) -> None:
        self._tracker.advance(progress.instance, draft, host, progress)

    def _may_restart(self, host: str, ids: tuple[str, ...]) -> tuple[str, ...]:
        fleet, tracker = self._ledger.fleet, self._tracker
        if not ids or tracker.evidence(fleet, "").awaits_lists(self._ledger.clock()):
            return ()
        return tuple(id for id in ids if may_restart(host, tracker.evidence(fleet, id)))

    def _orders(self, host: str) -> BuildsResponse:
        ledger, tracker = self._ledger, self._tracker
        orders = open_orders(ledger.fleet, tracker.reports, tracker.config(), host, ledger.clock())
        calls = self.consoles.calls(host)
        version = hashlib.blake2b(msgspec.json.encode(orders + calls), digest_size=16).hexdigest()
        return BuildsResponse(version, orders, consoles=calls)

    def _note(self, changes: Changes, _roots: Collection[str]) -> None:
        hosts = [key.partition("/")[0] for key in changes.get(ATTEMPTS, ())]
        instances = filter(None, changes.get(INSTANCES, {}).values())
        hosts += [each.host for each in instances if each.plugged or each.wish]
        hosts += changes.get(HOSTS, ())
        links = filter(None, changes.get(LINKS, {}).values())
        hosts += [at.host for each in links for at in each.connections]
        for host in hosts:
            self._tell(host)

    def _tell(self, host: str) -> None:
        if news := self._news.pop(host, None):
            news.set()
