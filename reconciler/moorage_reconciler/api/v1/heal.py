"""Heal runs, the journal, undo and holds."""

from moorage_common.wire import heal as wire
from moorage_common.wire.acceptances import AcceptanceList, NewAcceptance
from moorage_common.wire.journal import History, HistoryQuery
from moorage_reconciler.api.v1.routing import Routes, delete, get, post
from moorage_reconciler.heal.acceptances import Acceptances
from moorage_reconciler.heal.healer import Healer
from moorage_reconciler.heal.journal import Journal
from moorage_reconciler.model.token import Caller


class HealRoutes(Routes):
    healer: Healer
    journal: Journal
    acceptances: Acceptances

    @post("/heal")
    async def heal(self, body: wire.HealRequest, caller: Caller) -> wire.HealReport:
        return await self.healer.heal(body, caller.principal)

    @get("/heal/preview", in_steps=True)
    async def preview(self) -> wire.HealReport:
        """Say what a heal would find, without waiting for one that is running."""
        return await self.healer.preview()

    @get("/heal/progress")
    async def progress(self) -> wire.HealProgress:
        return self.healer.runs.progress

    @post("/heal/runs/{run}/undo")
    async def undo(self, run: str, body: wire.UndoRequest, caller: Caller) -> wire.HealReport:
        return await self.healer.undo(run, body, caller.principal)

    @post("/heal/accepted")
    async def accept_findings(self, body: NewAcceptance, caller: Caller) -> AcceptanceList:
        """Have heal neither repair nor count them, while they stay as they are."""
        return await self.acceptances.accept(body, caller.principal)

    @get("/heal/accepted")
    async def list_accepted_findings(self) -> AcceptanceList:
        return await self.acceptances.in_force()

    @delete("/heal/accepted/{finding}")
    async def withdraw_acceptance(self, finding: str, caller: Caller) -> None:
        await self.acceptances.withdraw(finding, caller.principal)

    @get("/journal")
    async def history(self, query: HistoryQuery) -> History:
        return await self.journal.history(query)

    @get("/holds")
    async def list_holds(self) -> wire.HoldList:
        return self.journal.holds()

    @post("/holds/lift")
    async def lift_holds(self, body: wire.LiftHolds) -> wire.HoldList:
        return await self.journal.lift_holds(body)
