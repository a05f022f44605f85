"""Reading the journal, and keeping it to its size."""

from datetime import UTC, datetime

from moorage_common.wire.journal import History, HistoryEntry, HistoryQuery
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import NotFound
from moorage_reconciler.model.host import HOSTS_BY_NAME
from moorage_reconciler.model.journal import JOURNAL, JournalEntry
from moorage_reconciler.planning.plan_view import view_plan

_ENTRIES_PER_READ = 500


class Journal:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def history(self, query: HistoryQuery) -> History:
        found = await self._ledger.read_log(
            JOURNAL, self._subjects(query), query.limit + 1, query.before
        )
        entries = []
        for number, entry in found[: query.limit]:
            entries.append(self._shown(number, entry))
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
            raise NotFound(
                f"the journal has no run {run!r}: it changed nothing, was a preview, or has passed "
                "retention; `moorage history` lists the runs"
            )
        oldest = found[-1][0]
        cut = oldest > 1 and not await self._ledger.read_log(JOURNAL, (), 1, oldest)
        return [entry for _, entry in found], cut

    async def trim(self, keep: int) -> None:
        """Drop all but the newest entries. A journal within its limit costs no write."""
        newest = await self._ledger.read_log(JOURNAL, limit=1)
        first_kept = newest[0][0] - keep + 1 if newest else 0
        if first_kept > 1 and await self._ledger.read_log(JOURNAL, (), 1, first_kept):
            await self._ledger.write(lambda draft: draft.trim(JOURNAL, keep))

    def _subjects(self, query: HistoryQuery) -> list[str]:
        # By ID, so that a renamed host keeps its history. A retired one is still found by name.
        host = query.host and self._ledger.fleet.find_one(HOSTS_BY_NAME, query.host)
        wanted = {
            "host": host.id if host else query.host,
            "consumer": query.consumer and query.consumer.lower(),
            "run": query.run,
        }
        return [f"{kind}:{value}" for kind, value in wanted.items() if value]

    def _shown(self, number: int, entry: JournalEntry) -> HistoryEntry:
        return HistoryEntry(
            number,
            timestamp(entry.at),
            entry.run,
            entry.action,
            entry.who,
            entry.why,
            tuple(entry.hosts.values()),
            view_plan(entry.plan, self._ledger.fleet),
        )


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
