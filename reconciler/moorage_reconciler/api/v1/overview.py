"""Views that span projects and hosts, as the web page reads them."""

from moorage_common.wire.attention import Attention, AttentionQuery, GuestDetails
from moorage_common.wire.overview import AllGroups, GroupsQuery, Overview, OverviewQuery
from moorage_reconciler.advice.attention import AttentionService
from moorage_reconciler.advice.guest_details import guest_details
from moorage_reconciler.advice.overview import all_groups, overview
from moorage_reconciler.api.v1.routing import Routes, get
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.token import Caller


class OverviewRoutes(Routes):
    ledger: Ledger
    evidence: Evidence
    attention: AttentionService

    @get("/attention")
    async def get_attention(self, query: AttentionQuery) -> Attention:
        """Say what needs an operator, in the fleet, on one host or about one guest."""
        return await self.attention.attention(query)

    @get("/guests/{guest}", Action.GET_INSTANCE)
    async def get_guest(self, guest: str, caller: Caller) -> GuestDetails:
        """Say whose the guest with this UUID is, and what the caller may do to it."""
        return guest_details(self.ledger.fleet, self.evidence, caller, guest)

    @get("/overview", in_steps=True)
    async def get_overview(self, query: OverviewQuery) -> Overview:
        """Give the usage, rack and troubles of every host, and little else."""
        ledger = self.ledger
        return await ledger.run(overview(ledger.fleet, self.evidence, ledger.clock(), query.brief))

    @get("/placement-groups")
    async def list_all_groups(self, query: GroupsQuery) -> AllGroups:
        """List the placement groups of every project, with where their members are."""
        return await self.ledger.run(all_groups(self.ledger.fleet, query))
