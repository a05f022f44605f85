"""How long a batch stays open, so that one commit serves many writes, or one query many reads."""

import asyncio
import time
from collections.abc import Sized

from moorage_reconciler.ledger.clock import Clock

LONGEST_SECONDS = 0.002
_COMMITS_WORTH_WAITING = 5


class Gathering:
    """A lone write waits for nothing.

    Busy clients write again as soon as they are answered. Unless the batch waits for them, they
    fall into two groups that take turns, and each group's commit fights the other for the GIL.
    """

    def __init__(self, queue: Sized, clock: Clock) -> None:
        self._queue, self._clock = queue, clock
        self._expected = 0
        self._expected_by = 0.0
        self._over = asyncio.Event()

    def note_arrival(self) -> None:
        if len(self._queue) >= self._expected:
            self._over.set()

    def note_answers(self, count: int, decided_at: float) -> None:
        """The cheaper the commit was, the less is gained by waiting."""
        now = self._clock()
        self._expected = count + len(self._queue)
        self._expected_by = now + min(LONGEST_SECONDS, _COMMITS_WORTH_WAITING * (now - decided_at))

    async def wait(self) -> None:
        """For those that were just answered, and then for as long as more keep arriving."""
        deadline, queued = time.perf_counter() + LONGEST_SECONDS, 0
        if len(self._queue) < self._expected and (left := self._expected_by - self._clock()) > 0:
            self._over.clear()
            timer = asyncio.get_running_loop().call_later(left, self._over.set)
            await self._over.wait()
            timer.cancel()
        while len(self._queue) > queued and time.perf_counter() < deadline:
            queued = len(self._queue)
            await asyncio.sleep(0)  # One turn of the loop reads a request,
            await asyncio.sleep(0)  # and the next runs its handler.
