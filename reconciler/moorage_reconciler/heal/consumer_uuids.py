"""Giving consumers the UUID that their domain has.

An older release, and a Placement that is imported, store a consumer's UUID as it was typed.
"""

import asyncio
import functools
from collections.abc import Collection

from msgspec.structs import replace

from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import CONSUMERS, NOBODY, Consumer, plain_uuid
from moorage_reconciler.model.healing import HOLDS
from moorage_reconciler.model.table import Changes, Index
from moorage_reconciler.usage.packing import amounts_of, as_rows

_MISSPELT = Index(CONSUMERS, lambda each: () if plain_uuid(each.uuid) == each.uuid else ("all",))


class UuidNormalizer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._fleet = ledger, ledger.fleet
        self._found = asyncio.Event()
        self._found.set()
        self._is_indexed = False
        ledger.watch(self._note)

    async def work(self) -> None:
        while True:
            await self._found.wait()
            await self.catch_up()

    async def catch_up(self) -> None:
        await self._ledger.run(self._fleet.build_index(_MISSPELT))
        self._is_indexed = True
        for typed in list(self._fleet.keys_with(_MISSPELT, "all")):
            await self._ledger.write(functools.partial(_respell, typed))
        if not self._fleet.postings(_MISSPELT):
            self._found.clear()

    def _note(self, _changes: Changes, _roots: Collection[str]) -> None:
        if self._is_indexed and self._fleet.postings(_MISSPELT):
            self._found.set()


def _respell(typed: str, draft: Draft) -> None:
    if (claim := draft.get(CONSUMERS, typed)) is None:
        return
    uuid = plain_uuid(typed)
    twin = draft.get(CONSUMERS, uuid)
    draft.delete(CONSUMERS, typed)
    draft.put(CONSUMERS, _merged(twin, claim, draft.now) if twin else replace(claim, uuid=uuid))
    if hold := draft.get(HOLDS, typed):
        draft.delete(HOLDS, typed)
        draft.put(HOLDS, replace(hold, consumer=uuid))


def _merged(twin: Consumer, claim: Consumer, now: float) -> Consumer:
    """Heal took the domain for a guest without a claim, and adopted it. No row is lost."""
    owner = claim if twin.project == NOBODY else twin
    rows = as_rows(amounts_of(twin.allocations) | amounts_of(claim.allocations))
    generation = max(twin.generation, claim.generation) + 1
    return replace(owner, uuid=twin.uuid, allocations=rows, generation=generation, changed_at=now)
