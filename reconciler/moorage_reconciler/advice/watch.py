"""An answer about the whole fleet. It is worked out only while it is asked for, and shared."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_ASKER_WAITS_SECONDS = 0.5


class Watch(Generic[T]):
    def __init__(
        self,
        clock: Callable[[], float],
        find: Callable[[], Awaitable[T]],
        kept_for: Callable[[float], float],
    ) -> None:
        """`kept_for` is given the seconds that an answer took, and says how long it serves."""
        self._clock, self._find, self._kept_for = clock, find, kept_for
        self._wanted, self._done = asyncio.Event(), asyncio.Event()
        self._due_at, self._outdated = 0.0, False
        self._found: tuple[T, float] | None = None

    async def work(self) -> None:
        while True:
            await self._wanted.wait()
            began, self._outdated = self._clock(), False
            try:
                self._found = await self._find(), began
            finally:
                now = self._clock()
                self._due_at = now + self._kept_for(now - began)
                if not self._outdated:
                    self._wanted.clear()
            self._done.set()

    async def latest(self, again: bool = False) -> tuple[T, float] | None:
        """With its age. A small fleet's is fresh at once. Until the first is known, None."""
        self._outdated |= again  # A look that is under way may have missed what has just changed.
        if (again or self._clock() >= self._due_at) and not self._wanted.is_set():
            self._done.clear()
            self._wanted.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ASKER_WAITS_SECONDS):
                    await self._done.wait()
        return self._found and (self._found[0], self._clock() - self._found[1])
