"""Building indexes ahead of their first use, so that no request waits for the whole fleet."""

import asyncio

from moorage_reconciler.instances.spare_ranking import SpareRanking
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.search.index import index_of

_CATCH_UP_SECONDS = 2.0
_REST_SECONDS = 0.02
_LONG_REST_SECONDS = 0.2
"""In a burst of writes, a host that has been caught up with will soon change again."""


async def keep_warm(ledger: Ledger, ranking: SpareRanking | None = None) -> None:
    await ledger.fresh()
    await ledger.run(ledger.fleet.build_indexes(), rest=_REST_SECONDS)
    await ledger.run(index_of(ledger.fleet).snapshot(), rest=_REST_SECONDS)
    while True:
        if ranking:
            await ledger.run(ranking.refresh(ledger.fleet))
        await asyncio.sleep(_CATCH_UP_SECONDS)
        await ledger.run(index_of(ledger.fleet).snapshot(), rest=_LONG_REST_SECONDS)
