"""Whom a batch waits for."""

import asyncio

import pytest

from moorage_reconciler.ledger import gathering
from tests.support.ledgers import ManualClock

pytestmark = pytest.mark.anyio


class OpenBatch:
    """Just after a commit that took a minute, with one write queued."""

    def __init__(self, answered, seconds_ago=0):
        self._queue, clock = [], ManualClock()
        self._gathering = gathering.Gathering(self._queue, clock)
        self._gathering.note_answers(answered, decided_at=clock.now - 60)
        clock.now += seconds_ago
        self.write()
        self.closing = asyncio.create_task(self._gathering.wait())

    def write(self):
        self._queue.append(None)
        self._gathering.note_arrival()

    async def is_open(self):
        for _ in range(20):
            await asyncio.sleep(0)
        return not self.closing.done()


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(gathering, "LONGEST_SECONDS", 60)


async def test_a_batch_waits_for_all_who_were_just_answered(patient):
    batch = OpenBatch(answered=3)
    for _ in range(2):
        assert await batch.is_open()
        batch.write()
    assert not await batch.is_open()


@pytest.mark.parametrize(("answered", "seconds_ago"), [(1, 0), (3, 61)])
async def test_a_lone_write_waits_for_nothing(patient, answered, seconds_ago):
    assert not await OpenBatch(answered, seconds_ago).is_open()


async def test_those_who_do_not_come_back_are_not_waited_for_long():
    await asyncio.wait_for(OpenBatch(answered=3).closing, 30)
