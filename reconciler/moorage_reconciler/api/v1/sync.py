"""The routes that agents report to, and get their orders from."""

from moorage_common.wire.builds import BuildsRequest, BuildsResponse, ImageQuery
from moorage_common.wire.sync import SyncRequest, SyncResponse
from moorage_reconciler.access.enrolment import require_host, require_witness
from moorage_reconciler.api.v1.downloads import Download
from moorage_reconciler.api.v1.routing import Routes, get, post
from moorage_reconciler.hosts.identity import host_id_of, is_witness
from moorage_reconciler.hosts.sync import SyncService
from moorage_reconciler.instances.builds import BuildService
from moorage_reconciler.instances.relay import ImageRelay
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.errors import Forbidden
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.token import Caller

LARGEST_REPORT = 16 << 20


def agents(caller: Caller) -> None:
    """The handler goes on to call `require_host`."""
    if not (caller.is_admin or caller.host_id):
        raise Forbidden("this needs a host's credential or an administrator's token")


class SyncRoutes(Routes):
    ledger: Ledger
    service: SyncService

    @post("/sync", agents, max_body=LARGEST_REPORT)
    async def sync(self, body: SyncRequest, caller: Caller) -> SyncResponse:
        fleet = self.ledger.fleet
        # A separated clone has the original's ID and credential, but the name of its own host.
        own = fleet.get(HOSTS, host_id_of(fleet, body))
        require_host(
            fleet, caller, body.host_id, None if own and own.name == body.name else body.name
        )
        if is_witness(fleet, body):
            require_witness(caller, body.name)
        return await self.service.sync(body)


class BuildRoutes(Routes):
    ledger: Ledger
    builds: BuildService
    relay: ImageRelay

    @post("/sync/builds", agents, max_body=LARGEST_REPORT)
    async def exchange_builds(self, body: BuildsRequest, caller: Caller) -> BuildsResponse:
        require_host(self.ledger.fleet, caller, body.host_id)
        return await self.builds.exchange(body)

    @get("/sync/images/{image}", agents)
    async def fetch_image(self, image: str, query: ImageQuery, caller: Caller) -> Download:
        """An image of Glance's, for a host that has an order to build from it."""
        require_host(self.ledger.fleet, caller, query.host_id)
        return await Download.of(self.relay.opened(query.host_id, image))
