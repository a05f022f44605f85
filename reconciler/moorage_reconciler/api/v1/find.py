"""`/v1/find` and `/v1/devices`."""

from moorage_common.wire.devices import DevicePage, DeviceQuery
from moorage_common.wire.find import FindQuery, Matches
from moorage_reconciler.access.permissions import require_some
from moorage_reconciler.advice.find.search import find
from moorage_reconciler.api.v1.routing import Routes, get
from moorage_reconciler.hosts.device_list import list_devices
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.policy import Action, allows_some
from moorage_reconciler.model.token import Caller


def _listers(caller: Caller) -> None:
    if not allows_some(caller.statements, Action.LIST_GROUPS):
        require_some(caller, Action.LIST_INSTANCES)


class FindRoutes(Routes):
    ledger: Ledger
    evidence: Evidence

    @get("/find", _listers)
    async def find(self, query: FindQuery, caller: Caller) -> Matches:
        """Find things by a part of a name, UUID or address. A member finds only their project's."""
        return await self.ledger.run(find(self.ledger.fleet, self.evidence, caller, query))

    @get("/devices")
    async def list_devices(self, query: DeviceQuery) -> DevicePage:
        """List GPUs, or other cards, with their state and who holds them."""
        ledger = self.ledger
        return await ledger.run(list_devices(ledger.fleet, self.evidence, ledger.clock(), query))
