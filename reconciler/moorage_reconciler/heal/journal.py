"""What past runs have left: the journal, and the holds that an undo puts on what it restores."""

from collections.abc import Iterable
from datetime import UTC, datetime

from moorage_common.typed import as_id, as_uuid, loose
from moorage_common.validation import did_you_mean
from moorage_common.wire.heal import HoldList, LiftHolds, ShownHold
from moorage_common.wire.journal import History, HistoryEntry, HistoryQuery
from moorage_reconciler.hosts.guests import guest_name
from moorage_reconciler.hosts.plan_view import view_plan
from moorage_reconciler.ledger import bulk
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.errors import Conflict, Invalid, NotFound
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.fleet import FleetView, Steps
from moorage_reconciler.model.healing import HOLDS, Hold
from moorage_reconciler.model.host import HOSTS, HOSTS_BY_ROOT, aggregate_names
from moorage_reconciler.model.instance import INSTANCES
from moorage_reconciler.model.journal import JOURNAL, JournalEntry
from moorage_reconciler.model.lookup import guest_uuid, host_names, lookup_host, lookup_provider

_ENTRIES_PER_READ = 500
_MOST_NAMES = 32
"""Each costs a pass over all the guests."""


class Journal:
    def __init__(self, ledger: Ledger, evidence: Evidence | None = None) -> None:
        """With the evidence, a guest is also found by its domain's name."""
        self._ledger = ledger
        self._evidence = Evidence() if evidence is None else evidence

    async def history(self, query: HistoryQuery) -> History:
        found = await self._ledger.read_log(
            JOURNAL, await self._subjects(query), query.limit + 1, query.before
        )
        entries, places = [], dict[str, str]()
        if any(entry.plan.providers for _, entry in found):
            places = await self._ledger.run(aggregate_names(list(self._ledger.fleet.all(HOSTS))))
        for number, entry in found[: query.limit]:
            entries.append(self._shown(number, entry, places))
            await self._ledger.pause()
        return History(tuple(entries), entries[-1].number if len(found) > query.limit else None)

    async def entries_of(self, run: str) -> tuple[list[JournalEntry], bool]:
        """Newest first, and whether retention may have dropped the oldest."""
        found: list[tuple[int, JournalEntry]] = []
        while page := await self._ledger.read_log(
            JOURNAL, [f"run:{run}"], _ENTRIES_PER_READ, found[-1][0] if found else None
        ):
            found += page
        if not found:
            raise _no_run(run)
        oldest = found[-1][0]
        cut = oldest > 1 and not await self._ledger.read_log(JOURNAL, (), 1, oldest)
        return [entry for _, entry in found], cut

    async def trim(self, keep: int) -> None:
        await bulk.trim(self._ledger, JOURNAL, keep)

    def holds(self) -> HoldList:
        return self._hold_list(self._ledger.fleet.all(HOLDS))

    async def lift_holds(self, request: LiftHolds) -> HoldList:
        """Returns the holds that were lifted."""
        if not (request.consumers or request.run or request.all):
            raise Invalid("name the consumers or the run whose holds to lift, or ask for all")
        if sum(as_uuid(each) is None for each in request.consumers) > _MOST_NAMES:
            raise Invalid(f"at most {_MOST_NAMES} guests may be given by name; give their UUIDs")
        fleet = self._ledger.fleet
        named = await self._ledger.run(self._uuids(fleet, request.consumers))
        run = request.run and as_id(request.run)
        holds = _chosen(fleet, named, run, request.all)
        await bulk.forget(self._ledger, HOLDS, holds)  # Not one that a later undo has put there.
        return self._hold_list(holds)

    def _hold_list(self, holds: Iterable[Hold]) -> HoldList:
        def shown(hold: Hold) -> ShownHold:
            name = guest_name(self._ledger.fleet, self._evidence, hold.consumer) or hold.guest_name
            return ShownHold(hold.consumer, hold.run, hold.who, _timestamp(hold.at), name)

        return HoldList(tuple(map(shown, sorted(holds, key=lambda e: (e.at, e.consumer)))))

    def _uuids(self, fleet: FleetView, typed: Iterable[str]) -> Steps[set[str]]:
        uuids = set()
        for each in typed:
            uuids.add(
                each if fleet.get(HOLDS, each) else (yield from self._held_guest(fleet, each))
            )
            yield
        return uuids

    def _held_guest(self, fleet: FleetView, typed: str) -> Steps[str]:
        try:
            return (yield from guest_uuid(fleet, self._evidence, typed))
        except NotFound:
            held = [e for e in fleet.all(HOLDS) if loose(e.guest_name or "") == loose(typed) != ""]
            if len(held) > 1:
                message = f"{len(held)} guests on hold are called {typed!r}; give a UUID"
                raise Conflict(message, code="AMBIGUOUS_NAME") from None
            if not held:
                raise
            return held[0].consumer

    async def _subjects(self, query: HistoryQuery) -> list[str]:
        """Raises NotFound for a filter that neither the fleet nor the journal knows."""
        subjects = []
        if query.host:
            subjects.append(f"host:{await self._host(query.host)}")
        if query.consumer:
            subjects.append(f"consumer:{await self._consumer(query.consumer)}")
        if query.run:
            if not await self._mentions("run", run := as_id(query.run)):
                raise _no_run(run)
            subjects.append(f"run:{run}")
        return subjects

    async def _host(self, typed: str) -> str:
        """By ID, so that a renamed host keeps its history. A retired one is still found by name."""
        fleet = self._ledger.fleet
        host = lookup_host(fleet, typed)
        if host and (host.name == typed or not await self._mentions("host", typed)):
            return host.id
        for spelling in dict.fromkeys([typed, typed.strip(), as_id(typed)]):
            if await self._mentions("host", spelling):
                return spelling
        if provider := lookup_provider(fleet, typed):
            above = fleet.find_one(HOSTS_BY_ROOT, provider.root)
            return above.id if above else provider.root
        hint = did_you_mean(typed, host_names(fleet))
        raise NotFound(f"there is no host {typed!r}, now or in the journal{hint}")

    async def _consumer(self, typed: str) -> str:
        fleet = self._ledger.fleet
        uuid = await self._ledger.run(guest_uuid(fleet, self._evidence, typed))
        known = fleet.get(CONSUMERS, uuid) or fleet.get(INSTANCES, uuid)
        if known or self._evidence.hosts_listing(uuid) or await self._mentions("consumer", uuid):
            return uuid
        raise NotFound(f"there is no guest {uuid}, now or in the journal")

    async def _mentions(self, kind: str, value: str) -> bool:
        return bool(await self._ledger.read_log(JOURNAL, [f"{kind}:{value}"], 1))

    def _shown(self, number: int, entry: JournalEntry, places: dict[str, str]) -> HistoryEntry:
        fleet = self._ledger.fleet
        guests = filter(None, [entry.guest, *(each.uuid for each in entry.plan.consumers)])
        names = {
            uuid: guest_name(fleet, self._evidence, uuid) or entry.guest_name for uuid in guests
        }
        sides = (
            side for each in entry.plan.providers for side in (each.before, each.after) if side
        )
        return HistoryEntry(
            number,
            _timestamp(entry.at),
            entry.run,
            entry.action,
            entry.who,
            entry.why,
            tuple(entry.hosts.values()),
            view_plan(entry.plan, fleet, names.get),
            names,
            {uuid: places[uuid] for side in sides for uuid in side.aggregates if uuid in places},
        )


def _chosen(fleet: FleetView, named: set[str], run: str | None, everything: bool) -> list[Hold]:
    for uuid in sorted(named):
        if fleet.get(HOLDS, uuid) is None:
            raise NotFound(f"consumer {uuid!r} is not on hold")
    holds = list(fleet.all(HOLDS))
    if run and not any(hold.run == run for hold in holds):
        raise NotFound(f"no hold is from run {run!r}")
    return [h for h in holds if everything or h.run == run or h.consumer in named]


def _no_run(run: str) -> NotFound:
    return NotFound(
        f"the journal has no run {run!r}: it changed nothing, was a preview, or has passed "
        "retention; `moorage history` lists the runs"
    )


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
