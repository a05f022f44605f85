"""Listing and lifting the holds that an undo leaves."""

from collections.abc import Iterable

from moorage_common.wire.heal import HoldList, LiftHolds, ShownHold
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Invalid, NotFound
from moorage_reconciler.model.healing import HOLDS, Hold
from moorage_reconciler.services.heal.journal import timestamp


class Holds:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def list(self) -> HoldList:
        return _shown(self._ledger.fleet.all(HOLDS))

    async def lift(self, request: LiftHolds) -> HoldList:
        """Returns the holds that were lifted."""
        if not (request.consumers or request.run or request.all):
            raise Invalid("name the consumers or the run whose holds to lift, or ask for all")
        return await self._ledger.write(lambda draft: _lift(draft, request))


def _lift(draft: Draft, request: LiftHolds) -> HoldList:
    named = {uuid.lower() for uuid in request.consumers}
    for uuid in sorted(named):
        if draft.get(HOLDS, uuid) is None:
            raise NotFound(f"consumer {uuid!r} is not on hold")
    holds = list(draft.all(HOLDS))
    if request.run and not any(hold.run == request.run for hold in holds):
        raise NotFound(f"no hold is from run {request.run!r}")
    lifted = [h for h in holds if request.all or h.run == request.run or h.consumer in named]
    for hold in lifted:
        draft.delete(HOLDS, hold.consumer)
    return _shown(lifted)


def _shown(holds: Iterable[Hold]) -> HoldList:
    ordered = sorted(holds, key=lambda hold: (hold.at, hold.consumer))
    return HoldList(tuple(ShownHold(h.consumer, h.run, h.who, timestamp(h.at)) for h in ordered))
