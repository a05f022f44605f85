"""`/v1/plans`."""

from moorage_common.wire import move_plans as wire
from moorage_reconciler.advice import exclusions
from moorage_reconciler.advice.planner import MovePlanner
from moorage_reconciler.api.v1.routing import Routes, delete, get, post
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.lookup import guest_uuid

_REST_SECONDS = 0.01
"""After each slice in which others have written, so that claims keep most of their rate."""


class PlanRoutes(Routes):
    ledger: Ledger
    planner: MovePlanner

    @get("/plans/drain", in_steps=True)
    async def drain(self, query: wire.DrainQuestion) -> wire.MovePlan:
        """Plan the moves that empty a host or a rack."""
        return await self._plan(self.planner.drain(self.ledger.fleet, query))

    @get("/plans/reboot", in_steps=True)
    async def reboot(self, query: wire.RebootQuestion) -> wire.MovePlan:
        """Plan batches of hosts that can be out together, and the moves that empty each."""
        return await self._plan(self.planner.reboot(self.ledger.fleet, query))

    @get("/plans/rebalance", in_steps=True)
    async def rebalance(self, query: wire.RebalanceQuestion) -> wire.MovePlan:
        """Plan moves towards even shares, or towards empty hosts."""
        return await self._plan(self.planner.rebalance(self.ledger.fleet, query))

    @get("/plans/room", in_steps=True)
    async def room(self, query: wire.RoomQuestion) -> wire.MovePlan:
        """Plan the fewest moves that make a request fit."""
        return await self._plan(self.planner.room(self.ledger.fleet, query))

    @get("/plans/repair", in_steps=True)
    async def repair(self, query: wire.RepairQuestion) -> wire.MovePlan:
        """Plan the fewest moves that end violated groups and over-capacity."""
        return await self._plan(self.planner.repair(self.ledger.fleet, query))

    @get("/plans/losses", in_steps=True)
    async def losses(self, query: wire.LossesQuestion) -> wire.MovePlan:
        """Say for every host and rack whether its guests would fit elsewhere."""
        return await self._plan(self.planner.losses(self.ledger.fleet, query))

    @get("/plans/exclusions", in_steps=True)
    async def excluded(self) -> wire.Exclusions:
        """List the guests that no plan moves."""
        return await self.ledger.run(
            exclusions.exclusions(self.ledger.fleet, self.planner.evidence)
        )

    @post("/plans/exclusions")
    async def exclude(self, body: wire.NewExclusion) -> wire.ExclusionView:
        """Mark a guest as not to be moved."""
        evidence = self.planner.evidence
        uuid = await self.ledger.run(guest_uuid(self.ledger.fleet, evidence, body.guest))
        return await self.ledger.write(lambda d: exclusions.exclude(d, evidence, uuid, body.reason))

    @delete("/plans/exclusions/{guest}")
    async def include(self, guest: str) -> None:
        """Let plans move a guest again."""
        uuid = await self.ledger.run(guest_uuid(self.ledger.fleet, self.planner.evidence, guest))
        await self.ledger.write(lambda draft: exclusions.include(draft, uuid))

    async def _plan(self, steps: Steps[wire.MovePlan]) -> wire.MovePlan:
        return await self.ledger.run(steps, rest=_REST_SECONDS)
