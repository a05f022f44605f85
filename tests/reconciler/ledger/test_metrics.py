import pytest

from moorage_reconciler.ledger import metrics
from moorage_reconciler.model.provider import PROVIDERS
from tests.support.ledgers import ManualClock, memory_ledger, provider

pytestmark = pytest.mark.anyio


async def test_only_a_large_fleets_sums_serve_several_scrapes(monkeypatch):
    monkeypatch.setattr(metrics, "_PROVIDERS_FOR_A_SECOND", 2)
    async with memory_ledger(clock=(clock := ManualClock())) as ledger:
        source = metrics.ledger_metrics(ledger)

        async def after_adding(name):
            await ledger.write(lambda draft: draft.put(PROVIDERS, provider(name, VCPU=1)))
            found = {each.name: each.value for each in await source()}
            return found["providers"], found["capacity"]["VCPU"]

        assert [await after_adding(name) for name in "abc"] == [(1, 1), (2, 2), (3, 2)]
        clock.advance(1)
        assert await after_adding("d") == (4, 4)
