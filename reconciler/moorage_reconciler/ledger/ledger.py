"""The one write path: decide, commit in a group, publish to memory, and only then answer."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

import structlog

from moorage_reconciler.ledger import codec
from moorage_reconciler.ledger.clock import Clock
from moorage_reconciler.ledger.draft import Draft, Guard
from moorage_reconciler.ledger.gathering import Gathering
from moorage_reconciler.ledger.replica import Replica, replica_of
from moorage_reconciler.ledger.rounds import Rounds
from moorage_reconciler.model.errors import Unavailable
from moorage_reconciler.model.fleet import Fleet, Steps, Watcher
from moorage_reconciler.model.table import Log, Table
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.store.base import SharedStore, Store, StoreError, Superseded

R = TypeVar("R")
T = TypeVar("T")

_Write = tuple[Callable[[Draft], Any], "asyncio.Future[Any]"]
_Outcome = tuple["asyncio.Future[Any]", Any, Exception | None]

_LONGEST_BATCH_SECONDS = 0.02
_SHORT_SLICES = 60
_SHORT_SLICE_SECONDS = 0.0005
_LONG_SLICE_SECONDS = 0.002
_TICK_SECONDS = 0.5
_LEASE_LAPSED = "the database cannot be reached, or another reconciler has taken over"
_STOPPING = "the reconciler is stopping"

log = structlog.get_logger()


class Ledger:
    """Decisions run one at a time on the event loop, so they need no locks and cannot race.

    While one batch is being committed in a thread, the writes that arrive queue up and become the
    next. Readers see a write only after it is durable. When a commit fails, nobody knows whether
    it happened, so the ledger refuses readers and writers until it has asked the database.
    """

    def __init__(
        self,
        store: Store,
        clock: Clock,
        tables: Iterable[Table[Any]] = TABLES,
        executor: Executor | None = None,
        replica: Replica | None = None,
    ) -> None:
        self.clock = clock
        self.commits = 0
        self.failed_commits = 0
        self.commit_seconds = 0.0
        self.last_turn = time.monotonic()
        """When the committer last came round. It does so twice a second unless it is stuck."""
        self.superseded = asyncio.Event()
        """Set, for good, once another reconciler has been active on the database."""
        self.guard: Guard | None = None
        """While it is set, it sees every change of each batch that begins."""
        self._store = store
        self._replica = replica or replica_of(store, clock, tables)
        self._fleet = self._replica.fleet
        self._is_certain = store.is_certain if isinstance(store, SharedStore) else store.leads
        self._confirmations = Rounds(self._confirm)
        self._executor = executor or ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._queue: deque[_Write] = deque()
        self._gathering = Gathering(self._queue, clock)
        self._in_flight: list[_Outcome] = []
        self._wanted = asyncio.Event()
        self._between_commits = asyncio.Event()
        self._between_commits.set()
        self._trouble: str | None = "this reconciler is not active"

    @property
    def fleet(self) -> Fleet:
        """The committed state. It is the same object for the life of the ledger."""
        self.check_available()
        return self._fleet

    def check_available(self) -> None:
        if self._trouble is not None or not self._store.leads():
            raise Unavailable(self._trouble or _LEASE_LAPSED, retry_after=1)

    async def fresh(self) -> None:
        """Make sure that `fleet` has every write that any reconciler has acknowledged by now."""
        if not self._is_certain():
            self.check_available()
            await self._confirmations.join()
        if self._trouble is not None:
            raise Unavailable(self._trouble, retry_after=1)

    def watch(self, watcher: Watcher) -> None:
        """Be told of every change that is published, those of a reload included, until it stops."""
        self._replica.watchers.append(watcher)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Ledger"]:
        await self._replica.lead(self._executor)
        self._trouble = None
        tasks = [asyncio.create_task(each) for each in (self._commit_forever(), self._tick())]
        try:
            yield self
        finally:
            if self._trouble is None:
                with contextlib.suppress(Unavailable):
                    await self.write(lambda _: None)  # Everything queued before it is answered.
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._refuse_all(_LEASE_LAPSED if self.superseded.is_set() else _STOPPING)
            self._replica.watchers.clear()
            self._executor.shutdown(wait=False, cancel_futures=True)

    def write(self, decide: Callable[[Draft], T]) -> "asyncio.Future[T]":
        """Queue a write. The future gives what `decide` returned or raised, once that is durable.

        `decide` must read only the draft, change nothing else and be quick. A write that changes
        nothing touches no disk. To put many writes in few commits, queue them before awaiting any.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._trouble is None:
            self._queue.append((decide, future))
            self._gathering.note_arrival()
            self._wanted.set()
        else:
            future.set_exception(Unavailable(self._trouble, retry_after=1))
        return future

    async def run(self, steps: Steps[T], *, rest: float = 0.0) -> T:
        """Drive a long read, letting other requests and commits pass.

        Under steady writes it gets one slice for each commit, so its slices grow if it goes on.
        Work that nobody waits on can also `rest` for some seconds whenever others have written.
        """
        commits, resumed, slices = self.commits, time.perf_counter(), 0
        while True:
            try:
                next(steps)
            except StopIteration as done:
                result: T = done.value
                return result
            longest = _SHORT_SLICE_SECONDS if slices < _SHORT_SLICES else _LONG_SLICE_SECONDS
            if time.perf_counter() - resumed > longest:
                slices += 1
                await self.pause()
                if rest and self.commits != commits:
                    commits = self.commits
                    await asyncio.sleep(rest)
                resumed = time.perf_counter()

    async def pause(self) -> None:
        """Give way. A busy loop would starve the commit thread of the GIL, so wait for it too."""
        await asyncio.sleep(0)
        await self._between_commits.wait()

    async def read_log(
        self,
        source: Log[R],
        subjects: Sequence[str] = (),
        limit: int | None = None,
        before: int | None = None,
    ) -> list[tuple[int, R]]:
        """Numbered entries that have all these subjects, newest first."""
        try:
            rows = await asyncio.to_thread(
                self._store.read_log, source.name, subjects, limit, before
            )
        except StoreError as error:
            raise Unavailable(f"the {source.name} cannot be read: {error}", retry_after=1) from None
        records = codec.decode(source.record, (body for _, body in rows))
        return [(number, record) for (number, _), record in zip(rows, records, strict=True)]

    async def _tick(self) -> None:
        """Notice a lapsed lease, even while the fleet is quiet or a commit hangs."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._wanted.set()
            if self._trouble is None and not self._store.leads():
                self._refuse_all(_LEASE_LAPSED)

    async def _commit_forever(self) -> None:
        while not self.superseded.is_set():
            self.last_turn = time.monotonic()
            if self._trouble is not None:
                await self._recover()
            elif not self._queue:
                self._wanted.clear()
                await self._wanted.wait()
            else:
                self._between_commits.clear()
                await self._gathering.wait()
                if self._store.leads():
                    await self._commit_batch()
                else:
                    self._refuse_all(_LEASE_LAPSED)
                self._between_commits.set()

    async def _commit_batch(self) -> None:
        draft = Draft(self._fleet, self.clock(), self.guard, self._store.largest_record)
        self._in_flight = self._decide(draft)
        try:
            await self._commit(draft)
        except Exception as error:
            log.error("commit failed", cause=str(error), exc_info=_unexpected(error))
            self.failed_commits += 1
            self._refuse_all("the database failed during a write; try again shortly")
        _answer(self._in_flight)
        self._gathering.note_answers(len(self._in_flight), decided_at=draft.now)
        self._in_flight = []

    def _decide(self, draft: Draft) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        started = draft.now
        while self._queue and draft.now - started < _LONGEST_BATCH_SECONDS:
            decide, future = self._queue.popleft()
            try:
                outcomes.append((future, draft.attempt(decide), None))
            except Exception as error:
                outcomes.append((future, None, error))
            draft.now = self.clock()
        return outcomes

    async def _commit(self, draft: Draft) -> None:
        self._replica.prepare(draft)
        if draft.batch:
            started = time.perf_counter()
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._executor, self._store.commit, draft.batch)
            self.commits += 1
            self.commit_seconds += time.perf_counter() - started
        self._replica.publish(draft)

    def _refuse_all(self, trouble: str) -> None:
        """Refusals in flight go too: they were decided against writes that may not happen."""
        self._trouble = trouble
        waiting = [each[0] for each in self._in_flight] + [each[1] for each in self._queue]
        _answer((future, None, Unavailable(trouble, retry_after=1)) for future in waiting)
        self._queue.clear()
        self._between_commits.set()

    async def _recover(self) -> None:
        try:
            await self._replica.recover(self._executor)
        except Superseded:
            self.superseded.set()
        except Exception as error:
            log.error("cannot reload the ledger", cause=str(error), exc_info=_unexpected(error))
            await asyncio.sleep(_TICK_SECONDS)
        else:
            self._trouble = None
            log.info("reloaded the ledger")

    async def _confirm(self) -> str | None:
        try:
            if isinstance(self._store, SharedStore):
                await asyncio.to_thread(self._store.confirm)
        except StoreError:
            return _LEASE_LAPSED
        return None


def _answer(outcomes: Iterable[_Outcome]) -> None:
    for future, result, error in outcomes:
        if future.done():
            continue
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)


def _unexpected(error: Exception) -> bool:
    return not isinstance(error, StoreError)
