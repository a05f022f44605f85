from types import SimpleNamespace

import pytest

from moorage_reconciler.ledger import ledger as module
from tests.support.ledgers import ManualClock, MemoryStore

pytestmark = pytest.mark.anyio


async def test_a_read_gives_way_often_at_first_and_less_often_if_it_goes_on(monkeypatch):
    clock, steps_in_slices = ManualClock(0.0), [0]
    ledger = module.Ledger(MemoryStore(), ManualClock())

    def read():
        for _ in range(60 * 2 + 10 * 7):
            clock.advance(0.0003)
            steps_in_slices[-1] += 1
            yield
        return "the answer"

    async def pause():
        steps_in_slices.append(0)

    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(ledger, "pause", pause)
    assert await ledger.run(read()) == "the answer"
    assert steps_in_slices == [2] * 60 + [7] * 10 + [0]
