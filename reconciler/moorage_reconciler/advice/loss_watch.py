"""`plan losses` in the background, for as long as monitoring or the web page asks for it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from moorage_common.wire.move_plans import Loss, LossesQuestion
from moorage_reconciler.advice.planner import MovePlanner
from moorage_reconciler.advice.watch import Watch
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.ledger.metrics import Metric
from moorage_reconciler.model.fleet import Steps

T = TypeVar("T")

_PAUSE_SECONDS = 30.0
_SHARE_OF_A_CORE = 0.02
_SLICE_SECONDS = 0.002
_SECONDS_AT_FULL_SPEED = 0.25


async def run_slowly(steps: Steps[T], give_way: Callable[[], Awaitable[None]]) -> T:
    """Nobody waits for a large fleet's figures, so they must not make a quiet reconciler busy."""
    spent = 0.0
    while True:
        began = time.thread_time()
        try:
            while (took := time.thread_time() - began) < _SLICE_SECONDS:
                next(steps)
        except StopIteration as done:
            result: T = done.value
            return result
        began = time.monotonic()
        await give_way()
        if (spent := spent + took) > _SECONDS_AT_FULL_SPEED:
            # Time that it had to give to writes counts as its own, so it yields to a burst.
            await asyncio.sleep((took + time.monotonic() - began) / _SHARE_OF_A_CORE)


def watch_losses(ledger: Ledger, planner: MovePlanner) -> Watch[list[Loss]]:
    """The hosts and racks whose guests would not all fit elsewhere."""

    async def find() -> list[Loss]:
        plan = await run_slowly(planner.losses(ledger.fleet, LossesQuestion()), ledger.pause)
        return [each for each in plan.losses if not each.fits]

    return Watch(ledger.clock, find, lambda _: _PAUSE_SECONDS)


async def loss_metrics(watch: Watch[list[Loss]]) -> Iterable[Metric]:
    if (latest := await watch.latest()) is None:
        return []
    losses, age = latest
    counts = {level: sum(each.level == level for each in losses) for level in ("host", "rack")}
    told = "Hosts and racks whose guests would not all fit elsewhere."
    return [
        Metric("losses_uncovered", told, counts, "level"),
        Metric("losses_age_seconds", "Since that was worked out.", age),
    ]
