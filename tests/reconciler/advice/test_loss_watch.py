"""The clock here moves only as the work and the rests say."""

from types import SimpleNamespace

import pytest

from moorage_reconciler.advice import loss_watch

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("seconds", "writes_take", "least", "most"),
    [(0.2, 0.01, 1.0, 1.0), (30, 0, 0.015, 0.021), (30, 0.01, 0.003, 0.005)],
)
async def test_long_work_takes_a_fiftieth_of_a_core_and_short_work_is_done_at_once(
    monkeypatch, seconds, writes_take, least, most
):
    spent = SimpleNamespace(working=0.0, resting=0.0, waiting=0.0, pauses=0)

    def steps():
        while spent.working < seconds:
            spent.working += 0.001
            yield
        return "done"

    async def sleep(seconds):
        spent.resting += seconds

    async def give_way():
        spent.pauses += 1
        spent.waiting += writes_take

    clocks = SimpleNamespace(thread_time=lambda: spent.working, monotonic=lambda: spent.waiting)
    monkeypatch.setattr(loss_watch, "time", clocks)
    monkeypatch.setattr(loss_watch, "asyncio", SimpleNamespace(sleep=sleep))
    assert await loss_watch.run_slowly(steps(), give_way) == "done"
    assert least <= spent.working / (spent.working + spent.resting) <= most
    assert spent.pauses > seconds / 0.004
