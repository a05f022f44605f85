"""Asking the database once for all who wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from moorage_reconciler.ledger.gathering import Gathering
from moorage_reconciler.model.errors import Unavailable

PATIENCE_SECONDS = 3.0
_SILENT = f"the database has not answered for {PATIENCE_SECONDS:g} s"


class Rounds:
    """Whoever joins gets the outcome of a round that began afterwards. One runs at a time."""

    def __init__(self, work: Callable[[], Awaitable[str | None]]) -> None:
        """`work` gives its trouble, if it had any."""
        self.trouble: str | None = None
        """Why nobody is waited for, while a round is long."""
        self._work = work
        self._next: list[asyncio.Future[None]] = []
        self._current: list[asyncio.Future[None]] = []
        self._gathering = Gathering(self._next, time.monotonic)
        self._task: asyncio.Task[None] | None = None

    def join(self) -> "asyncio.Future[None]":
        if self.trouble is not None:
            raise Unavailable(self.trouble, retry_after=1)
        future = asyncio.get_running_loop().create_future()
        self._next.append(future)
        self._gathering.note_arrival()
        if self._task is None:
            self._task = asyncio.create_task(self._run())
        return future

    def give_up(self, trouble: str) -> None:
        """Refuse everybody until this round ends."""
        self.trouble = self.trouble or trouble
        _answer(self._current + self._next, self.trouble)
        self._next.clear()

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._next:
                await self._gathering.wait()
                self._current, began = self._next.copy(), time.monotonic()
                self._next.clear()
                overdue = loop.call_later(PATIENCE_SECONDS, self.give_up, _SILENT)
                try:
                    _answer(self._current, await self._work())
                    self._gathering.note_answers(len(self._current), began)
                finally:
                    overdue.cancel()
                    self.trouble = None
        finally:
            _answer(self._current + self._next, "the reconciler is stopping")
            self._task = None
            self._next.clear()


def _answer(futures: "list[asyncio.Future[None]]", trouble: str | None) -> None:
    for future in futures:
        if future.done():
            continue
        if trouble is None:
            future.set_result(None)
        else:
            future.set_exception(Unavailable(trouble, retry_after=1))
