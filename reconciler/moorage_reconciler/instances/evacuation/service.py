"""Fencing a silent host, when an administrator asks or its time has come, and telling of it."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.wire.evacuation import EvacuationView, FencingView
from moorage_reconciler.instances.evacuation import automatic, fence_agent
from moorage_reconciler.instances.evacuation.config import EvacuationConfig, FenceConfig
from moorage_reconciler.instances.evacuation.evacuator import Evacuator, guests_on
from moorage_reconciler.instances.evacuation.fence_agent import FenceFailed
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.instances.views import moment
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.fencing import record_fencing
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.ledger.metrics import Metric
from moorage_reconciler.model.errors import Conflict, Invalid, NotFound
from moorage_reconciler.model.evacuation import Fencing
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import FENCED_HOSTS, HOSTS, Host
from moorage_reconciler.model.instance import EVACUATIONS
from moorage_reconciler.model.lookup import find_host, lookup_host

_LOOK_SECONDS = 2.0
_HOSTS_A_SECOND = 10_000
_MOST_NOTES = 5

log = structlog.get_logger()


class EvacuationService:
    def __init__(
        self, tracker: Tracker, evacuator: Evacuator, config: Callable[[], EvacuationConfig]
    ) -> None:
        self._tracker, self._evacuator, self._config = tracker, evacuator, config
        self._ledger = tracker.ledger
        self._watch = automatic.SilenceWatch()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._fencings = {"off": 0, "failed": 0}
        self._troubles: dict[str, str] = {}
        """Why a host was not fenced when it was due."""

    async def view(self, wanted: str) -> EvacuationView:
        await self._tracker.caught_up()
        host = find_host(self._ledger.fleet, wanted)
        guests = await self._ledger.run(self._evacuator.plan(host))
        fence, proof = self._fence_of(host), host.fenced
        reports = self._why_not_silent(self._ledger.fleet, host)
        return EvacuationView(
            host.name,
            not reports,
            fence.name if fence else None,
            FencingView(moment(proof.at), proof.who, proof.agent) if proof else None,
            tuple(guests),
            () if proof else tuple(self._notes(host, reports)),
        )

    async def evacuate(self, wanted: str, who: str, *, fenced: bool) -> EvacuationView:
        """Asked again, it gives the guests that have failed another try."""
        id = find_host(self._ledger.fleet, wanted).id
        await self._fence(id, who, fenced=fenced)
        await self._evacuator.restart_due()
        return await self.view(id)

    async def work(self) -> None:
        while True:
            await self.fence_due()
            hosts = self._ledger.fleet.count(HOSTS) if self._config().automatic else 0
            await asyncio.sleep(max(_LOOK_SECONDS, hosts / _HOSTS_A_SECOND))

    async def fence_due(self) -> None:
        """One host at a time, since the fleet may look different afterwards."""
        config, watch, now = self._config(), self._watch, self._ledger.clock()
        if not config.automatic:
            self._watch = automatic.SilenceWatch(calm_since=now)
            return
        evidence, was_paused = self._tracker.evidence(self._ledger.fleet, ""), watch.paused
        after = parse_duration(config.after)
        due = await self._ledger.run(watch.due(evidence, after, config.most_silent, now))
        if watch.paused and not was_paused:
            log.warning("automatic evacuation is paused", cause=watch.paused)
        for host in due[:1]:
            watch.retry_at[host.id] = now + automatic.RETRY_SECONDS
            try:
                guests = await self._ledger.run(self._evacuator.plan(host))
                if not any(each.fate in ("restartable", "waiting") for each in guests):
                    raise Conflict("none of its guests could be restarted")
                await self._fence(host.id, "reconciler", fenced=False)
            except (Conflict, NotFound) as refusal:
                if self._troubles.get(host.id) != str(refusal):
                    log.warning("a silent host is not fenced", host=host.name, cause=str(refusal))
                self._troubles[host.id] = str(refusal)

    async def metrics(self) -> list[Metric]:
        fleet, results = self._ledger.fleet, self._evacuator.results
        fenced = len(fleet.keys_with(FENCED_HOSTS, "fenced"))
        under_way = len(fleet.keys_with(EVACUATIONS, "open"))
        paused = int(bool(self._watch.paused))
        return [
            Metric("fenced_hosts", "Hosts that are proved to be off.", fenced),
            Metric("fencings", "Runs of a fence agent.", self._fencings, "result", "counter"),
            Metric("open_evacuations", "Guests that are being restarted.", under_way),
            Metric("evacuations", "Guests whose evacuation ended.", results, "result", "counter"),
            Metric("evacuation_paused", "Whether too many hosts are silent.", paused),
        ]

    async def _fence(self, id: str, who: str, *, fenced: bool) -> None:
        async with self._turns[id]:
            host = self._silent_host(self._ledger.fleet, id)
            earlier = host.fenced.guests if host.fenced else ()
            fencing = Fencing(new_uuid(), 0.0, who, guests=earlier)
            if host.fenced and self._has_proof(host):
                fencing = replace(host.fenced, id=fencing.id)
            elif not fenced:
                fencing = replace(fencing, agent=await self._power_off(host))
            await self._ledger.write(functools.partial(self._record, id, fencing))
            self._troubles.pop(id, None)

    async def _power_off(self, host: Host) -> str:
        if (fence := self._fence_of(host)) is None:
            raise Conflict(
                f"silence does not prove that {host.name} is off, and it has no fence agent; "
                "make sure that it is off, and give --fenced",
                code="NOT_FENCED",
            )
        await self._ledger.fresh()  # Its agent may be reporting to a reconciler that took over.
        log.warning("powering a silent host off", host=host.name, agent=fence.name)
        try:
            await fence_agent.power_off(fence, parse_duration(self._config().fence_timeout))
        except FenceFailed as failure:
            self._fencings["failed"] += 1
            raise FenceFailed(f"{host.name} is not proved to be off: {failure}") from None
        self._fencings["off"] += 1
        return fence.name

    def _record(self, id: str, fencing: Fencing, draft: Draft) -> None:
        host = self._silent_host(draft, id)  # It may have been heard meanwhile.
        if fencing.at and not host.fenced:
            raise Conflict(f"{host.name} has just been heard", code="HOST_REPORTS")
        guests = tuple(sorted(guests_on(draft, host).union(fencing.guests)))
        record_fencing(draft, host, replace(fencing, at=fencing.at or draft.now, guests=guests))

    def _silent_host(self, fleet: FleetView, id: str) -> Host:
        """One that is fenced already has not been heard since, even if the reconciler is new."""
        host = find_host(fleet, id)
        if not self._has_proof(host) and (why := self._why_not_silent(fleet, host)):
            advice = "to empty a host that works, drain it"
            raise Conflict(f"{why}; {advice}", code="HOST_REPORTS")
        return host

    def _has_proof(self, host: Host) -> bool:
        return self._tracker.evidence(self._ledger.fleet, "").has_proof(host)

    def _why_not_silent(self, fleet: FleetView, host: Host) -> str | None:
        evidence = self._tracker.evidence(fleet, "")
        return automatic.why_not_silent(host, evidence, self._ledger.clock())

    def _fence_of(self, host: Host) -> FenceConfig | None:
        fences = self._config().fence
        exact = fences.get(host.id) or fences.get(host.name)
        return exact or next((fences[key] for key in fences if self._id_of(key) == host.id), None)

    def _id_of(self, key: str) -> str | None:
        try:
            host = lookup_host(self._ledger.fleet, key)
        except (Invalid, Conflict):  # It fits several.
            return None
        return host.id if host else None

    def _notes(self, host: Host, reports: str | None) -> list[str]:
        strays = [key for key in self._config().fence if not self._id_of(key)][:_MOST_NOTES]
        notes = [f"evacuation.fence.{key} names no host" for key in strays]
        if reports:
            return [reports, *notes]
        if paused := self._watch.paused:
            notes.append(f"automatic evacuation is paused: {paused}")
        if trouble := self._troubles.get(host.id):
            notes.append(f"it was not evacuated automatically: {trouble}")
        return notes
