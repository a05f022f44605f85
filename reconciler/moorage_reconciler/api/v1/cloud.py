"""The routes behind `moorage import` and `moorage export`, and what the witnesses have seen."""

import asyncio
from collections.abc import Callable, Sequence

from moorage_common.wire.cloud import Copied, Copy, Witness, Witnesses
from moorage_reconciler.api.v1.routing import route
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.cloud_books import books_of
from moorage_reconciler.model.cloud_copy import counted, from_copy, to_copy
from moorage_reconciler.services.cloud.importing import take_in, take_out

LARGEST_COPY = 512 << 20


class CloudRoutes:
    def __init__(self, ledger: Ledger, witnesses: Callable[[], Sequence[Witness]]) -> None:
        self._ledger = ledger
        self._witnesses = witnesses

    @route("GET", "/export")
    async def export(self) -> Copy:
        # Records are immutable, so only the gathering has to happen in one step.
        return await asyncio.to_thread(to_copy, books_of(self._ledger.fleet))

    @route("POST", "/import", max_body=LARGEST_COPY)
    async def take_in(self, body: Copy) -> Copied:
        books = await asyncio.to_thread(from_copy, body)
        await self._ledger.write(lambda draft: take_in(draft, books))
        return counted(books)

    @route("POST", "/import/revert", max_body=LARGEST_COPY)
    async def take_out(self, body: Copy) -> None:
        books = await asyncio.to_thread(from_copy, body)
        await self._ledger.write(lambda draft: take_out(draft, books))

    @route("GET", "/witnesses")
    async def witnesses(self) -> Witnesses:
        return Witnesses(tuple(self._witnesses()))
