"""The route that agents report to."""

from moorage_common.wire.sync import SyncRequest, SyncResponse
from moorage_reconciler.api.v1.routing import route
from moorage_reconciler.services.sync import SyncService

LARGEST_REPORT = 16 << 20


class SyncRoutes:
    def __init__(self, service: SyncService) -> None:
        self._service = service

    @route("POST", "/sync", max_body=LARGEST_REPORT)
    async def sync(self, body: SyncRequest) -> SyncResponse:
        return await self._service.sync(body)
