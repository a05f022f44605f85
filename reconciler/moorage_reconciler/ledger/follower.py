"""A standby's ledger. It follows the log of commits, and hands its fleet to each term."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import TypeVar

import structlog

from moorage_common.errors import MoorageError
from moorage_common.wire.base import STANDBY
from moorage_reconciler.ledger.clock import Clock
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.ledger.replica import SharedReplica
from moorage_reconciler.ledger.rounds import Rounds
from moorage_reconciler.model.errors import Unavailable
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.tables import TABLES
from moorage_reconciler.store.base import Position, SharedStore

T = TypeVar("T")

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.5
_LOADING = "this reconciler is loading the ledger"

log = structlog.get_logger()


class Follower(Ledger):
    _replica: SharedReplica

    def __init__(
        self,
        store: SharedStore,
        clock: Clock,
        executor: Executor | None = None,
        image_path: Path | None = None,
    ) -> None:
        replica = SharedReplica(store, clock, TABLES, image_path)
        super().__init__(store, clock, executor=executor, replica=replica)
        self.loads = 0
        self._is_loading = False
        self._rounds = Rounds(self._catch_up)
        self._turn = asyncio.Lock()
        self._leader: Ledger | None = None
        self._trouble = _LOADING

    @property
    def position(self) -> Position | None:
        """The place in the log that `fleet` is at."""
        return self._replica.position

    @property
    def is_loaded(self) -> bool:
        return self._replica.position is not None

    @property
    def is_held_up(self) -> bool:
        """By a load, or by a query that hangs. A term could not begin before that ends."""
        return self._is_loading or self._rounds.trouble is not None

    def check_available(self) -> None:
        if self._leader is not None:
            self._leader.check_available()
        elif trouble := self._rounds.trouble or self._trouble:
            raise Unavailable(trouble, retry_after=1)

    async def fresh(self) -> None:
        await self._rounds.join()

    async def run(self, steps: Steps[T], *, rest: float = 0.0) -> T:
        """During a term, it rests when that term's ledger has written."""
        return await Ledger.run(self._leader or self, steps, rest=rest)

    async def pause(self) -> None:
        await (self._leader.pause() if self._leader else super().pause())

    def write(self, decide: Callable[[Draft], T]) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        why = "this reconciler is a standby"
        future.set_exception(Unavailable(why, code=STANDBY, retry_after=1))
        return future

    async def load(self) -> None:
        """If it must. Only this loads, so that a crowd of requests cannot repeat one that fails."""
        async with self._turn:
            if self._leader is not None or self.is_loaded:
                return
            self._is_loading, self._trouble = True, _LOADING
            try:
                await self._replica.load(self._executor)
            except Exception as error:
                self._trouble = _cause(error)
            else:
                self.loads += 1
            finally:
                self._is_loading = False

    async def keep_up(self) -> None:
        while True:
            await self.load()
            if self._leader is None:
                with contextlib.suppress(Unavailable):
                    await self.fresh()
            await asyncio.sleep(_POLL_SECONDS if self.is_loaded else _RETRY_SECONDS)

    @contextlib.asynccontextmanager
    async def leading(self, executor: Executor | None = None) -> AsyncIterator[Ledger]:
        """Once the lease is ours: a ledger for one term, which refuses everybody afterwards."""
        ledger = Ledger(self._store, self.clock, executor=executor, replica=self._replica)
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with self._turn:
                    await stack.enter_async_context(ledger.running())
                    self._leader = ledger
                yield ledger
        finally:
            if self._leader is not None:
                self._leader = None
                self._replica.forget_domains()

    async def _catch_up(self) -> str | None:
        if not self.is_loaded:
            return self._trouble or _LOADING
        async with self._turn:
            try:
                if self._leader is not None:
                    await self._leader.fresh()
                elif not await self._replica.follow(self._executor):
                    log.warning("the log of commits no longer goes on from here; loading again")
                    self._trouble = _LOADING
                    return _LOADING
            except Exception as error:
                self._trouble = _cause(error)
            else:
                self._trouble = None
        return self._trouble


def _cause(error: Exception) -> str:
    if isinstance(error, Unavailable):
        return str(error)
    if not isinstance(error, MoorageError):
        log.error("cannot follow the database", exc_info=error)
    return f"this reconciler cannot follow the database: {error}"
