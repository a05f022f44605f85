"""Passing a service's image on to a host that has an order for it, and to no other."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from moorage_common.wire.builds import ReceiveTask, StandByTask
from moorage_reconciler.instances.sources import Content, ImageSource
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.catalogue import Image
from moorage_reconciler.model.errors import Forbidden, Throttled
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.instance import INSTANCES, ORDERS_BY_HOST

MOST_AT_ONCE = 16

_REST_SECONDS = 0.005


class ImageRelay:
    def __init__(self, ledger: Ledger, source: ImageSource) -> None:
        self._ledger, self._source = ledger, source
        self._open = 0
        self._turn, self._commits = asyncio.Lock(), ledger.commits

    @contextlib.asynccontextmanager
    async def opened(self, host: str, id: str) -> AsyncIterator[Content]:
        if (image := _ordered(self._ledger.fleet, host, id)) is None:
            raise Forbidden("this host has no order that needs that image")
        if self._open >= MOST_AT_ONCE:
            raise Throttled(f"{MOST_AT_ONCE} images are being fetched already", retry_after=5)
        self._open += 1
        try:
            with contextlib.closing(await self._source.content(image)) as content:
                yield _Paced(content, self._give_way)
        finally:
            self._open -= 1

    async def _give_way(self) -> None:
        """While anything is being written, all downloads together get one part at a time."""
        async with self._turn:
            if self._ledger.commits != self._commits:
                self._commits = self._ledger.commits
                await asyncio.sleep(_REST_SECONDS)
            await self._ledger.pause()


class _Paced:
    def __init__(self, content: Content, wait: Callable[[], Awaitable[None]]) -> None:
        self._content, self._wait = content, wait
        self.size = content.size

    def close(self) -> None:
        self._content.close()

    async def read(self) -> bytes:
        await self._wait()
        return await self._content.read()


def _ordered(fleet: FleetView, host: str, id: str) -> Image | None:
    for attempt in fleet.find(ORDERS_BY_HOST, host):
        instance = fleet.get(INSTANCES, attempt.instance)
        image = instance.request.image if instance and instance.request else None
        builds = attempt.order == "run" or isinstance(attempt.task, ReceiveTask | StandByTask)
        if builds and image and image.id == id:
            return image
    return None
