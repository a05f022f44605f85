"""The fleet in memory, and keeping it equal to the database."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Executor
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from moorage_reconciler.ledger import codec, image, loading, replay
from moorage_reconciler.ledger.clock import Clock
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.unbooked import worth_storing
from moorage_reconciler.model.consumer import CONSUMERS
from moorage_reconciler.model.fleet import Fleet, Watcher
from moorage_reconciler.model.table import Changes, Table
from moorage_reconciler.model.unbooked import UNBOOKED, Unbooked
from moorage_reconciler.store.base import Position, SharedStore, Store, Superseded
from moorage_reconciler.store.logged import LoggedRecords
from moorage_reconciler.store.sqlite import SqliteStore
from moorage_reconciler.store.touched import TouchedRecords

T = TypeVar("T")


def replica_of(store: Store, clock: Clock, tables: Iterable[Table[Any]]) -> "Replica":
    if isinstance(store, SharedStore):
        return SharedReplica(store, clock, tables)
    return Replica(store, clock, tables)


class Replica:
    """Of a database that no other process writes. Nothing else uses the fleet during a load."""

    def __init__(self, store: Store, clock: Clock, tables: Iterable[Table[Any]]) -> None:
        self.fleet = Fleet(tables)
        self.watchers: list[Watcher] = []
        """Those of one term. The fleet's own last as long as it does."""
        self._store, self._clock = store, clock
        self.fleet.watch(self._tell)

    async def lead(self, executor: Executor) -> None:
        """Get ready for a term's first write."""
        await self.recover(executor)

    async def recover(self, executor: Executor) -> None:
        """Find out what became of a commit that failed."""
        await _on(executor, self._store.fence)
        self._inherit(await _on(executor, self._read_again))
        draft = await _on(executor, self._count_again)
        if draft.batch:
            await _on(executor, self._store.commit, draft.batch)
        self.publish(draft)

    def prepare(self, draft: Draft) -> None:
        """Its batch is about to be committed. What is unbooked is stored with it."""
        if counted := draft.changes.get(UNBOOKED):
            draft.batch.records.update(_unbooked_rows(self.fleet.records(UNBOOKED), counted))

    def publish(self, draft: Draft) -> None:
        if any(draft.changes.values()):
            self.fleet.apply(draft.changes)

    def _inherit(self, changes: Changes) -> None:
        """Apply what the database has. Whoever wrote it may have had a clock that is ahead."""
        claims = filter(None, changes.get(CONSUMERS, {}).values())
        newest = max(map(attrgetter("changed_at"), claims), default=0.0)
        self.fleet.inherited_until = max(self.fleet.inherited_until, newest, self._clock())
        self.fleet.apply(changes)

    def _tell(self, changes: Changes, roots: Collection[str]) -> None:
        for watcher in self.watchers:
            watcher(changes, roots)

    def _read_again(self) -> Changes:
        store, tables = self._store, self.fleet.tables
        loaded = (
            image.load(store.image_path, store, TouchedRecords(store), tables)
            if isinstance(store, SqliteStore)
            else loading.load(store, tables)
        )
        for known in self.fleet.all(UNBOOKED):
            if known.is_listed:  # Its agent will not list the same domains again.
                stored = loaded[UNBOOKED].get(known.root) or Unbooked(known.root, {})
                count = {"guests": stored.guests, "blocked": stored.blocked, "rows": stored.rows}
                loaded[UNBOOKED][known.root] = replace(known, **count)
        return self._differences(loaded)

    def _differences(self, loaded: Changes) -> Changes:
        """Cut it down to what turns memory into it."""
        for table, stored in loaded.items():
            for key, record in self.fleet.records(table).items():
                if stored.setdefault(key, None) == record:
                    del stored[key]
        return loaded

    def _count_again(self) -> Draft:
        """A commit in doubt may have stored the count of a report that was then not accepted."""
        draft = Draft(self.fleet, self._clock())
        draft.count_unbooked(each.root for each in self.fleet.all(UNBOOKED) if each.is_listed)
        self.prepare(draft)
        return draft


class SharedReplica(Replica):
    """It knows its place in the log of commits, so it loads only once, and outlives the terms."""

    _store: SharedStore

    def __init__(
        self,
        store: SharedStore,
        clock: Clock,
        tables: Iterable[Table[Any]],
        image_path: Path | None = None,
    ) -> None:
        super().__init__(store, clock, tables)
        self._image_path = image_path
        self.position: Position | None = None
        """None until it has loaded, and once the log no longer goes on from where it was."""
        self._in_doubt: Draft | None = None

    async def follow(self, executor: Executor) -> bool:
        """Apply all that was committed before this call. False if that needs a load."""
        while self.position is not None:
            commits = await _on(executor, self._store.commits_after, self.position)
            self.position = None  # Also if they cannot be applied.
            if commits is not None:
                if commits.records:
                    self._inherit(replay.changes_of(self.fleet, commits.records))
                self.position = commits.end
                if commits.is_all:
                    return True
        return False

    async def load(self, executor: Executor) -> None:
        position, changes = await _on(executor, self._read_snapshot)
        self._inherit(changes)
        self.position = position

    async def lead(self, executor: Executor) -> None:
        await _on(executor, self._store.fence)
        if not await self.follow(executor):
            await self.load(executor)
        self.fleet.inherited_until = max(self.fleet.inherited_until, self._clock())

    async def recover(self, executor: Executor) -> None:
        await _on(executor, self._store.fence)
        if self._in_doubt and self.position != self._store.head == self._store.attempted:
            self.publish(self._in_doubt)
        self._in_doubt = None
        if self.position != self._store.head:
            raise Superseded("the database is not as this reconciler left it")

    def prepare(self, draft: Draft) -> None:
        super().prepare(draft)
        self._in_doubt = draft

    def publish(self, draft: Draft) -> None:
        self._in_doubt, self.position = None, None
        super().publish(draft)
        self.position = self._store.head

    def forget_domains(self) -> None:
        """Be as any standby is. What agents told one term is worthless in the next."""
        self._in_doubt = None
        if known := self.fleet.records(UNBOOKED):
            self.fleet.apply({UNBOOKED: {root: worth_storing(e) for root, e in known.items()}})

    def _read_snapshot(self) -> tuple[Position, Changes]:
        path, tables = self._image_path, self.fleet.tables
        with self._store.snapshot() as snapshot:
            loaded = (
                image.load(path, snapshot, LoggedRecords(self._store, snapshot), tables)
                if path
                else loading.load(snapshot, tables)
            )
        return snapshot.position, self._differences(loaded)


def _unbooked_rows(
    before: Mapping[str, Unbooked], after: Mapping[str, Unbooked | None]
) -> dict[tuple[str, str], str | None]:
    """A host whose domains are all booked has none, whatever it reports."""
    return {
        (UNBOOKED.name, root): codec.encode(new) if new else None
        for root, each in after.items()
        if (new := worth_storing(each)) != worth_storing(before.get(root))
    }


def _on(executor: Executor, work: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(executor, work, *arguments)
